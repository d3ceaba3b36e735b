"""Error-compensated rounding onto a low format's grid, and the checkpoint that carries it."""
