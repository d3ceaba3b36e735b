"""The tables that other programs read: Polar-Sparsity's, and vLLM's and SGLang's."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from mpconsole.core.autotune.gather import TILE_FIELDS
from mpconsole.core.autotune.plan import HOOK, Origin, TableRow, Task
from mpconsole.core.autotune.spelling import clean_config
from mpconsole.core.autotune.table_formats import Entries, TableFormat, essentials, plain_config
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert, read_json
from mpconsole.core.points import (
    Point,
    label,
    names_of,
    varying_names,
)

_VERSION_KEY = "triton_version"
_TOKENS = r"m|batch(_size)?|bs|(num_)?tokens"
_POLAR_SIZES = (_TOKENS, r"in_features|in", r"hidden(_features|_size)?", r"index_size|i")
_POLAR_OPTIONS: Point = {"num_warps": 4, "num_ctas": 1, "num_stages": 3, "maxnreg": None}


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
        return plain_config(row)

    def _configs(self, entry: Any, where: str) -> dict[str, Point]:
        """Those that an entry holds, each by the prefix of its fields' names in a row."""
        return {"": self._config(entry, where)}

    def _config(self, fields: Any, where: str) -> Point:
        return clean_config(convert(fields, Point, where), where)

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
            return {f"{name}.": self._config(part, where) for name, part in entry.items()}
        return super()._configs(entry, where)


def _is_nested(entry: object) -> bool:
    parts = entry.values() if isinstance(entry, dict) else ()
    return bool(parts) and all(isinstance(part, dict) for part in parts)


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
