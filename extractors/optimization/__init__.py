"""Inference-only implementations of layers, and the rewrite that applies them."""
