"""Several chains, and what they and their held-out rows say about a prediction's error."""
