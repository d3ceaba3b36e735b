"""The Textual console. It follows the files of runs and never does their work."""
