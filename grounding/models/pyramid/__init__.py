"""The pyramid model: spans and embeddings at every point of a multi-scale video encoding."""
