"""All access to training rows. A backend gives the trainer their sums."""
