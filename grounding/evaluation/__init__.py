"""Metrics, query selection and output files."""
