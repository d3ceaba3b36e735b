"""The `pinned` export: a folder that, on `PYTHONPATH`, gives a program's autotuner its winners."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec

from mpconsole.core.autotune.plan import Origin, TableRow
from mpconsole.core.devices.injection import injected_files
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert, read_json
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.points import Point, Value, key_of

_WINNERS = "winners.json"
_LENGTH = re.compile(r"seq|len|token|ctx|^[tsl]$", re.IGNORECASE)
_ROUND = 64  # a model's own widths are multiples of it


class _Winner(msgspec.Struct):
    key: Point
    config: Point


class _Kernel(msgspec.Struct):
    """As `backends.injected.pinned` reads it."""

    kernel: str
    source: str
    device: str
    timing: str
    candidates: list[Point] = []
    winners: list[_Winner] = []


class _Pinned(msgspec.Struct):
    version: int = 1
    kernels: list[_Kernel] = []


def pinned_files(
    folder: Path, rows: Sequence[TableRow], candidates: Sequence[Point], origin: Origin
) -> list[ExportFile]:
    """Winners already in the folder stay, for other kernels, devices and keys."""
    if not any(row.kernel_key for row in rows):
        raise InputError(
            "pinned is for winners that `tune --command` chose inside Triton's autotuner, and this "
            "run has none: use the python, json or csv format"
        )
    path = folder / _WINNERS
    if (folder / "sitecustomize.py").exists() and not path.exists():
        raise InputError(f"{folder} has a sitecustomize.py of its own: name another folder")
    pinned = convert(read_json(path), _Pinned, path) if path.exists() else _Pinned()
    kernels = {(old.kernel, old.source, old.device): old for old in pinned.kernels}
    # Shapes may share a key. The slowest has most to lose, so its winner is written last.
    for row in sorted(rows, key=lambda row: row.ms or math.inf):
        if key := row.kernel_key:
            name = row.kernel, key.source, key.device
            kernel = kernels.setdefault(name, _Kernel(*name, origin.timing))
            kernel.candidates += [point for point in candidates if point not in kernel.candidates]
            kernel.winners.append(_Winner(key.values, row.config or {}))
    for kernel in kernels.values():
        kernel.winners = list({key_of(winner.key): winner for winner in kernel.winners}.values())

    notes = [f"to use the winners, put {folder} first on PYTHONPATH"]
    if left := sum(not row.kernel_key for row in rows):
        notes.append(f"{left} winners are left out: they came from a table, or were only observed")
    text = msgspec.json.format(msgspec.json.encode(_Pinned(kernels=list(kernels.values()))))
    code = injected_files("pinned", "autotuner")
    return [
        ExportFile(path, text.decode() + "\n", tuple(notes)),
        *(ExportFile(folder / name, source.decode()) for name, source in code.items()),
    ]


def retuning_keys(rows: Sequence[TableRow]) -> dict[str, dict[str, list[int]]]:
    """By kernel: the arguments in its key that look like raw lengths, with the values seen."""
    seen: defaultdict[tuple[str, str], set[Value]] = defaultdict(set)
    for row in rows:
        for name, value in row.kernel_key.values.items() if row.kernel_key else ():
            seen[row.kernel, name].add(value)
    found: dict[str, dict[str, list[int]]] = {}
    for (kernel, name), values in seen.items():
        sizes = sorted(value for value in values if type(value) is int)
        raw = [n for n in sizes if n & (n - 1) and (n % _ROUND or _LENGTH.search(name))]
        if raw and len(sizes) > 2:
            found.setdefault(kernel, {})[name] = sizes
    return found
