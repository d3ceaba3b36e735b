"""What a table format must say of itself."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mpconsole.core.autotune.plan import Origin, Row, Task
from mpconsole.core.autotune.points import Point

Entries = dict[str, Any]  # by name, each as its file holds it

# Triton prints these with every config. At these values they ask for nothing, and other
# versions of it would refuse them.
_IDLE_OPTIONS: Point = {
    "num_ctas": 1,
    "maxnreg": None,
    "ir_override": None,
    "num_buffers_warp_spec": 0,
    "num_consumer_groups": 0,
    "reg_dec_producer": 0,
    "reg_inc_consumer": 0,
}


class Layout(ABC):
    def __init__(self, shapes: Sequence[Point], origin: Origin) -> None:
        """Raises InputError if the format cannot tell these shapes apart."""
        self.origin = origin

    def file_for(self, to: Path, row: Row, kernels: int) -> Path:
        return to

    @abstractmethod
    def name(self, row: Row) -> str: ...

    @abstractmethod
    def entry(self, row: Row) -> Any: ...

    @abstractmethod
    def read(self, path: Path) -> Entries:
        """Raises InputError for a file that is not such a table."""

    @abstractmethod
    def text(self, entries: Entries) -> str: ...

    @abstractmethod
    def rows_for(self, entries: Entries, tasks: Sequence[Task]) -> list[list[Row]]:
        """What the table already holds for each task."""

    def left_out(self, config: Point) -> list[str]:
        """The tuned fields that an entry has no place for."""
        return []


def essentials(config: Point) -> Point:
    return {name: value for name, value in config.items() if _IDLE_OPTIONS.get(name, ...) != value}
