"""Which config to try next. A strategy is pure: it is asked, and it is told."""
