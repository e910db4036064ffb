"""Downloading, caching and loading pretrained weights."""
