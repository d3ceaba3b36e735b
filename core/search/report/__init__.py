"""A result for people and for scripts: as text, as Markdown, and as JSON."""
