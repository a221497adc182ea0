"""The federated training algorithms. The private ones use only released values."""
