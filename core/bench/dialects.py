"""An entry of a sweep file, in each of the two dialects of accelerator-microbenchmarks."""

import bisect
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar

import msgspec

from mpconsole.core.bench.builtin import Builtin, Dialect
from mpconsole.core.bench.definitions import REPEATS, definitions, dtype_names, parameter_value
from mpconsole.core.bench.grid import CaseGrid, axis, constant, literal_case, swept_cases
from mpconsole.core.errors import InputError, unknown
from mpconsole.core.files.documents import convert

Rows = tuple[tuple[str, ...], ...]  # of a CSV, with its header
# Where in the entry some cases are written, and what makes them.
Item = tuple[str, Callable[[], CaseGrid]]

# They set up a TPU's profiler or name its chip. A row names the device that really ran.
_FOR_A_TPU = ("system", "xprof_timing", "xprof_dir", "use_trace_roofline")


class Folders(msgspec.Struct, frozen=True):
    """Where an entry's output goes; None for output that is not wanted."""

    csv_path: str | None = None
    trace_dir: str | None = None
    xlml_metrics_dir: str | None = None
    xla_dump_dir: str | None = None


class Hardware(msgspec.Struct, frozen=True):
    """A device's peaks as a sweep states them: TFLOP/s by dtype, and GB/s by bytes moved."""

    peak_tflops: float | dict[str, float] = 0
    tflops: float | dict[str, float] = 0
    hbm_bw: float | dict[int, float] | list[tuple[int, float]] = 0

    def tflops_of(self, dtype: str) -> float:
        if isinstance(peaks := self.peak_tflops or self.tflops, dict):
            return {dtype_names().get(name): peak for name, peak in peaks.items()}.get(dtype, 0)
        return peaks

    def bandwidth_at(self, moved: float) -> float:
        """Linear between the sizes that are given."""
        if not isinstance(self.hbm_bw, dict | list):
            return self.hbm_bw
        curve = sorted(dict(self.hbm_bw).items()) or [(0, 0.0)]
        after = bisect.bisect(curve, moved, key=lambda point: point[0])
        (x0, y0), (x1, y1) = curve[max(0, after - 1)], curve[min(after, len(curve) - 1)]
        return y0 + (y1 - y0) * (moved - x0) / (x1 - x0) if x1 > x0 else y0


class WrittenEntry(ABC):
    dialect: ClassVar[Dialect]
    name: str
    folders: Folders
    warnings: list[str]

    @abstractmethod
    def items(self, builtin: Builtin | None) -> Iterator[Item]: ...


class _LegacyFields(Folders, frozen=True, kw_only=True):
    benchmark_name: str
    benchmark_params: list[dict[str, Any]] | None = None
    benchmark_sweep_params: list[dict[str, Any]] | None = None
    num_runs: Any = None
    warmup_tries: Any = None


class LegacyEntry(WrittenEntry):
    dialect = "legacy"

    def __init__(self, fields: Mapping[str, Any], place: str) -> None:
        self._fields, known = convert(fields, _LegacyFields, place), _LegacyFields.__struct_fields__
        self.name, self.folders = self._fields.benchmark_name.strip(), _folders(self._fields)
        self.warnings = [
            f"ignored {unknown('key', key, known)}" for key in sorted(fields.keys() - set(known))
        ]

    def items(self, builtin: Builtin | None) -> Iterator[Item]:
        fields = self._fields
        repeats = {key: getattr(fields, key, None) for key in REPEATS}
        defaults = {k: parameter_value(k, v) for k, v in repeats.items() if v is not None}
        if not (fields.benchmark_params or fields.benchmark_sweep_params):
            raise InputError("no cases; give benchmark_params or benchmark_sweep_params")
        for key, expand in (
            ("benchmark_params", literal_case),
            ("benchmark_sweep_params", swept_cases),
        ):
            for index, item in enumerate(getattr(fields, key) or ()):
                yield f", {key}[{index}]", partial(expand, item, defaults)


class _CurrentFields(Folders, frozen=True, kw_only=True):
    name: str
    sweep: dict[str, Any] | None = None
    model: str | None = None
    csv_shapes: str | None = None


class CurrentEntry(WrittenEntry):
    """A value comes from the first of: the sweep, the CSV's row, the entry, its model, `global`."""

    dialect = "current"

    def __init__(
        self,
        fields: Mapping[str, Any],
        shared: Mapping[str, Any],
        tables: Mapping[str, Rows],
        place: str,
    ) -> None:
        self._fields, self._tables = convert({**shared, **fields}, _CurrentFields, place), tables
        self._own, self._shared = _parameters(fields), _parameters(shared)
        self.name, self.folders = self._fields.name.strip(), _folders(self._fields)
        self.warnings = []
        settings = {**shared, **fields}
        if settings.get("xprof_timing") and settings.get("xprof_dir"):
            traces = self.folders.trace_dir or str(settings["xprof_dir"])
            self.folders = msgspec.structs.replace(self.folders, trace_dir=traces)

    def items(self, builtin: Builtin | None) -> Iterator[Item]:
        offered = self._shared | self._model()
        given = {k: v for k, v in offered.items() if not builtin or k in builtin.takes} | self._own
        swept = {key: _with_step(value) for key, value in (self._fields.sweep or {}).items()}
        ignored = builtin.definition.ignores if builtin else ()
        if idle := [key for key in ignored if key in self._own or key in swept]:
            self.warnings.append(f"{self.name} ignores {', '.join(idle)}")

        def grid(row: Mapping[str, object]) -> CaseGrid:
            values = {**given, **row}.items()
            constants = {k: constant(v) for k, v in values if k not in swept and v is not None}
            return CaseGrid({key: axis(value, key) for key, value in swept.items()} | constants)

        if (path := self._fields.csv_shapes) is None:
            yield "", partial(grid, {})
            return
        header, *rows = self._tables[path]
        for number, cells in enumerate(rows, 1):
            row = {key: _cell(text) for key, text in zip(header, cells, strict=False) if text}
            yield f", row {number} of {path}", partial(grid, row)

    def _model(self) -> dict[str, int]:
        models, name = definitions().models, self._fields.model
        if name is not None and name.strip().upper() not in models:
            raise unknown("model", name, models)
        return models[name.strip().upper()] if name else {}


def _cell(text: str) -> object:
    """A number or a switch, or else its text: to YAML, `#DIV/0!` would be an empty cell."""
    try:
        return json.loads(text.lower() if text.lower() in ("true", "false") else text)
    except ValueError:
        return text


def _folders(fields: Folders) -> Folders:
    return Folders(*(getattr(fields, key) or None for key in Folders.__struct_fields__))


def _parameters(fields: Mapping[str, Any]) -> dict[str, Any]:
    others = (*_CurrentFields.__struct_fields__, *_FOR_A_TPU)
    return {key: value for key, value in fields.items() if key not in others}


def _with_step(value: object) -> object:
    """Here a range that does not multiply adds 1, unless it says otherwise."""
    if isinstance(value, Mapping) and value.get("multiplier") in (None, 1):
        return {"increase_by": 1, **value, "multiplier": None}
    return value
