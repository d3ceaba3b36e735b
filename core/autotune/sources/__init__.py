"""Where timings come from: a command, a warm worker, or a recording."""
