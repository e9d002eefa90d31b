"""The pool's workers on a Dask cluster."""
