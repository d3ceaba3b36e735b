"""The shapes and candidates of the built-in gather matmuls."""

from typing import Any

import msgspec

from mpconsole.core.autotune.grid import Axes, distinct, grids_of, points_of, read_grids
from mpconsole.core.autotune.plan import Task
from mpconsole.core.autotune.spec import TuneSpec
from mpconsole.core.errors import InputError, unknown
from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.points import Point
from mpconsole.core.quantities import percentage, whole_number

MODULE = "mpconsole.backends.autotune.gather"
TILE_FIELDS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M")

_SOURCE = CONFIGS / "kernels" / "gather.yaml"
_AXES = ("batch", "hidden", "percent", "index_size")


class _Sizes(msgspec.Struct, frozen=True):
    grid: Any
    candidates: Any
    max_in_features: int | None = None


class _Defaults(msgspec.Struct, frozen=True):
    kernels: dict[str, str]
    hidden_ratio: int
    table: str
    gpu: _Sizes
    interpreter: _Sizes


class Gather:
    def __init__(self, spec: TuneSpec, *, interpreted: bool = False) -> None:
        defaults = convert(read_yaml(_SOURCE), _Defaults, _SOURCE)
        self._spec, self._hidden_ratio = spec, defaults.hidden_ratio
        self._scale = defaults.interpreter if interpreted else defaults.gpu
        asked = spec.in_features or 1
        self.in_features = min(asked, self._scale.max_in_features or asked)
        self.kernels = [
            name for mode, name in defaults.kernels.items() if spec.mode in (mode, "auto")
        ]
        self.default_table = defaults.table

    def tasks(self) -> list[Task]:
        (usual,) = grids_of(self._scale.grid, _SOURCE)
        grids = [
            self._completed(axes, usual)
            for axes in read_grids(self._spec.grid, "--grid", self._spec.path)
        ]
        shapes = distinct([self._shape(point) for point in points_of(grids)])
        return [Task(kernel, shape) for kernel in self.kernels for shape in shapes]

    def candidates(self) -> list[Point]:
        """Axes given with --candidates replace the usual values of those fields."""
        usual = grids_of(self._scale.candidates, _SOURCE)
        asked = read_grids(self._spec.candidates, "--candidates", self._spec.path)
        return points_of([grid | axes for axes in asked for grid in usual])

    def _completed(self, axes: Axes, usual: Axes) -> Axes:
        if strange := [name for name in axes if name not in _AXES]:
            raise unknown("axis of the built-in kernels", strange[0], _AXES)
        if "index_size" in axes and "percent" in axes:
            raise InputError("--grid takes percent or index_size, not both")
        return ({"batch": usual["batch"]} if "index_size" in axes else usual) | axes

    def _shape(self, point: Point) -> Point:
        batch = whole_number(point["batch"], "batch")
        hidden = whole_number(point.get("hidden", self._hidden_ratio * self.in_features), "hidden")
        if "percent" in point:
            picked = max(1, int(hidden * percentage(point["percent"], "percent") / 100))
        else:
            picked = whole_number(point["index_size"], "index_size")
        if batch < 1 or not 1 <= picked <= hidden:
            raise InputError(f"--grid needs a batch of 1 or more, and 1 to {hidden} rows picked")
        sizes = {"batch": batch, "in_features": self.in_features, "hidden": hidden}
        return {**sizes, "index_size": picked}
