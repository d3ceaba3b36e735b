"""Choosing the fastest config of a kernel for each shape."""
