"""Tables and charts of a result, which the commands, the console and the report each draw."""

from collections.abc import Sequence
from dataclasses import dataclass

from mpconsole.core.runs.comparison import Curves


class Code(str):
    """Text that a report sets in type of fixed width: a name, a path or an option."""


# Plain text, or its pieces if some are Code.
Line = str | tuple[str, ...]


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


@dataclass(frozen=True)
class Scatter(Curves):
    """Its sets of points are not runs, so it names them. The first stands out."""

    names: Sequence[str] = ()
    bound: float | None = None  # the value of y that a goal asks for


@dataclass(frozen=True)
class Paragraph:
    text: Line


@dataclass(frozen=True)
class Items:
    lines: Sequence[Line]


@dataclass(frozen=True)
class Verbatim:
    """A command to copy, or the end of a log."""

    text: str


Chart = Bars | Curves
Block = Paragraph | Items | Verbatim


@dataclass(frozen=True)
class Section:
    """One that has nothing to show is left out."""

    title: str
    blocks: Sequence[Block]


@dataclass(frozen=True)
class Description:
    """What a report says of a run, beyond its kind's summary, tables and chart."""

    # In words for someone who does not know mpconsole. If the goal is unmet, it follows the reason.
    verdict: str = ""
    result: Sequence[Line] = ()  # below the summary
    shows_summary: bool = True  # False if that is laid out for a terminal
    details: Sequence[Section | Table] = ()
    setting: Sequence[Line] = ()  # what the run made of its settings
    versions: Sequence[Line] = ()
    inputs: Sequence[Line] = ()  # each with its digest
    source: str = ""  # the run that this one starts from, which must be repeated first
