"""Precision policies: which fidelity and number formats each module of a model gets."""
