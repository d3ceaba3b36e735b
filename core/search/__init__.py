"""The search for the smallest mixed-precision config that keeps its accuracy."""
