"""Models, trainer, metrics and search."""
