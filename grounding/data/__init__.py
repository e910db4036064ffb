"""Features, splits and batches for training."""
