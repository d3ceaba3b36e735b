"""What a benchmark run is asked with, and where its sweep comes from."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from mpconsole.core.bench.dialects import Rows
from mpconsole.core.errors import InputError, unknown
from mpconsole.core.files.documents import MAX_YAML_BYTES, convert, parse_yaml, read_yaml
from mpconsole.core.files.home import CONFIGS, named_files, user_folder
from mpconsole.core.files.reading import read_text
from mpconsole.core.files.tables import parameter_rows
from mpconsole.core.quantities import percentage
from mpconsole.core.runs.settings import About
from mpconsole.core.runs.spec import CheckAfter, RunSpec

DEFAULT_TOLERANCE = 5.0  # percent


class BenchSpec(RunSpec, frozen=True, kw_only=True, tag="bench"):
    config: Annotated[str, About("A sweep file, or a shipped sweep such as quick.", "FILE")]
    output_path: Annotated[
        str | None, About("Put all output in FOLDER/NAME/.", "FOLDER", "as the sweep says")
    ] = None
    cases: Annotated[str | None, About("Only these cases, counted from 0: 3,7-9.", "LIST")] = None
    ranks: Annotated[
        Annotated[int, msgspec.Meta(ge=1)] | None,
        About('Ranks for "all devices".', "N", "GPUs, or 2"),
    ] = None
    map: Annotated[
        str | None,
        About("Run the original's JAX functions, by a map: ironwood, src or a file.", "NAME"),
    ] = None
    rounds: Annotated[
        Annotated[int, msgspec.Meta(ge=0, le=1000)] | None,
        About("Time each case again so often, for comparisons.", "N", "5 to 16; your own, 0"),
    ] = None
    metric: Annotated[
        tuple[str, ...],
        About("Which of your own benchmark's times to show and compare.", "NAME", "its only one"),
    ] = ()
    against: Annotated[
        str | None,
        About(
            "Fail if a case is slower than in this run, beyond noise, or has broken.",
            "RUN|previous",
            example="previous",
        ),
    ] = None
    tolerance: Annotated[
        float,
        About(
            "A case is slower or faster if it has surely changed by more than this.",
            "PERCENT",
            read=percentage,
        ),
    ] = DEFAULT_TOLERANCE
    check_after: CheckAfter = 3

    def unused(self) -> Iterator[str]:
        yield from super().unused()
        if self.against is None:
            yield "tolerance"


class FunctionMap(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Names for the functions of one folder of modules."""

    functions: dict[str, str]
    folder: str = ""  # from the working folder, where that has it
    traces: bool = False  # whether they need a `trace_dir`, kept or not


class SweepFile(msgspec.Struct, frozen=True):
    name: str
    text: str
    functions: tuple[tuple[str, str], ...]  # the user's names for their own benchmarks
    tables: tuple[tuple[str, Rows], ...] = ()  # each `csv_shapes`, by its path as written
    folder: str = ""  # as its map has them
    traces: bool = False


def shipped_sweeps() -> dict[str, Path]:
    return {path.stem: path for path in sorted((CONFIGS / "sweeps").glob("*.yaml"))}


def sweep_path(spec: BenchSpec) -> Path:
    path = spec.path(spec.config)
    return path if path.is_file() else shipped_sweeps().get(spec.config, path)


def read_sweep_file(spec: BenchSpec) -> SweepFile:
    text = read_text(sweep_path(spec), MAX_YAML_BYTES)
    names, named = user_folder("benchmarks.yaml"), _function_map(spec)
    functions = convert(read_yaml(names) or {}, dict[str, str], names) if names.exists() else {}
    tables = tuple((name, _table(spec, name)) for name in sorted(_table_names(text, spec.config)))
    pairs = tuple((functions | named.functions).items())
    return SweepFile(spec.config, text, pairs, tables, named.folder, named.traces)


def _function_map(spec: BenchSpec) -> FunctionMap:
    if spec.map is None:
        return FunctionMap({})
    shipped, path = named_files("benchmarks/maps"), spec.path(spec.map)
    if not path.is_file() and spec.map.lower() not in shipped:
        raise unknown("map", spec.map, shipped)
    path = path if path.is_file() else shipped[spec.map.lower()]
    return convert(read_yaml(path), FunctionMap, path)


def _table_names(text: str, source: str) -> set[str]:
    match parse_yaml(text, source) if "csv_shapes" in text else None:
        case {"benchmarks": list(entries), **others}:
            parts = [part for part in (*entries, others.get("global")) if isinstance(part, dict)]
            return {name for part in parts if isinstance(name := part.get("csv_shapes"), str)}
    return set()


def table_paths(spec: BenchSpec) -> list[Path]:
    """Of each `csv_shapes`, or none if the sweep can no longer be read."""
    try:
        names = _table_names(read_text(sweep_path(spec), MAX_YAML_BYTES), spec.config)
    except InputError:
        return []
    return [_table_path(spec, name) for name in sorted(names)]


def _table(spec: BenchSpec, name: str) -> Rows:
    if "://" in name:
        raise InputError(f"{spec.config}: csv_shapes takes a file, so download {name} first")
    return parameter_rows(_table_path(spec, name))


def _table_path(spec: BenchSpec, name: str) -> Path:
    """In the working folder, or else beside the sweep."""
    places = spec.path(name), sweep_path(spec).parent / name
    return next(filter(Path.exists, places), places[0])
