"""The side that holds rows. Every response is a vector of integer sums."""
