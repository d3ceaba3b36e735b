"""Polar-Sparsity's and vLLM's tables: a JSON object from a shape to a config, and no other key."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from mpconsole.core.autotune.gather import TILE_FIELDS
from mpconsole.core.autotune.plan import Origin, Row, Task
from mpconsole.core.autotune.points import Point, label, names_of, varying_names
from mpconsole.core.autotune.tables.layout import Entries, Layout, essentials
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert, read_json

_VERSION_KEY = "triton_version"
_TOKENS = r"m|batch(_size)?|bs|(num_)?tokens"
_POLAR_SIZES = (_TOKENS, r"in_features|in", r"hidden(_features|_size)?", r"index_size|i")
_POLAR_OPTIONS: Point = {"num_warps": 4, "num_ctas": 1, "num_stages": 3, "maxnreg": None}


class _Keyed(Layout):
    title: str
    key_pattern: str
    _axes: list[str]

    def name(self, row: Row) -> str:
        return _key([row.shape[axis] for axis in self._axes])

    def read(self, path: Path) -> Entries:
        document = read_json(path)
        if not isinstance(document, dict):
            raise InputError(f"{path} is not a {self.title} table, which is a JSON object")
        entries: Entries = {}
        for key, entry in document.items():
            if not re.fullmatch(self.key_pattern, key.replace(" ", "")):
                raise InputError(f"{path} is not a {self.title} table: it has the key {key!r}")
            if key != _VERSION_KEY:
                convert(entry, Point, f"{path}, {key}")
                key = _key(_sizes(key))
            if key in entries:
                raise InputError(f"{path}: the key {key!r} appears twice; keep one")
            entries[key] = entry
        return entries

    def text(self, entries: Entries) -> str:
        return (
            json.dumps({key: entries[key] for key in sorted(entries, key=_sizes)}, indent=4) + "\n"
        )

    def rows_for(self, entries: Entries, tasks: Sequence[Task]) -> list[list[Row]]:
        rows = [Row(kernel=task.kernel, shape=task.shape) for task in tasks]
        for row in rows:
            row.config = convert(entries.get(self.name(row), {}), Point, self.title)
        return [[row] if row.config else [] for row in rows]


class Polar(_Keyed):
    title = "Polar"
    key_pattern = r"\(\d{1,18}(,\d{1,18}){3}\)"

    def __init__(self, shapes: Sequence[Point], origin: Origin) -> None:
        super().__init__(shapes, origin)
        names = _whole_number_names(shapes)
        self._axes = [name for size in _POLAR_SIZES for name in _named(size, names)[:1]]
        if len(self._axes) < 4 or set(varying_names(list(shapes))) - set(self._axes):
            raise InputError(
                "a Polar table is keyed by batch, in_features, hidden and index_size, and this "
                f"run's shapes are like {label(shapes[0])!r}: use the python, json or csv format"
            )

    def file_for(self, to: Path, row: Row, kernels: int) -> Path:
        if to.suffix.lower() != ".json":
            return to / f"best_configs_{_file_safe(row.kernel)}_{row.shape[self._axes[1]]}.json"
        if kernels > 1:
            raise InputError(f"a Polar file holds one kernel, not {kernels}: name a folder instead")
        return to

    def entry(self, row: Row) -> Point:
        config = _POLAR_OPTIONS | (row.config or {})
        if missing := [name for name in TILE_FIELDS if name not in config]:
            raise InputError(
                f"a Polar table needs {missing[0]}, which the configs of {row.kernel} lack: "
                "use the python, json or csv format"
            )
        return {name: config[name] for name in (*TILE_FIELDS, *_POLAR_OPTIONS)}

    def left_out(self, config: Point) -> list[str]:
        return [name for name in essentials(config) if name not in (*TILE_FIELDS, *_POLAR_OPTIONS)]


class Vllm(_Keyed):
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

    def file_for(self, to: Path, row: Row, kernels: int) -> Path:
        """vLLM fixes the file's name, so each of several kernels gets a folder."""
        return to if kernels <= 1 else to.parent / _file_safe(row.kernel) / to.name

    def entry(self, row: Row) -> Point:
        return essentials(row.config or {})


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
