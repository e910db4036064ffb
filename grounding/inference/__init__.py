"""Trained runs and zero-shot scoring, from a sentence to ranked spans."""
