"""Where a sweep comes from. A run keeps its text, so editing the file changes no resume."""

from functools import lru_cache
from pathlib import Path

import msgspec
import platformdirs

from mpconsole.core.bench.spec import BenchSpec
from mpconsole.core.bench.sweep import Sweep, parse_sweep
from mpconsole.core.files.documents import MAX_YAML_BYTES, convert, parse_yaml, read_yaml
from mpconsole.core.files.text import read_text
from mpconsole.core.home import CONFIGS


class Source(msgspec.Struct, frozen=True):
    name: str
    text: str
    functions: tuple[tuple[str, str], ...]  # the user's names for their own benchmarks


def shipped_sweeps() -> dict[str, Path]:
    return {path.stem: path for path in sorted((CONFIGS / "sweeps").glob("*.yaml"))}


def sweep_path(spec: BenchSpec) -> Path:
    path = spec.path(spec.config)
    return path if path.is_file() else shipped_sweeps().get(spec.config, path)


def read_source(spec: BenchSpec) -> Source:
    text = read_text(sweep_path(spec), MAX_YAML_BYTES)
    names = platformdirs.user_config_path("mpconsole") / "benchmarks.yaml"
    functions = convert(read_yaml(names) or {}, dict[str, str], names) if names.exists() else {}
    return Source(spec.config, text, tuple(functions.items()))


@lru_cache(maxsize=8)
def sweep_of(source: Source) -> Sweep:
    return parse_sweep(parse_yaml(source.text, source.name), source.name, dict(source.functions))
