"""A report or a model card, before it is written as Markdown or as HTML."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from mpconsole.core.runs.exhibits import Block, Chart, Section, Table


@dataclass(frozen=True)
class Page:
    title: str
    opening: Sequence[Block]
    chart: Chart | None
    parts: Sequence[Section | Table]
    # Takes out of each text what must not be shared. It comes before any escaping or cutting,
    # after which a secret would no longer be known.
    mask: Callable[[str], str]
    front_matter: Mapping[str, object] = field(default_factory=dict)
