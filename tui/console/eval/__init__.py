"""The Eval tab."""
