"""Our own tables: JSON, CSV and a Python module."""

import ast
import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from mpconsole.core.autotune.plan import TableRow, Task
from mpconsole.core.autotune.spelling import clean_config, clean_shape, field_name
from mpconsole.core.autotune.table_formats import Entries, TableFormat, essentials, plain_config
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert, read_json
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.files.reading import read_text
from mpconsole.core.files.tables import table_text, timing_rows
from mpconsole.core.points import (
    Point,
    PointKey,
    key_of,
    label,
    names_of,
    typed_value,
)

_MODULE_TEMPLATE = CONFIGS / "kernels" / "table.py.txt"
_OWN_COLUMNS = ("kernel", "key", "ms", "timing", "device")
_MODULE = "module"  # the last column, where a table has it
_OPTIONAL = (_MODULE, "elsewhere")
_SPEEDUP = "speedup_over_"


class TableEntry(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    kernel: str
    module: str = ""
    shape: Point
    key: str = ""
    config: Point
    ms: float | None = None
    speedups: dict[str, float] = {}
    timing: str = ""
    device: str = ""


class _OwnFormat(TableFormat):
    serves_nearest = False

    def name(self, row: TableRow | TableEntry) -> str:
        kernel = f"{row.module}.{row.kernel}" if row.module else row.kernel
        return " ".join(filter(None, (kernel, label(dict(sorted(row.shape.items()))), row.key)))

    def entry(self, row: TableRow) -> TableEntry:
        return TableEntry(
            kernel=row.kernel,
            module=row.module,
            shape=row.shape,
            key=row.key,
            config=plain_config(row),
            ms=row.ms,
            speedups={name: round(ratio, 3) for name, ratio in row.speedups.items()},
            timing=self.origin.timing,
            device=self.origin.device,
        )

    def rows_for(self, entries: Entries, tasks: Sequence[Task]) -> list[list[TableRow]]:
        by_shape: defaultdict[PointKey, list[TableRow]] = defaultdict(list)
        for row in self.rows(entries):
            by_shape[key_of(row.shape)].append(row)
        return [
            [
                msgspec.structs.replace(row, shape=task.shape)
                for row in by_shape[key_of(task.shape)]
                if task.kernel in ("", row.kernel) and _may_be_one(task.module, row.module)
            ]
            for task in tasks
        ]

    def rows(self, entries: Entries) -> list[TableRow]:
        return [
            TableRow(
                kernel=old.kernel,
                module=old.module,
                shape=old.shape,
                key=old.key,
                config=old.config,
                ms=old.ms,
            )
            for old in entries.values()
        ]

    def _named(self, winners: Iterable[TableEntry], path: Path) -> Entries:
        entries: Entries = {}
        spellings: dict[tuple[str, str], str] = {}
        for winner in (_cleaned(winner, str(path)) for winner in winners):
            like = winner.module, winner.kernel.casefold().rstrip(".")
            if (usual := spellings.setdefault(like, winner.kernel)) != winner.kernel:
                raise InputError(f"{path} has {usual!r} and {winner.kernel!r}: spell it in one way")
            if entries.setdefault(self.name(winner), winner) is not winner:
                raise InputError(f"{path} has two entries for {self.name(winner)}; keep one")
        return entries


def _cleaned(entry: TableEntry, where: str) -> TableEntry:
    texts = {name: getattr(entry, name) for name in ("kernel", "module", "key")}
    return msgspec.structs.replace(
        entry,
        **{name: unicodedata.normalize("NFKC", text).strip() for name, text in texts.items()},
        shape=clean_shape(entry.shape, where),
        config=clean_config(entry.config, where),
        ms=entry.ms if entry.ms is not None and math.isfinite(entry.ms) else None,
    )


def _fields(entry: TableEntry) -> dict[str, Any]:
    """Without those that only some kernels need."""
    fields = msgspec.structs.asdict(entry)
    return {name: value for name, value in fields.items() if value or name not in _OPTIONAL}


def _may_be_one(module: str, other: str) -> bool:
    return module == other or not (module and other)


class Json(_OwnFormat):
    def read(self, path: Path) -> Entries:
        return self._named(convert(read_json(path), list[TableEntry], path), path)

    def text(self, entries: Entries) -> str:
        lines = (f"  {json.dumps(_fields(winner))}" for winner in entries.values())
        return "[\n" + ",\n".join(lines) + "\n]\n"


class _PythonEntry(TableEntry, frozen=True, kw_only=True):
    elsewhere: Point | None = None  # for other shapes, if the config was checked on this one only


class Python(_OwnFormat):
    serves_nearest = True

    def entry(self, row: TableRow) -> TableEntry:
        entry = super().entry(msgspec.structs.replace(row, config=essentials(row.config or {})))
        own = row.kernel_key.own if row.kernel_key else None
        elsewhere = essentials(own.config) if own else None
        return _PythonEntry(**msgspec.structs.asdict(entry), elsewhere=elsewhere)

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
        return self._named(convert(listed, list[_PythonEntry], path), path)

    def text(self, entries: Entries) -> str:
        lines = "".join(f"    {_fields(winner)!r},\n" for winner in entries.values())
        return read_text(_MODULE_TEMPLATE).replace("WINNERS = []", f"WINNERS = [\n{lines}]")


class Csv(_OwnFormat):
    """The shape's columns stand between `kernel` and `key`, and the config's from there to `ms`."""

    def entry(self, row: TableRow) -> TableEntry:
        for name, value in (row.config or {}).items():
            if not str(value) or typed_value(str(value)) != value:
                raise InputError(
                    f"a config of {row.kernel} has {name}={value!r}, which a CSV would read as "
                    "another value: use the python or json format"
                )
        return super().entry(row)

    def read(self, path: Path) -> Entries:
        (_, header), *rows = timing_rows(path)
        if [name for name in header if name in _OWN_COLUMNS] != list(_OWN_COLUMNS):
            raise InputError(
                f"{path} is not a table as mpconsole writes it, with the columns "
                f"{', '.join(_OWN_COLUMNS)} in this order: name another"
            )
        key, ms = header.index("key"), header.index("ms")
        for name in header[key + 1 : ms]:
            # `Block M` may have been BLOCK_M or block_m, and a kernel takes only one of them.
            if " " in name and name.istitle() and not field_name(name).islower():
                raise InputError(f"{path}: spell the column {name!r} as the kernel does")
        winners = []
        for line, cells in rows:
            if len(cells) <= ms or any(cells[len(header) :]):
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cells under {len(header)} columns"
                )
            by_name = dict(zip(header, map(_unguarded, cells), strict=False))
            fields = {name: by_name[name] for name in _OWN_COLUMNS if by_name.get(name)}
            if _MODULE in header[ms:]:
                fields[_MODULE] = by_name.get(_MODULE, "")
            speedups = {
                name.removeprefix(_SPEEDUP): cell
                for name, cell in by_name.items()
                if name.startswith(_SPEEDUP) and cell
            }
            shape, config = _point(header[1:key], by_name), _point(header[key + 1 : ms], by_name)
            winner = fields | {"shape": shape, "config": config, "speedups": speedups}
            winners.append(convert(winner, TableEntry, f"{path}, line {line}"))
        return self._named(winners, path)

    def text(self, entries: Entries) -> str:
        winners: list[TableEntry] = list(entries.values())
        sizes, fields = names_of(w.shape for w in winners), names_of(w.config for w in winners)
        baselines = list(dict.fromkeys(name for winner in winners for name in winner.speedups))
        taken = (*_OWN_COLUMNS, _MODULE)
        header = [
            "kernel",
            *(f"shape.{name}" if name in taken else name for name in sizes),
            "key",
            *(f"config.{name}" if name in (*taken, *sizes) else name for name in fields),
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
                winner.module,
            ]
            for winner in winners
        )
        if any(winner.module for winner in winners):
            return table_text([[*header, _MODULE], *rows])
        return table_text([header, *(row[:-1] for row in rows)])


def _point(columns: list[str], cells: dict[str, str]) -> Point:
    return {
        re.sub(r"^(shape|config)\.", "", name): typed_value(cells[name])
        for name in columns
        if cells.get(name)
    }


def _unguarded(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from reading it as a formula."""
    return re.sub(r"^'(?=[=+@-])", "", cell)
