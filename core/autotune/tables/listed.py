"""Tables for any kernel and any shapes: a list of winners, as JSON, CSV or a Python module."""

import ast
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from mpconsole.core.autotune.plan import Row, Task
from mpconsole.core.autotune.points import Point, PointKey, key_of, label, names_of, value_of
from mpconsole.core.autotune.tables.layout import Entries, Layout, essentials
from mpconsole.core.autotune.timing_csv import timing_rows
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert, read_json
from mpconsole.core.files.tables import table_text
from mpconsole.core.files.text import read_text
from mpconsole.core.home import CONFIGS

_MODULE_TEMPLATE = CONFIGS / "kernels" / "table.py.txt"
_OWN_COLUMNS = ("kernel", "key", "ms", "timing", "device")
_SPEEDUP = "speedup_over_"


class Winner(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kernel: str
    shape: Point
    key: str = ""
    config: Point
    ms: float | None = None
    speedups: dict[str, float] = {}
    timing: str = ""
    device: str = ""


class _Listed(Layout):
    def name(self, row: Row | Winner) -> str:
        return " ".join(filter(None, (row.kernel, label(dict(sorted(row.shape.items()))), row.key)))

    def entry(self, row: Row) -> Winner:
        return Winner(
            kernel=row.kernel,
            shape=row.shape,
            key=row.key,
            config=row.config or {},
            ms=row.ms,
            speedups={name: round(ratio, 3) for name, ratio in row.speedups.items()},
            timing=self.origin.timing,
            device=self.origin.device,
        )

    def rows_for(self, entries: Entries, tasks: Sequence[Task]) -> list[list[Row]]:
        by_shape: defaultdict[PointKey, list[Winner]] = defaultdict(list)
        for winner in entries.values():
            by_shape[key_of(winner.shape)].append(winner)
        return [
            [
                Row(kernel=old.kernel, shape=task.shape, key=old.key, config=old.config, ms=old.ms)
                for old in by_shape[key_of(task.shape)]
                if task.kernel in ("", old.kernel)
            ]
            for task in tasks
        ]

    def _named(self, winners: Iterable[Winner], path: Path) -> Entries:
        entries: Entries = {}
        for winner in winners:
            if entries.setdefault(self.name(winner), winner) is not winner:
                raise InputError(f"{path} has two entries for {self.name(winner)}; keep one")
        return entries


class Json(_Listed):
    def read(self, path: Path) -> Entries:
        return self._named(convert(read_json(path), list[Winner], path), path)

    def text(self, entries: Entries) -> str:
        lines = (f"  {json.dumps(msgspec.to_builtins(winner))}" for winner in entries.values())
        return "[\n" + ",\n".join(lines) + "\n]\n"


class Python(_Listed):
    def entry(self, row: Row) -> Winner:
        return super().entry(msgspec.structs.replace(row, config=essentials(row.config or {})))

    def read(self, path: Path) -> Entries:
        """The module is parsed, never run."""
        try:
            statements = ast.parse(read_text(path)).body
            (listed,) = (
                ast.literal_eval(statement.value)
                for statement in statements
                if isinstance(statement, ast.Assign)
                and ast.unparse(statement.targets[0]) == "WINNERS"
            )
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise InputError(f"{path} is not a table that mpconsole wrote: name another") from None
        return self._named(convert(listed, list[Winner], path), path)

    def text(self, entries: Entries) -> str:
        lines = "".join(f"    {msgspec.structs.asdict(winner)!r},\n" for winner in entries.values())
        return read_text(_MODULE_TEMPLATE).replace("WINNERS = []", f"WINNERS = [\n{lines}]")


class Csv(_Listed):
    """The shape's columns stand between `kernel` and `key`, and the config's from there to `ms`."""

    def read(self, path: Path) -> Entries:
        (_, header), *rows = timing_rows(path)
        if [name for name in header if name in _OWN_COLUMNS] != list(_OWN_COLUMNS):
            raise InputError(f"{path} is not a table that mpconsole wrote: name another")
        key, ms = header.index("key"), header.index("ms")
        winners = []
        for line, cells in rows:
            by_name = dict(zip(header, map(_unguarded, cells), strict=False))
            fields = {name: by_name[name] for name in _OWN_COLUMNS if by_name.get(name)}
            speedups = {
                name.removeprefix(_SPEEDUP): cell
                for name, cell in by_name.items()
                if name.startswith(_SPEEDUP) and cell
            }
            shape, config = _point(header[1:key], by_name), _point(header[key + 1 : ms], by_name)
            winner = fields | {"shape": shape, "config": config, "speedups": speedups}
            winners.append(convert(winner, Winner, f"{path}, line {line}"))
        return self._named(winners, path)

    def text(self, entries: Entries) -> str:
        winners: list[Winner] = list(entries.values())
        sizes, fields = names_of(w.shape for w in winners), names_of(w.config for w in winners)
        baselines = list(dict.fromkeys(name for winner in winners for name in winner.speedups))
        header = [
            "kernel",
            *(f"shape.{name}" if name in _OWN_COLUMNS else name for name in sizes),
            "key",
            *(f"config.{name}" if name in (*_OWN_COLUMNS, *sizes) else name for name in fields),
            "ms",
            *(_SPEEDUP + name for name in baselines),
            "timing",
            "device",
        ]
        rows = (
            [
                winner.kernel,
                *(str(winner.shape.get(name, "")) for name in sizes),
                winner.key,
                *(str(winner.config.get(name, "")) for name in fields),
                winner.ms,
                *(winner.speedups.get(name) for name in baselines),
                winner.timing,
                winner.device,
            ]
            for winner in winners
        )
        return table_text([header, *rows])


def _point(columns: list[str], cells: dict[str, str]) -> Point:
    return {name.rpartition(".")[2]: value_of(cells[name]) for name in columns if cells.get(name)}


def _unguarded(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from reading it as a formula."""
    return re.sub(r"^'(?=[=+@-])", "", cell)
