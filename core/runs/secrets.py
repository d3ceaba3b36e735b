"""Keeps tokens out of what a run records and exports."""

import os
import re

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|API_?KEY|ACCESS_KEY)($|_)", re.I)
_KNOWN_SHAPES = r"\b(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{30,}|sk-[A-Za-z0-9_-]{32,})"
_SHORTEST_SECRET = 12  # shorter values would match ordinary words and numbers


def is_secret_name(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable))


def secret_pattern() -> re.Pattern[bytes]:
    """Matches well-known token shapes, and the secrets in this process's environment."""
    values = [
        re.escape(value)
        for name, value in os.environ.items()
        if is_secret_name(name) and re.fullmatch(rf"[\w+=.-]{{{_SHORTEST_SECRET},}}", value)
    ]
    return re.compile("|".join([_KNOWN_SHAPES, *values]).encode())
