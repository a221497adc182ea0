"""Read and validate X, y and sample weights, and store them as a `Dataset`."""
