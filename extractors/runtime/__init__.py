"""Devices, precision and batched inference."""
