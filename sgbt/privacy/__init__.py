"""Differential privacy and secure aggregation for vectors of sums, independent of the model."""
