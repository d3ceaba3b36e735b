"""Which config to time next. A strategy sees only the timings that it asked for."""
