"""The emulator as its callers see it: requests, replies and the checks before a run."""
