"""The `pinned` export: a folder that, on `PYTHONPATH`, gives a program's autotuner its winners."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from mpconsole.core.autotune.grid import distinct
from mpconsole.core.autotune.plan import KernelKey, Origin, TableRow, kernel_names
from mpconsole.core.devices.injection import AUTOTUNER_HELPERS, injected_files
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert, read_json
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.points import Point, Value, key_of

_WINNERS = "winners.json"
_LENGTH = re.compile(r"seq|len|token|ctx|^[tsl]$", re.IGNORECASE)
_ROUND = 64  # a model's own widths are multiples of it


class _Timed(msgspec.Struct):
    config: Point
    ms: float | None = None


class _Winner(_Timed, kw_only=True):
    key: Point
    signature: str = ""  # of the launch that was tuned
    checked: bool = False
    own: _Timed | None = None  # the program's own best config, if the winner is one of ours


class _Kernel(msgspec.Struct):
    """As `backends.injected.pinned` reads it."""

    kernel: str
    source: str
    device: str
    module: str = ""
    timing: str = ""
    candidates: list[Point] = []
    winners: list[_Winner] = []
    disputed: list[Point] = []  # keys on which its own configs disagree

    def take(self, tuned: Sequence[tuple[TableRow, KernelKey]]) -> None:
        """In place of what it has for these keys."""
        keys = {key_of(key.values) for _, key in tuned}
        self.disputed = [values for values in self.disputed if key_of(values) not in keys]
        self.disputed += distinct([key.values for _, key in tuned if key.disputed])
        self.winners = [winner for winner in self.winners if key_of(winner.key) not in keys]
        # Shapes may share a key. The slowest has most to lose, so its winner is tried first.
        for row, key in sorted(tuned, key=lambda pair: -(pair[0].ms or math.inf)):
            if row.has_winner:
                self.winners.append(_winner(row, key))


class _Pinned(msgspec.Struct):
    version: int = 1
    kernels: list[_Kernel] = []


def pinned_files(
    folder: Path, rows: Sequence[TableRow], candidates: Sequence[Point], origin: Origin
) -> list[ExportFile]:
    """Winners already in the folder stay, for other kernels, devices and keys."""
    if not any(row.kernel_key and row.has_winner for row in rows):
        raise InputError(
            "pinned is for winners that `tune --command` chose inside Triton's autotuner, and this "
            "run has none: use the python, json or csv format"
        )
    path = folder / _WINNERS
    if (folder / "sitecustomize.py").exists() and not path.exists():
        raise InputError(f"{folder} has a sitecustomize.py of its own: name another folder")
    pinned = convert(read_json(path), _Pinned, path) if path.exists() else _Pinned()
    kernels = {(old.kernel, old.source, old.device, old.module): old for old in pinned.kernels}
    tuned = defaultdict(list)
    for row in rows:
        if key := row.kernel_key:
            tuned[row.kernel, key.source, key.device, row.module].append((row, key))
    for name, keys in tuned.items():
        if name not in kernels:  # winners that name no module are this kernel's too
            kernels[name] = kernels.pop((*name[:3], ""), _Kernel(*name, origin.timing))
        kernel = kernels[name]
        kernel.module = name[3]
        kernel.candidates += [point for point in candidates if point not in kernel.candidates]
        kernel.take(keys)

    text = msgspec.json.format(msgspec.json.encode(_Pinned(kernels=list(kernels.values()))))
    code = injected_files("pinned", *AUTOTUNER_HELPERS)
    return [
        ExportFile(path, text.decode() + "\n", tuple(_notes(folder, rows))),
        *(ExportFile(folder / name, source.decode()) for name, source in code.items()),
    ]


def _winner(row: TableRow, key: KernelKey) -> _Winner:
    return _Winner(
        row.config or {},
        row.ms,
        key=key.values,
        signature=key.signature,
        checked=key.checked,
        own=_Timed(key.own.config, key.own.ms) if key.own else None,
    )


def _notes(folder: Path, rows: Sequence[TableRow]) -> Iterator[str]:
    yield f"to use the winners, put {folder} first on PYTHONPATH"
    if left := sum(row.has_winner and not row.kernel_key for row in rows):
        yield f"{left} winners are left out: they came from a table, or were only observed"
    keys = [row.kernel_key for row in rows if row.kernel_key]
    if unchecked := sum(key.own is not None and not key.checked for key in keys):
        yield (
            f"{unchecked} winners came from --candidates, and their outputs were not checked: "
            "the program's own best configs take their places"
        )
    if disputed := sum(key.disputed for key in keys):
        yield (
            f"the program's own configs disagree on {disputed} keys: their kernels get a winner "
            "only for the very launches that were tuned"
        )


def retuning_keys(rows: Sequence[TableRow]) -> dict[str, dict[str, list[int]]]:
    """By kernel: the arguments in its key that look like raw lengths, with the values seen."""
    seen: defaultdict[tuple[str, str], set[Value]] = defaultdict(set)
    names = kernel_names(rows)
    for row in rows:
        for name, value in row.kernel_key.values.items() if row.kernel_key else ():
            seen[names[row.module, row.kernel], name].add(value)
    found: dict[str, dict[str, list[int]]] = {}
    for (kernel, name), values in seen.items():
        sizes = sorted(value for value in values if type(value) is int)
        raw = [n for n in sizes if n & (n - 1) and (n % _ROUND or _LENGTH.search(name))]
        if raw and len(sizes) > 2:
            found.setdefault(kernel, {})[name] = sizes
    return found
