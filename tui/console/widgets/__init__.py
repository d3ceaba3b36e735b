"""Panes that every view is built from."""
