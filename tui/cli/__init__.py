"""The headless commands, one subject a module."""
