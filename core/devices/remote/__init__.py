"""Slots on other hosts: one node, reached by ssh, a launcher or Ray."""
