"""A checkpoint that `eval` is given: what it holds, and how the emulator runs it."""
