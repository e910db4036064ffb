"""The Zarr store, import and export. NumPy in, NumPy out."""
