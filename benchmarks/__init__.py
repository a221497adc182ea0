"""Benchmarks of sgbt against peer libraries. Run ``python -m benchmarks --help``."""
