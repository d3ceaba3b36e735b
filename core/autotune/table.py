"""A table on disk, where its entries come from, and what extending it would write."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from datetime import date
from itertools import chain
from pathlib import Path

import msgspec
from msgspec.structs import replace

from mpconsole.core.autotune.own_formats import Csv, Json, Python, TableEntry
from mpconsole.core.autotune.plan import Inputs, Origin, TableRow, Task, kernel_names
from mpconsole.core.autotune.server_formats import Polar, Vllm
from mpconsole.core.autotune.servers import other_card
from mpconsole.core.autotune.table_formats import Entries, TableFormat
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


class Provenance(msgspec.Struct, frozen=True, omit_defaults=True):
    origin: Origin
    run: str
    date: str
    entries: list[str]
    kernel: str = ""  # after its module
    digest: str = ""  # as a row's
    inputs: Inputs | None = None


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
        return self._by_file([task.row for task in self._tasks])

    def check(self) -> None:
        """Refuse what can be known to be wrong without knowing the device."""
        for path in self.files():
            check_writable(path)
            _read_provenance(path, self._entries(path))

    def check_configs(self, configs: Sequence[Point], opaque: tuple[str, ...]) -> None:
        """Refuse candidates that it could not hold, before any is timed."""
        for config in configs:
            self._layout.entry(replace(self._tasks[0].row, config=config, opaque=opaque))

    def held_rows(self) -> dict[int, list[TableRow]]:
        """What it already holds, by task. Refuses a table of another device."""
        held: dict[int, list[TableRow]] = {}
        for path, numbers in self.files().items():
            entries = self._entries(path)
            self._guard(path, sources := _read_provenance(path, entries))
            source_of = {name: source for source in sources for name in source.entries}
            found = self._layout.rows_for(entries, [self._tasks[number] for number in numbers])
            held |= {number: rows for number, rows in zip(numbers, found, strict=True) if rows}
            for row in chain(*found):
                if source := source_of.get(self._layout.name(row)):
                    row.digest, row.inputs = source.digest, source.inputs
        return held

    def extended(self, rows: Sequence[TableRow], run: str, *, retuned: bool) -> list[ExportFile]:
        """Entries already there stay, unless they are of another digest, or `retuned` is set."""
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
        by_name = self._by_name(rows)
        new = {
            name: self._layout.beside(self._layout.entry(row), old) for name, row in by_name.items()
        }
        digests = {name: source.digest for source in sources for name in source.entries}
        added, replaced, differing = {}, set(), 0
        for name, before in self._names_before(by_name, old).items():
            row = by_name[name]
            is_stale = row.digest and digests.get(before, "") not in ("", row.digest)
            if before not in old or (row.status == "done" and (retuned or is_stale)):
                added[name] = row
                replaced.add(before)
            elif _config_of(old[before]) != _config_of(new[name]):
                differing += 1
        sources = self._with_ours(_restricted(sources, old.keys() - replaced), added, run)
        entries = {
            name: entry for name, entry in old.items() if name in new or name not in replaced
        }
        entries |= {name: new[name] for name in added}

        warnings = []
        if differing:
            warnings.append(
                f"{differing} of this run's shapes were in it already, and stay as they were"
            )
        if stale := self._stale_elsewhere(entries, sources, rows):
            warnings.append(
                f"{stale} entries for other shapes are from before the kernel changed: tune those"
            )
        if added and self._may_mix_devices(entries, sources, run):
            warnings.append("nothing says that its entries and this run's come from one device")
        warnings += self._layout.shortfalls(rows)
        notes = (f"{path.name}: {'; '.join(warnings)}",) if warnings else ()
        return [
            ExportFile(path, self._layout.text(entries), notes),
            ExportFile(provenance_path(path), _provenance_text(sources)),
        ]

    def _by_name(self, rows: list[TableRow]) -> dict[str, TableRow]:
        by_name: dict[str, TableRow] = {}
        for row in rows:
            first = by_name.setdefault(name := self._layout.name(row), row)
            if _config_of(self._layout.entry(first)) == _config_of(self._layout.entry(row)):
                continue
            if first.key == row.key:
                raise InputError(
                    f"two autotuners have winners for {name}, and a table cannot tell them apart: "
                    "use the pinned format"
                )
            raise InputError(
                f"{row.kernel} has several winners for {name}, one for each of Triton's keys, "
                "and this format holds one: use the python, json or csv format"
            )
        return by_name

    def _names_before(self, by_name: dict[str, TableRow], old: Entries) -> dict[str, str]:
        """An entry that names no module is the kernel's own, unless another has its name too."""
        kernels = kernel_names(by_name.values())
        return {
            name: name
            if name in old or kernels[row.module, row.kernel] != row.kernel
            else self._layout.name(replace(row, module=""))
            for name, row in by_name.items()
        }

    def _with_ours(
        self, sources: list[Provenance], added: dict[str, TableRow], run: str
    ) -> list[Provenance]:
        ours = [source for source in sources if (source.run, source.origin) == (run, self._origin)]
        groups = {(source.kernel, source.digest, source.inputs): source.entries for source in ours}
        for name, row in added.items():
            groups.setdefault((row.full_name, row.digest, row.inputs), []).append(name)
        today = date.today().isoformat()
        return [
            *(source for source in sources if source not in ours),
            *(Provenance(self._origin, run, today, names, *of) for of, names in groups.items()),
        ]

    def _stale_elsewhere(
        self, entries: Entries, sources: list[Provenance], rows: list[TableRow]
    ) -> int:
        """Entries of these rows' kernels, with other digests, whose shapes this run lacks."""
        now = {(row.full_name, row.digest) for row in rows if row.digest}
        kernels = {kernel for kernel, _ in now}
        stale = {
            name
            for source in sources
            if source.digest and source.kernel in kernels
            if (source.kernel, source.digest) not in now
            for name in source.entries
        }
        in_run = chain(*self._layout.rows_for(entries, self._tasks)) if stale else ()
        return len(stale - set(map(self._layout.name, in_run)))

    def _may_mix_devices(self, entries: Entries, sources: list[Provenance], run: str) -> bool:
        """Whether some other run's entry is not known to be of this run's device."""
        vouched = {
            name
            for source in sources
            if source.run == run or (source.origin.device and self._origin.device)
            for name in source.entries
        }
        return bool(entries.keys() - vouched - {"triton_version"})

    def _by_file(self, rows: Sequence[TableRow]) -> dict[Path, list[int]]:
        names = kernel_names([*rows, *(task.row for task in self._tasks if task.kernel)])
        kernels = len(set(names.values()))
        files = defaultdict(list)
        for number, row in enumerate(rows):
            kernel = names[row.module, row.kernel]
            files[self._layout.file_for(self._to, kernel, row.shape, kernels)].append(number)
        return files

    def _entries(self, path: Path) -> Entries:
        return self._layout.read(path) if _has_content(path) else {}

    def _guard(self, path: Path, sources: list[Provenance]) -> None:
        origins = [source.origin for source in sources]
        if self._origin.timing == "measured":
            origins.append(replace(self._origin, device=other_card(path, self._origin.device)))
        for origin in origins:
            if origin.clashes_with(self._origin) and not self._force:
                raise InputError(
                    f"{path} is for timings {origin.label}, and this run's are "
                    f"{self._origin.label}: name another table, or mix them with --force"
                )


def _config_of(entry: object) -> object:
    return entry.config if isinstance(entry, TableEntry) else entry


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0
