"""Measuring one config on the emulator."""
