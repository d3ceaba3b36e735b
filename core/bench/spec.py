"""What a benchmark run is asked with, and where its sweep comes from."""

from pathlib import Path
from typing import Annotated

import msgspec
import platformdirs

from mpconsole.core.files.documents import MAX_YAML_BYTES, convert, read_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.files.reading import read_text
from mpconsole.core.runs.spec import RunSpec


class BenchSpec(RunSpec, frozen=True, kw_only=True, tag="bench"):
    config: str  # a sweep file, or the name of a sweep that ships
    output_path: str | None = None
    cases: str | None = None  # only these, such as `3,7-9`
    ranks: Annotated[int, msgspec.Meta(ge=1)] | None = None  # for benchmarks over all devices


class SweepFile(msgspec.Struct, frozen=True):
    name: str
    text: str
    functions: tuple[tuple[str, str], ...]  # the user's names for their own benchmarks


def shipped_sweeps() -> dict[str, Path]:
    return {path.stem: path for path in sorted((CONFIGS / "sweeps").glob("*.yaml"))}


def sweep_path(spec: BenchSpec) -> Path:
    path = spec.path(spec.config)
    return path if path.is_file() else shipped_sweeps().get(spec.config, path)


def read_sweep_file(spec: BenchSpec) -> SweepFile:
    text = read_text(sweep_path(spec), MAX_YAML_BYTES)
    names = platformdirs.user_config_path("mpconsole") / "benchmarks.yaml"
    functions = convert(read_yaml(names) or {}, dict[str, str], names) if names.exists() else {}
    return SweepFile(spec.config, text, tuple(functions.items()))
