"""The emulator: a warm worker that rounds a real model and measures what that costs."""
