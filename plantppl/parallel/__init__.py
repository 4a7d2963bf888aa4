"""Task execution on threads, processes or a Dask cluster."""
