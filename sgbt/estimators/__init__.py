"""The scikit-learn API: parameters, input checks and persistence."""
