"""The formats of tuned tables: Polar-Sparsity's and vLLM's, and our own JSON, CSV and Python."""

import ast
import json
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from mpconsole.core.autotune.gather import TILE_FIELDS
from mpconsole.core.autotune.plan import HOOK, Origin, TableRow, Task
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
    varying_names,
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

_VERSION_KEY = "triton_version"
_TOKENS = r"m|batch(_size)?|bs|(num_)?tokens"
_POLAR_SIZES = (_TOKENS, r"in_features|in", r"hidden(_features|_size)?", r"index_size|i")
_POLAR_OPTIONS: Point = {"num_warps": 4, "num_ctas": 1, "num_stages": 3, "maxnreg": None}

_MODULE_TEMPLATE = CONFIGS / "kernels" / "table.py.txt"
_OWN_COLUMNS = ("kernel", "key", "ms", "timing", "device")
_MODULE = "module"  # the last column, where a table has it
_SPEEDUP = "speedup_over_"


class TableFormat(ABC):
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


class _KeyedFormat(TableFormat):
    title: str
    key_pattern: str
    _axes: list[str]

    def name(self, row: TableRow) -> str:
        return _key([row.shape[axis] for axis in self._axes])

    def _whole(self, row: TableRow) -> Point:
        if hook := (row.config or {}).get(HOOK):
            raise InputError(
                f"a config of {row.kernel} has the {HOOK} {hook}, and a {self.title} table has no "
                "place for a hook: use the python or pinned format"
            )
        return _plain_config(row)

    def _configs(self, entry: Any, where: str) -> dict[str, Point]:
        """Those that an entry holds, each by the prefix of its fields' names in a row."""
        return {"": convert(entry, Point, where)}

    def read(self, path: Path) -> Entries:
        document = read_json(path)
        if not isinstance(document, dict):
            raise InputError(f"{path} is not a {self.title} table, which is a JSON object")
        entries: Entries = {}
        for key, entry in document.items():
            if not re.fullmatch(self.key_pattern, key.strip()):
                raise InputError(f"{path} is not a {self.title} table: it has the key {key!r}")
            if key != _VERSION_KEY:
                self._configs(entry, f"{path}, {key}")
                key = _key(_sizes(key))
            if key in entries:
                raise InputError(f"{path}: the key {key!r} appears twice; keep one")
            entries[key] = entry
        return entries

    def text(self, entries: Entries) -> str:
        return (
            json.dumps({key: entries[key] for key in sorted(entries, key=_sizes)}, indent=4) + "\n"
        )

    def rows_for(self, entries: Entries, tasks: Sequence[Task]) -> list[list[TableRow]]:
        held: list[list[TableRow]] = []
        for row in (task.row for task in tasks):
            if (name := self.name(row)) not in entries:
                held.append([])
                continue
            configs = self._configs(entries[name], self.title).items()
            fields = {part + name: config[name] for part, config in configs for name in config}
            held.append([msgspec.structs.replace(row, config=fields or None)])
        return held

    def rows(self, entries: Entries) -> list[TableRow]:
        return [
            TableRow(
                kernel="", shape=dict(zip(self._axes, _sizes(key), strict=True)), config=config
            )
            for key, entry in entries.items()
            if key != _VERSION_KEY
            for config in self._configs(entry, self.title).values()
        ]


class Polar(_KeyedFormat):
    title = "Polar"
    key_pattern = r"\( *\d{1,18} *(, *\d{1,18} *){3}\)"

    def __init__(self, shapes: Sequence[Point], origin: Origin) -> None:
        super().__init__(shapes, origin)
        names = _whole_number_names(shapes)
        self._axes = [name for size in _POLAR_SIZES for name in _named(size, names)[:1]]
        if len(self._axes) < 4 or set(varying_names(list(shapes))) - set(self._axes):
            raise InputError(
                "a Polar table is keyed by batch, in_features, hidden and index_size, and this "
                f"run's shapes are like {label(shapes[0])!r}: use the python, json or csv format"
            )

    def file_for(self, to: Path, kernel: str, shape: Point, kernels: int) -> Path:
        if to.suffix.lower() != ".json":
            return to / f"best_configs_{_file_safe(kernel)}_{shape[self._axes[1]]}.json"
        if kernels > 1:
            raise InputError(f"a Polar file holds one kernel, not {kernels}: name a folder instead")
        return to

    def entry(self, row: TableRow) -> Point:
        config = _POLAR_OPTIONS | self._whole(row)
        if missing := [name for name in TILE_FIELDS if name not in config]:
            raise InputError(
                f"a Polar table needs {missing[0]}, which the configs of {row.kernel} lack: "
                "use the python, json or csv format"
            )
        if lost := sorted(essentials(config).keys() - {*TILE_FIELDS, *_POLAR_OPTIONS}):
            raise InputError(
                f"a Polar table has no place for {', '.join(lost)}, which the configs of "
                f"{row.kernel} have: use the python, json or csv format"
            )
        return {name: config[name] for name in (*TILE_FIELDS, *_POLAR_OPTIONS)}

    def shortfalls(self, rows: Sequence[TableRow]) -> list[str]:
        sizes = (_sizes(self.name(row)) for row in rows)
        if any(hidden != 4 * width for _, width, hidden, _ in sizes):
            return ["Polar-Sparsity will not find shapes whose hidden is not 4 x in_features"]
        return []


class Vllm(_KeyedFormat):
    """SGLang's too. An entry is a config, one for each product (`fc1`, `fc2`), or null."""

    title = "vLLM"
    key_pattern = rf"\d{{1,18}}|{_VERSION_KEY}"

    def __init__(self, shapes: Sequence[Point], origin: Origin) -> None:
        super().__init__(shapes, origin)
        names = _whole_number_names(shapes)
        varying = varying_names(list(shapes))
        self._axes = list(dict.fromkeys(_named(_TOKENS, names)[:1] + varying)) or names
        if len(self._axes) != 1 or self._axes[0] not in names:
            raise InputError(
                "a vLLM table is keyed by one token count, and this run's shapes are set by "
                f"{', '.join(self._axes) or 'no whole number'}: use the python, json or csv format"
            )

    def file_for(self, to: Path, kernel: str, shape: Point, kernels: int) -> Path:
        """vLLM fixes the file's name, so each of several kernels gets a folder."""
        return to if kernels <= 1 else to.parent / _file_safe(kernel) / to.name

    def entry(self, row: TableRow) -> dict[str, Any]:
        entry: dict[str, Any] = {}
        for name, value in essentials(self._whole(row)).items():
            product, _, field = name.rpartition(".")  # as `rows_for` names a nested field
            (entry.setdefault(product, {}) if product else entry)[field] = value
        return entry

    def beside(self, entry: Any, others: Entries) -> Any:
        """The reader of a nested table asks every entry for its products, which one kernel runs."""
        configs = [other for other in others.values() if isinstance(other, dict)]
        if configs and all(map(_is_nested, configs)) and not _is_nested(entry):
            return dict.fromkeys(configs[0], entry)
        return entry

    def _configs(self, entry: Any, where: str) -> dict[str, Point]:
        if entry is None:  # the server has a faster kernel of another kind for this many tokens
            return {}
        if _is_nested(entry):
            return {f"{name}.": convert(part, Point, where) for name, part in entry.items()}
        return super()._configs(entry, where)


def _is_nested(entry: object) -> bool:
    parts = entry.values() if isinstance(entry, dict) else ()
    return bool(parts) and all(isinstance(part, dict) for part in parts)


def _plain_config(row: TableRow) -> Point:
    config = row.config or {}
    for name in row.opaque:
        if config.get(name) is not None:
            raise InputError(
                f"a config of {row.kernel} has {name}={config[name]}, which is not plain data, so "
                "no table can hold it: use the pinned format, after `tune --command`"
            )
    return config


def _key(sizes: Sequence[object]) -> str:
    return str(sizes[0]) if len(sizes) == 1 else str(tuple(sizes))


def _sizes(key: str) -> list[int]:
    return [int(size) for size in re.findall(r"\d+", key)]


def _whole_number_names(shapes: Sequence[Point]) -> list[str]:
    def is_size(value: object) -> bool:
        return type(value) is int and value >= 0

    return [name for name in names_of(shapes) if all(is_size(shape.get(name)) for shape in shapes)]


def _named(pattern: str, names: list[str]) -> list[str]:
    return [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)]


def _file_safe(kernel: str) -> str:
    return re.sub(r"\W", "_", kernel)[:150]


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
    def name(self, row: TableRow | TableEntry) -> str:
        kernel = f"{row.module}.{row.kernel}" if row.module else row.kernel
        return " ".join(filter(None, (kernel, label(dict(sorted(row.shape.items()))), row.key)))

    def entry(self, row: TableRow) -> TableEntry:
        return TableEntry(
            kernel=row.kernel,
            module=row.module,
            shape=row.shape,
            key=row.key,
            config=_plain_config(row),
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
        for winner in winners:
            if entries.setdefault(self.name(winner), winner) is not winner:
                raise InputError(f"{path} has two entries for {self.name(winner)}; keep one")
        return entries


def _may_be_one(module: str, other: str) -> bool:
    return module == other or not (module and other)


class Json(_OwnFormat):
    def read(self, path: Path) -> Entries:
        return self._named(convert(read_json(path), list[TableEntry], path), path)

    def text(self, entries: Entries) -> str:
        lines = (f"  {json.dumps(msgspec.to_builtins(winner))}" for winner in entries.values())
        return "[\n" + ",\n".join(lines) + "\n]\n"


class _PythonEntry(TableEntry, frozen=True, kw_only=True):
    elsewhere: Point | None = None  # for other shapes, if the config was checked on this one only


class Python(_OwnFormat):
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
        lines = "".join(f"    {msgspec.structs.asdict(winner)!r},\n" for winner in entries.values())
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
            raise InputError(f"{path} is not a table that mpconsole wrote: name another")
        key, ms = header.index("key"), header.index("ms")
        winners = []
        for line, cells in rows:
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise InputError(
                    f"{path}, line {line}: {len(cells)} cells under {len(header)} columns"
                )
            by_name = dict(zip(header, map(_unguarded, cells), strict=False))
            fields = {name: by_name[name] for name in _OWN_COLUMNS if by_name.get(name)}
            if _MODULE in header[ms:]:
                fields[_MODULE] = by_name[_MODULE]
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
            _MODULE,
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
        return table_text([header, *rows])


def _point(columns: list[str], cells: dict[str, str]) -> Point:
    return {
        re.sub(r"^(shape|config)\.", "", name): typed_value(cells[name])
        for name in columns
        if cells.get(name)
    }


def _unguarded(cell: str) -> str:
    """Without the apostrophe that keeps a spreadsheet from reading it as a formula."""
    return re.sub(r"^'(?=[=+@-])", "", cell)
