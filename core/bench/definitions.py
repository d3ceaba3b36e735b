"""configs/benchmarks.yaml, typed."""

from functools import cache
from typing import Any

import msgspec

from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.home import CONFIGS


class Dtype(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    full_name: str  # as JAX spells it
    bits: int
    aliases: tuple[str, ...] = ()


class ColumnSet(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Column names, each with the quantity of core/bench/metrics.py that fills it."""

    statistics: dict[str, str] = {}
    slowest: dict[str, str] = {}
    totals: dict[str, str] = {}
    labels: tuple[str, ...] = ()  # of those that the family gives


class Definition(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    family: str
    columns: str
    needs: tuple[str, ...]  # parameters that every case must give
    defaults: dict[str, Any] = {}  # parameters that a case may give
    fixed: dict[str, Any] = {}  # the family's settings that make it this benchmark
    all_devices: bool = False
    aliases: tuple[str, ...] = ()


class Definitions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    dtypes: dict[str, Dtype]
    repeats: dict[str, int]
    parameters: dict[str, str | list[str]]
    columns: dict[str, ColumnSet]
    benchmarks: dict[str, Definition]


@cache
def definitions() -> Definitions:
    path = CONFIGS / "benchmarks.yaml"
    return convert(read_yaml(path), Definitions, path)


def element_bytes(dtype: str) -> float:
    return definitions().dtypes[dtype].bits / 8


@cache
def dtype_names() -> dict[str, str]:
    """Every spelling of a dtype, with its short name."""
    dtypes = definitions().dtypes.items()
    return {text: name for name, d in dtypes for text in (name, d.full_name, *d.aliases)}
