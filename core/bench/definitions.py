"""configs/benchmarks/, typed, and the values that a built-in's parameters take."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec

from mpconsole.core.errors import InputError, unknown
from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.quantities import number, whole_number

REPEATS = ("num_runs", "warmup_tries", "min_duration_s")
MAX_REPEATS = 1_000_000
MAX_SIZE = 2**48


class Dtype(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    full_name: str  # as JAX spells it
    in_hlo: str
    bits: int
    aliases: tuple[str, ...] = ()


class ColumnSet(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Column names, each with the quantity of core/bench/metrics.py that fills it."""

    statistics: dict[str, str] = {}  # eight metrics each
    metrics: dict[str, str] = {}
    dimensions: dict[str, str] = {}  # which XLML holds apart from the metrics


class Definition(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    family: str
    columns: str
    needs: tuple[str, ...] = ()  # parameters that every case must give
    defaults: dict[str, Any] = {}  # parameters that a case may give
    fixed: dict[str, Any] = {}  # the family's settings that make it this benchmark
    renamed: dict[str, str] = {}  # parameters that the family knows by another name
    ignores: tuple[str, ...] = ()  # parameters that a case may give, and that change nothing
    all_devices: bool = False  # unless it has a mesh
    aliases: tuple[str, ...] = ()


class Definitions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    dtypes: dict[str, Dtype]
    repeats: dict[str, int]
    parameters: dict[str, str | list[str]]
    columns: dict[str, ColumnSet]
    models: dict[str, dict[str, int]]
    legacy: dict[str, Definition]  # by the dialect that names them
    current: dict[str, Definition]


@cache
def definitions() -> Definitions:
    folder = CONFIGS / "benchmarks"
    parts = [read_yaml(path) for path in sorted(folder.glob("*.yaml"))]
    return convert(
        {key: value for part in parts for key, value in part.items()}, Definitions, folder
    )


def element_bytes(dtype: str) -> float:
    return definitions().dtypes[dtype].bits / 8


@cache
def dtype_names() -> dict[str, str]:
    """Every spelling of a dtype, with its short name."""
    dtypes = definitions().dtypes.items()
    return {text: name for name, d in dtypes for text in (name, d.full_name, *d.aliases)}


def parameter_value(name: str, value: object) -> Any:
    """The checked, canonical form of what a sweep gave. A name not listed as another is a size."""
    kind = definitions().parameters.get(name, "size")
    if isinstance(kind, list):
        return _choice(value, name, {choice: choice for choice in kind})
    return _KINDS[kind](value, name)


def _between(low: int, high: int) -> Callable[[object, str], int]:
    def parse(value: object, name: str) -> int:
        if not low <= (parsed := whole_number(value, name)) <= high:
            raise InputError(f"{name} must be from {low} to {high:,}, not {value}")
        return parsed

    return parse


def _amount(value: object, name: str) -> float:
    if not 0 < (parsed := number(value, name)) <= MAX_SIZE:
        raise InputError(f"{name} must be above 0 and at most {MAX_SIZE:,}, not {value}")
    return parsed


def _seconds(value: object, name: str) -> float:
    if (parsed := number(value, name)) < 0:
        raise InputError(f"{name} must be 0 or more, not {value}")
    return parsed


def _choice(value: object, name: str, spellings: dict[str, str]) -> str:
    if (text := str(value).strip().lower()) not in spellings:
        raise unknown(name, str(value), spellings)
    return spellings[text]


def _code_dtype(value: object, name: str) -> str:
    codes = {text: dtype for text, dtype in dtype_names().items() if element_bytes(dtype) <= 1}
    return _choice(value, name, codes)


def _switch(value: object, name: str) -> bool:
    if (text := str(value).strip().lower()) not in ("true", "false", "1", "0"):
        raise InputError(f"{name} must be true or false, not {value!r}")
    return text in ("true", "1")


def _mesh(value: object, name: str) -> tuple[int, ...]:
    text = str(value).lower().replace(" ", "")
    if not re.fullmatch(r"[1-9]\d{0,5}(x[1-9]\d{0,5}){0,7}", text):
        raise InputError(f"{name} must look like 16x4x2, not {value!r}")
    return tuple(map(int, text.split("x")))


def _layouts(value: object, name: str) -> tuple[str, ...]:
    layouts = tuple(re.findall(r"[A-Z]+", str(value).upper()))
    if ["".join(sorted(layout)) for layout in layouts] != ["CHNW", "HIOW", "CHNW"]:
        raise InputError(
            f"{name} must name the input, kernel and output layouts, "
            f"as in 'NHWC,HWIO,NHWC', not {value!r}"
        )
    return layouts


_KINDS: dict[str, Callable[[object, str], Any]] = {
    "size": _between(1, MAX_SIZE),
    "index": _between(0, MAX_SIZE),
    "runs": _between(1, MAX_REPEATS),
    "warmups": _between(0, MAX_REPEATS),
    "dimensions": _between(1, 8),
    "amount": _amount,
    "seconds": _seconds,
    "factor": number,
    "dtype": lambda value, name: _choice(value, name, dtype_names()),
    "code_dtype": _code_dtype,
    "switch": _switch,
    "mesh": _mesh,
    "layouts": _layouts,
}
