"""From a case's timings to the columns of its row. Rates are worked out for each sample."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property
from statistics import fmean
from typing import Any

import msgspec

from mpconsole.core.bench.definitions import ColumnSet
from mpconsole.core.bench.dialects import Hardware
from mpconsole.core.bench.grid import Parameters
from mpconsole.core.bench.protocol import Reported, Timed
from mpconsole.core.bench.reported import figures_in, figures_named, figures_to_compare
from mpconsole.core.bench.timings import Round
from mpconsole.core.bench.work import Work
from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS

_STATISTICS = ("p50", "p90", "p95", "p99", "avg", "max", "num_runs", "min")
_SHORTEST_MS = 1e-6  # a clock's tick
_RATE_NAMES = (
    ("tflop", "TFLOP/s", 1.0),
    ("gflop", "TFLOP/s", 1e-3),
    ("gbytes?_(per_)?s|gb/?s", "GB/s", 1.0),
)


class Headline(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What tables, plots and comparisons show of a case."""

    ms: float | None = None  # the median
    spread: tuple[float, float] | None = None  # fastest run and upper quartile, as shares of `ms`
    rate: float | None = None
    unit: str = ""  # TFLOP/s or GB/s
    roof: float | None = None  # the rate that the device's measured peaks allow
    size: float | None = None  # bytes
    dtype: str = ""
    emulated: bool = False


class CaseMetrics(msgspec.Struct, frozen=True, omit_defaults=True):
    metadata: dict[str, Any]
    metrics: dict[str, Any]
    headline: Headline
    paths: dict[str, str] = {}  # of the columns that were nested, such as `latency_ms.p50`

    def columns(self, parameters: Parameters) -> dict[str, Any]:
        """What was measured, by its whole names. Metadata counts if the metrics tell no speed."""

        def measured(part: dict[str, Any]) -> dict[str, Any]:
            echoes = {name for name in parameters if part.get(name) == parameters[name]}
            return {self.paths.get(k, k): value for k, value in part.items() if k not in echoes}

        metrics = measured(self.metrics)
        return metrics if figures_in(metrics) else measured(self.metadata) | metrics


def percentile(ordered: Sequence[float], percent: float) -> float:
    """Linear between the two nearest samples."""
    position = (len(ordered) - 1) * percent / 100
    low, high = ordered[math.floor(position)], ordered[math.ceil(position)]
    return low + (high - low) * (position % 1)


def statistics(name: str, samples: Sequence[float]) -> dict[str, float | None]:
    """Eight columns, which are empty where there are no samples."""
    names = [f"{name}_{statistic}" for statistic in _STATISTICS]
    if not samples:
        return dict.fromkeys(names)
    ordered = sorted(samples)
    values = [percentile(ordered, percent) for percent in (50, 90, 95, 99)]
    values += [math.fsum(ordered) / len(ordered), ordered[-1], len(ordered), ordered[0]]
    return dict(zip(names, values, strict=True))


def builtin_metrics(
    parameters: Parameters,
    columns: ColumnSet,
    work: Work,
    timed: Timed,
    hardware: Hardware | None = None,
) -> CaseMetrics:
    quantities = _Quantities(work, timed, hardware)
    metrics: dict[str, Any] = {}
    for name, quantity in columns.statistics.items():
        if (samples := quantities.samples(quantity)) is not None:
            metrics |= statistics(name, samples)
    metrics |= {name: quantities.value(quantity) for name, quantity in columns.metrics.items()}
    metrics["reference_error"] = timed.error
    metadata = parameters | {name: quantities.value(q) for name, q in columns.dimensions.items()}
    metadata["implementation"] = "emulated: " * timed.emulated + timed.implementation
    metadata |= {"device": timed.device, "num_devices": work.ranks}
    return CaseMetrics(metadata, metrics, _headline(work, timed, quantities.times))


def round_of_each_step(work: Work, timed: Timed) -> dict[str, Round]:
    """By the steps' names. The case as a whole has none."""
    rounds = [Round.of(times, timed.waited, timed.probes) for times in _ticked(timed)]
    named = {name: rounds[step.position] for name, step in work.steps.items()}
    if work.by_slowest_step:
        return named
    return {"": rounds[0]} | {name: named[name] for name in named if work.steps[name].position}


def reported_metrics(
    parameters: Parameters, reported: Reported, chosen: Sequence[str] = ()
) -> CaseMetrics:
    """`chosen` names the time to show, where there are several."""
    metadata, metrics = _flattened(reported.metadata), _flattened(reported.metrics)
    paths = {name: path for name, (path, _) in (metadata | metrics).items() if path != name}
    row = CaseMetrics(
        parameters | {name: value for name, (_, value) in metadata.items()},
        {name: value for name, (_, value) in metrics.items()},
        Headline(),
        paths,
    )
    times = (row.metadata | row.metrics).get("ici_average_time_ms_list")
    if isinstance(times, list) and all(map(_is_finite_number, times)):
        row.metrics.update(statistics("ici_average_time_ms", times))
    headline = _reported_headline(parameters, row.columns(parameters), chosen)
    return msgspec.structs.replace(row, headline=headline)


def _ticked(timed: Timed) -> list[list[float]]:
    return [[max(ms, _SHORTEST_MS) for ms in times] for times in timed.times_ms]


class _Quantities:
    """All that a column of configs/benchmarks/columns.yaml can name."""

    def __init__(self, work: Work, timed: Timed, hardware: Hardware | None) -> None:
        self._work, self._timed, self._hardware = work, timed, hardware
        self._steps = _ticked(timed)
        self._means = {name: fmean(self._steps[s.position]) for name, s in work.steps.items()}
        self._slowest = max(self._means, key=self._means.__getitem__, default="")
        self.times = self._steps[work.steps[self._slowest].position if work.by_slowest_step else 0]

    def samples(self, quantity: str) -> list[float] | None:
        """One for each run. `ici ms` is of the step `ici`, and None where there is no such step."""
        work, (name, _, quantity) = self._work, quantity.rpartition(" ")
        times, moved = self.times, work.moved
        if name:
            if (step := work.steps.get(name)) is None:
                return None
            times, moved = self._steps[step.position], step.moved
        if quantity == "ms":
            return times
        peak = None if self._timed.emulated else _published_peak(self._timed.device, work.dtype)
        amount = {
            "gflops_per_sec": work.flops / 1e9,
            "tflops_per_sec": work.flops / 1e12,
            "tflops_per_sec_per_device": work.flops / 1e12 / work.ranks,
            "share_of_peak": peak and work.flops / 1e12 / work.ranks / peak,
            "gbytes_per_sec": moved / 1e9,
            "gibytes_per_sec": moved / 2**30,
        }[quantity]
        return [] if amount is None else [amount / ms * 1e3 for ms in times]

    def value(self, quantity: str) -> Any:
        """A total, one of the family's labels, or a statistic such as `ms_p50`."""
        if quantity in self._totals:
            return self._totals[quantity]
        sampled = re.sub(f"_({'|'.join(_STATISTICS)})$", "", quantity)
        return statistics(sampled, self.samples(sampled) or ())[quantity]

    @cached_property
    def _totals(self) -> dict[str, Any]:
        work, seconds = self._work, fmean(self.times) / 1e3
        tflops, gbytes = work.flops / 1e12 / seconds, work.moved / 1e9 / seconds
        intensity = (work.flops or work.operations) / work.moved if work.moved else 0
        peak_tflops, peak_gbytes = self._peaks()
        roof = min(peak_tflops, intensity * peak_gbytes / 1e3) if peak_gbytes else peak_tflops
        return work.labels | {
            "flops": work.flops,
            "bytes": round(work.moved),
            "mbytes": work.moved / 1e6,
            "mibytes": work.moved / 2**20,
            "gbytes": work.moved / 1e9,
            "intensity": intensity,
            "ms_deviation": math.sqrt(fmean((ms - seconds * 1e3) ** 2 for ms in self.times)),
            "mean_tflops_per_sec": tflops,
            "mean_gbytes_per_sec": gbytes,
            "mean_gibytes_per_sec": work.moved / 2**30 / seconds,
            "mean_gbytes_per_sec_by_step": {
                name: work.steps[name].moved / 1e6 / ms for name, ms in self._means.items()
            },
            "slowest_step": self._slowest,
            "peak_gbytes_per_sec": peak_gbytes or None,
            "roof_tflops": roof or None,
            "percent_of_roof": 100 * tflops / roof if roof else None,
            "percent_of_bandwidth": 100 * gbytes / peak_gbytes if peak_gbytes else None,
        }

    def _peaks(self) -> tuple[float, float]:
        """TFLOP/s and GB/s: those that the sweep states, or else those that were measured."""
        if stated := self._hardware:
            return stated.tflops_of(self._work.dtype), stated.bandwidth_at(self._work.moved)
        peaks = self._timed.peaks
        return (peaks.flops_per_second / 1e12, peaks.bytes_per_second / 1e9) if peaks else (0, 0)


def _headline(work: Work, timed: Timed, times: list[float]) -> Headline:
    ms = percentile(times := sorted(times), 50)
    amount, unit = (work.flops / 1e12, "TFLOP/s") if work.flops else (work.moved / 1e9, "GB/s")
    roof = None
    if peaks := timed.peaks:
        computing = work.flops / peaks.flops_per_second if work.flops else 0
        roof = amount / max(computing, work.moved / peaks.bytes_per_second)
    return Headline(
        ms=ms,
        spread=(times[0] / ms, percentile(times, 75) / ms),
        rate=amount / ms * 1e3 if amount else None,
        unit=unit if amount else "",
        roof=roof,
        size=work.moved or work.memory,
        dtype=work.dtype,
        emulated=timed.emulated,
    )


def _reported_headline(
    parameters: Parameters, columns: Mapping[str, Any], chosen: Sequence[str]
) -> Headline:
    """A user's time, if it is clear which that is, and their first rate in a unit that we know."""
    figures = figures_to_compare(columns, chosen)
    is_clear = len(figures) == 1 or bool(figures_named(columns, chosen))
    rates = (
        (factor / rate.timing.value, unit)
        for pattern, unit, factor in _RATE_NAMES
        for rate in figures_in(columns)
        if rate.is_rate and rate.timing and re.search(pattern, rate.name, re.IGNORECASE)
    )
    rate, unit = next(rates, (None, ""))
    size = columns.get("total_bytes")
    return Headline(
        ms=figures[0].ms if is_clear else None,
        rate=rate,
        unit=unit,
        size=size if _is_finite_number(size) else None,
        dtype=str(parameters.get("dtype", "")),
    )


def _flattened(nested: Mapping[str, Any]) -> dict[str, tuple[str, Any]]:
    """Each value with its whole path, by its column's name.

    Inner names stand alone, as existing tables have them, unless that would lose a value.
    """
    leaves = list(_leaves(nested, ()))
    uses = Counter(path[-1] for path, _ in leaves)
    return {
        path[-1] if uses[path[-1]] == 1 else ".".join(path): (".".join(path), value)
        for path, value in leaves
    }


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _leaves(inner, (*path, name))
    else:
        yield path, value


def _is_finite_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


@cache
def _published_peak(device: str, dtype: str) -> float | None:
    path = CONFIGS / "peaks.yaml"
    peaks = convert(read_yaml(path), dict[str, dict[str, float]], path)
    known = (rates for name, rates in peaks.items() if re.search(rf"\b{name}\b", device))
    return next(known, {}).get(dtype)
