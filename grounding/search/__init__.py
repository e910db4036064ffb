"""Moment retrieval by sentence, with a trained run or zero-shot."""
