"""The versioned format of model files and pickles."""
