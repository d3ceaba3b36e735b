"""One module a consumer: it writes a plan as that consumer's files, and reads them back."""
