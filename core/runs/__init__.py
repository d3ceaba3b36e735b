"""The run engine: specs, the journal, the detached runner, and commands on runs."""
