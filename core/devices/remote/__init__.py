"""Slots on other hosts: the node that runs jobs there, and Ray, which reaches it."""
