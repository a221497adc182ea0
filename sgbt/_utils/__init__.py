"""Array utilities, random streams, thread pools and parameter constraints."""
