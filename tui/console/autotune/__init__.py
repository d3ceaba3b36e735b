"""The Autotune tab."""
