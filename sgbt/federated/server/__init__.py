"""The side that sees only totals."""
