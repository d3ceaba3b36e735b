"""A table on disk, where its entries come from, and what extending it would write."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import date
from pathlib import Path

import msgspec
from msgspec.structs import replace

from mpconsole.core.autotune.plan import Origin, TableRow, Task
from mpconsole.core.autotune.table_formats import (
    Csv,
    Entries,
    Json,
    Polar,
    Python,
    TableFormat,
    Vllm,
)
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert, read_json
from mpconsole.core.files.writing import ExportFile, check_writable
from mpconsole.core.points import Point, PointKey, distance, key_of

TABLE_FORMATS: dict[str, type[TableFormat]] = {
    "polar": Polar,
    "vllm": Vllm,
    "python": Python,
    "json": Json,
    "csv": Csv,
}

_MOST_COMPARED = 256
_SPARE_HINTS = 5  # shared among the tasks, since few have few others to learn from


class Provenance(msgspec.Struct, frozen=True):
    origin: Origin
    run: str
    date: str
    entries: list[str]


def provenance_path(table: Path) -> Path:
    return table.with_name(f"about.{table.name}.provenance")


def _read_provenance(table: Path, entries: Collection[str]) -> list[Provenance]:
    """Those of the entries that the table still holds."""
    path = provenance_path(table)
    sources = convert(read_json(path), list[Provenance], path) if entries and path.is_file() else []
    return _restricted(sources, entries)


def _restricted(sources: list[Provenance], entries: Collection[str]) -> list[Provenance]:
    trimmed = (
        msgspec.structs.replace(
            source, entries=[name for name in source.entries if name in entries]
        )
        for source in sources
    )
    return [source for source in trimmed if source.entries]


def _provenance_text(sources: list[Provenance]) -> str:
    return msgspec.json.format(msgspec.json.encode(sources)).decode() + "\n"


def _named_device(table: Path) -> str:
    """vLLM puts the device in the file's name."""
    found = re.search(r"device_name=([^,]+)", table.stem)
    return found[1].replace("_", " ") if found else ""


def fitting_formats(shapes: Sequence[Point]) -> list[str]:
    formats = []
    for name, layout in TABLE_FORMATS.items():
        with suppress(InputError):
            layout(shapes, Origin())
            formats.append(name)
    return formats


def format_of(path: Path, shapes: Sequence[Point]) -> str:
    """By the suffix; for .json, by what the file holds, or else the first format that fits."""
    suffix = path.suffix.lower()
    if path.is_dir() or not suffix or path.name.startswith("best_configs_"):
        return "polar"
    if suffix in (".py", ".csv"):
        return "python" if suffix == ".py" else "csv"
    if suffix != ".json":
        raise InputError(f"--table takes a .json, .py or .csv file, or a folder, not {path.name}")
    document = read_json(path) if _has_content(path) else None
    if isinstance(document, list):
        return "json"
    if isinstance(document, dict) and document:
        return "polar" if any(key.startswith("(") for key in document) else "vllm"
    return next(name for name in fitting_formats(shapes) if name != "python")


def nearest_winners(path: Path, tasks: Sequence[Task]) -> list[list[TableRow]]:
    """For each task, the table's winners on its shape or, failing that, on the nearest."""
    if not path.exists():
        raise InputError(f"cannot read {path}: no such file")
    shapes = [task.shape for task in tasks]
    layout = TABLE_FORMATS[format_of(path, shapes)](shapes, Origin())
    by_kernel: defaultdict[str, dict[PointKey, list[TableRow]]] = defaultdict(dict)
    for kernel in {task.kernel for task in tasks}:
        files = sorted(path.glob(f"best_configs_{kernel}*.json")) if path.is_dir() else [path]
        rows = [row for file in files for row in layout.rows(layout.read(file))]
        for row in [row for row in rows if row.kernel == kernel] or rows:
            by_kernel[kernel].setdefault(key_of(row.shape), []).append(row)
    if not by_kernel:
        raise InputError(f"{path} holds no winners to start from")

    def nearest(task: Task) -> list[TableRow]:
        known = by_kernel[task.kernel]
        if exact := known.get(key_of(task.shape)):
            return exact
        some = list(known.values())[:: 1 + len(known) // _MOST_COMPARED]
        some.sort(key=lambda rows: distance(task.shape, rows[0].shape))
        return [row for rows in some[: 1 + _SPARE_HINTS // len(tasks)] for row in rows]

    return list(map(nearest, tasks))


class TunedTable:
    def __init__(
        self, format: str, to: Path, tasks: Sequence[Task], origin: Origin, *, force: bool
    ) -> None:
        self._layout = TABLE_FORMATS[format]([task.shape for task in tasks], origin)
        self._to, self._tasks, self._origin, self._force = to, tasks, origin, force

    def files(self) -> dict[Path, list[int]]:
        """The tasks of each file."""
        rows = [TableRow(kernel=task.kernel, shape=task.shape) for task in self._tasks]
        return self._by_file(rows)

    def check(self) -> None:
        """Refuse what can be known to be wrong without knowing the device."""
        for path in self.files():
            check_writable(path)
            _read_provenance(path, self._entries(path))

    def held_rows(self) -> dict[int, list[TableRow]]:
        """What it already holds, by task. Refuses a table of another device."""
        held: dict[int, list[TableRow]] = {}
        for path, numbers in self.files().items():
            entries = self._entries(path)
            self._guard(path, _read_provenance(path, entries))
            found = self._layout.rows_for(entries, [self._tasks[number] for number in numbers])
            held |= {number: rows for number, rows in zip(numbers, found, strict=True) if rows}
        return held

    def extended(self, rows: Sequence[TableRow], run: str, *, retuned: bool) -> list[ExportFile]:
        """Entries already there stay, unless `retuned` says that the new rows replace them."""
        return [
            file
            for path, numbers in self._by_file(rows).items()
            for file in self._extend(path, [rows[number] for number in numbers], run, retuned)
        ]

    def _extend(
        self, path: Path, rows: list[TableRow], run: str, retuned: bool
    ) -> list[ExportFile]:
        old = self._entries(path)
        sources = _read_provenance(path, old)
        self._guard(path, sources)
        new: Entries = {}
        for row in rows:
            name, entry = self._layout.name(row), self._layout.entry(row)
            if new.setdefault(name, entry) != entry:
                raise InputError(
                    f"{row.kernel} has several winners for {name}, one for each of Triton's keys, "
                    "and this format holds one: use the python, json or csv format"
                )
        fresh = {self._layout.name(row) for row in rows if retuned and row.status == "done"}
        added = {name: entry for name, entry in new.items() if name in fresh or name not in old}
        others = _restricted(sources, old.keys() - added.keys())
        mine = [source for source in others if (source.run, source.origin) == (run, self._origin)]
        names = [name for source in mine for name in source.entries] + list(added)
        sources = [source for source in others if source not in mine]
        if names:
            sources.append(Provenance(self._origin, run, date.today().isoformat(), names))

        warnings = []
        if kept := sum(name not in added and old[name] != new[name] for name in new):
            warnings.append(
                f"{kept} of this run's shapes were in it already, and stay as they were"
            )
        known = {name for source in sources if source.origin.device for name in source.entries}
        foreign = {name for name in old if name != "triton_version"} - {*names}
        if added and foreign and (foreign - known or not self._origin.device):
            warnings.append("nothing says that its entries and this run's come from one device")
        warnings += self._layout.shortfalls(rows)
        notes = (f"{path.name}: {'; '.join(warnings)}",) if warnings else ()
        return [
            ExportFile(path, self._layout.text(old | added), notes),
            ExportFile(provenance_path(path), _provenance_text(sources)),
        ]

    def _by_file(self, rows: Sequence[TableRow]) -> dict[Path, list[int]]:
        kernels = len({row.kernel for row in rows} | {t.kernel for t in self._tasks if t.kernel})
        files = defaultdict(list)
        for number, row in enumerate(rows):
            files[self._layout.file_for(self._to, row, kernels)].append(number)
        return files

    def _entries(self, path: Path) -> Entries:
        return self._layout.read(path) if _has_content(path) else {}

    def _guard(self, path: Path, sources: list[Provenance]) -> None:
        origins = [source.origin for source in sources]
        if self._origin.timing == "measured":
            origins.append(replace(self._origin, device=_named_device(path)))
        for origin in origins:
            if origin.clashes_with(self._origin) and not self._force:
                raise InputError(
                    f"{path} is for timings {origin.label}, and this run's are "
                    f"{self._origin.label}: name another table, or mix them with --force"
                )


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0
