"""Device output, turned into events as it arrives."""
