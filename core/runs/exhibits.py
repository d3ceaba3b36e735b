"""Tables and charts of a result, which the commands, the console and the report each draw."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """Its cells are plain text, which may be a user's."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""  # a sentence or two on how to read it
    brief: int | None = None  # how many rows a command prints; None for all


@dataclass(frozen=True)
class Bars:
    title: str
    unit: str
    values: Sequence[tuple[str, float]]  # each with its label
