"""What `doctor --self-test` works on, so that it needs no download."""
