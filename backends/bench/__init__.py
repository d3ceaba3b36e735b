"""The benchmark worker: it builds each case, checks it against a reference, and times it."""
