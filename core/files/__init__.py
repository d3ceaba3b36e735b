"""The one way in and out for files that users own."""
