"""Zarr stores, local and remote."""
