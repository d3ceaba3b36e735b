"""What a tuning run is asked with."""

from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar, Literal

import msgspec

from mpconsole.core.files.documents import parse_yaml
from mpconsole.core.quantities import fraction, whole_number
from mpconsole.core.runs.spec import RunSpec, Seconds

# Each field that picks where timings come from, with the optional fields that go with it.
SOURCE_FIELDS = {
    "in_features": ("grid", "candidates", "budget", "arch"),
    "kernel": ("grid", "candidates", "budget", "arch"),
    "command": ("grid",),
    "replay": ("shape_columns", "budget"),
}


def _grid_items(value: object, name: str) -> object:
    """A spec file may give a grid as a mapping of axes."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        value = parse_yaml(value, name)
    if isinstance(value, Mapping):
        return [f"{axis}={_joined(values)}" for axis, values in value.items()]
    return [value] if isinstance(value, str) else value


def _joined(values: object) -> str:
    return ",".join(map(str, values)) if isinstance(values, list | tuple) else str(values)


class TuneSpec(RunSpec, frozen=True, kw_only=True, tag="tune"):
    readers: ClassVar[Mapping[str, Callable[[object, str], object]]] = {
        "in_features": whole_number,
        "budget": fraction,
        "grid": _grid_items,
        "candidates": _grid_items,
        "shape_columns": lambda value, _: _joined(value),
    }
    alternatives = (tuple(SOURCE_FIELDS),)

    in_features: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] | None = None
    mode: Literal["row", "col", "auto"] = "auto"
    command: str | None = None
    kernel: str | None = None
    replay: str | None = None
    shape_columns: str | None = None
    grid: tuple[str, ...] = ()
    candidates: tuple[str, ...] = ()
    strategy: Literal["guided", "exhaustive"] | None = None
    budget: Annotated[float, msgspec.Meta(gt=0)] | None = None
    table: str | None = None
    force: bool = False
    only: tuple[str, ...] = ()
    arch: str | None = None
    candidate_timeout: Seconds = 60.0
