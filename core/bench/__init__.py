"""Benchmark sweeps: the YAML dialect, the work each case counts, its tables and comparisons."""
