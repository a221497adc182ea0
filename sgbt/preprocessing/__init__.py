"""Convert numeric and categorical columns to small integer bins."""
