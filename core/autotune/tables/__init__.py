"""Tuned tables in the formats that their consumers load, extended and never clobbered."""
