"""What is decided: specs, runs, strategies, exports. Internal, but for docs/python-api.md."""
