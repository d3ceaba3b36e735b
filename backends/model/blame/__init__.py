"""Which parts of a config or a checkpoint its KL comes from."""
