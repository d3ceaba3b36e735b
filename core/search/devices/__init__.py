"""Where a config gets its accuracy: the emulator, or the user's own test."""
