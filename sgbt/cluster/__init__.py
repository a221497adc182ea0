"""Fit on the partitions of Dask collections, which stay on their workers."""
