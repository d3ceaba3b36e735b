"""Giving a config its figures: on the emulator, or with the user's own test."""
