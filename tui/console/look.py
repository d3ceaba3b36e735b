"""Colours, by meaning. They are the terminal's own 16, so they suit its theme and cost few bytes.

Colour is never the only signal: whatever is coloured also has a word or a shape.
"""

from textual.theme import Theme

ACCENT = "cyan"
GOOD = "green"
WARNING = "yellow"
BAD = "red"
MUTED = "dim"
KEY = "bold cyan"
HEADING = "bold"
CURSOR = "reverse"
SERIES = ("cyan", "magenta", "yellow", "green", "blue", "red")
BARS = "▁▂▃▄▅▆▇█"
MARKERS = "●○▲▼■×"

STATUSES = {
    "queued": ("○", WARNING),
    "running": ("▶", ACCENT),
    "done": ("✓", GOOD),
    "unmet": ("▼", WARNING),
    "failed": ("✗", BAD),
    "cancelled": ("■", MUTED),
    "interrupted": ("!", WARNING),
}

THEME = Theme(
    name="mpconsole",
    ansi=True,
    primary="ansi_cyan",
    secondary="ansi_blue",
    accent="ansi_magenta",
    success="ansi_green",
    warning="ansi_yellow",
    error="ansi_red",
    foreground="ansi_default",
    background="ansi_default",
    surface="ansi_default",
    panel="ansi_default",
    boost="ansi_default",
    variables={
        "ansi-background": "ansi_default",
        "ansi-foreground": "ansi_default",
        "border": "ansi_cyan",
        "border-blurred": "ansi_bright_black",
        "input-selection-background": "ansi_cyan",
        "input-selection-foreground": "ansi_black",
        "screen-selection-background": "ansi_cyan",
        "screen-selection-foreground": "ansi_black",
    },
)


def bar(share: float) -> str:
    """One of a sparkline's, for a height from 0 to 1."""
    return BARS[round(max(0, min(1, share)) * (len(BARS) - 1))]
