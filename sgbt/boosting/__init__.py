"""The trainer, and how a chain is initialized, configured and stopped."""
