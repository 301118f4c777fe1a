"""Execution of passes over a dataset, as reductions or maps, on threads or on dask."""
