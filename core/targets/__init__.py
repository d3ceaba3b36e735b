"""Toolchains as data, the plan for a model on one, and the files that they load."""
