"""What a benchmark run is asked with, and where its sweep comes from."""

from pathlib import Path
from typing import Annotated

import msgspec
import platformdirs

from mpconsole.core.files.documents import MAX_YAML_BYTES, convert, read_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.files.reading import read_text
from mpconsole.core.runs.settings import About
from mpconsole.core.runs.spec import CheckAfter, RunSpec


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
    check_after: CheckAfter = 3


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
