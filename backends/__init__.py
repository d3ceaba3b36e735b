"""What touches tensors or devices. Internal, but for docs/python-api.md."""
