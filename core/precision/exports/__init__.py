"""The files that toolchains load. Each module writes a plan as one kind, and reads it back."""
