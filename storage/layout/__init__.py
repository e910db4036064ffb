"""The Zarr nodes of a store."""
