"""Formats, policies, inventories, targets and plans: what precision each weight gets."""
