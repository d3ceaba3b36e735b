"""How much each weight minds being lowered."""
