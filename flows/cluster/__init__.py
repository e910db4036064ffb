"""Dask and SLURM clusters."""
