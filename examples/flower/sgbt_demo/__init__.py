"""A Flower app that trains a federated classifier."""
