"""Training runs and hyperparameter sweeps."""
