"""The Runs tab: every run of every kind, and the devices."""
