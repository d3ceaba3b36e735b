"""What every format of a tuned table does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mpconsole.core.autotune.plan import HOOK, Origin, TableRow, Task
from mpconsole.core.errors import InputError
from mpconsole.core.points import (
    Point,
)

Entries = dict[str, Any]  # by name, each as its file holds it

# Triton prints these with every config. At these values they ask for nothing, and other
# versions of it would refuse them.
_IDLE_OPTIONS: Point = {
    "num_ctas": 1,
    "maxnreg": None,
    "ir_override": None,
    HOOK: None,
    "num_buffers_warp_spec": 0,
    "num_consumer_groups": 0,
    "reg_dec_producer": 0,
    "reg_inc_consumer": 0,
}


class TableFormat(ABC):
    serves_nearest = True  # its reader gives a shape that it lacks the winner of another

    def __init__(self, shapes: Sequence[Point], origin: Origin) -> None:
        """Raises InputError if the format cannot tell these shapes apart."""
        self.origin = origin

    def file_for(self, to: Path, kernel: str, shape: Point, kernels: int) -> Path:
        return to

    @abstractmethod
    def name(self, row: TableRow) -> str: ...

    @abstractmethod
    def entry(self, row: TableRow) -> Any:
        """Raises InputError unless it can hold the whole of the row's config."""

    def beside(self, entry: Any, others: Entries) -> Any:
        """A new entry, in the form that the reader of these others expects."""
        return entry

    @abstractmethod
    def read(self, path: Path) -> Entries:
        """Raises InputError for a file that is not such a table."""

    @abstractmethod
    def text(self, entries: Entries) -> str: ...

    @abstractmethod
    def rows_for(self, entries: Entries, tasks: Sequence[Task]) -> list[list[TableRow]]:
        """What the table already holds for each task."""

    @abstractmethod
    def rows(self, entries: Entries) -> list[TableRow]:
        """All that it holds. Where it does not name a kernel, that is empty."""

    def shortfalls(self, rows: Sequence[TableRow]) -> list[str]:
        """What of these rows the table's reader will not get."""
        return []


def essentials(config: Point) -> Point:
    return {name: value for name, value in config.items() if _IDLE_OPTIONS.get(name, ...) != value}


def plain_config(row: TableRow) -> Point:
    """Raises InputError if a field holds only the name of its value."""
    config = row.config or {}
    for name in row.opaque:
        if config.get(name) is not None:
            raise InputError(
                f"a config of {row.kernel} has {name}={config[name]}, which is not plain data, so "
                "no table can hold it: use the pinned format, after `tune --command`"
            )
    return config
