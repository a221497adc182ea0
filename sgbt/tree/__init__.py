"""Tree structures, histograms, split search and leaf values."""
