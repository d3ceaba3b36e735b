"""From a case's timings to the columns of its row. Rates are worked out for each sample."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import msgspec

from mpconsole.core.bench.definitions import ColumnSet
from mpconsole.core.bench.grid import Parameters
from mpconsole.core.bench.problems import Work
from mpconsole.core.bench.protocol import Reported, Timed
from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS

_STATISTICS = ("p50", "p90", "p95", "p99", "avg", "max", "num_runs", "min")
_SHORTEST_MS = 1e-6  # a clock's tick
_TIME_NAME = re.compile(r"(^|_)ms\b|_ms_", re.IGNORECASE)
_OTHER_STATISTIC = re.compile(r"_(p9\d|avg|max|min|num_runs)$")
_RATE_NAMES = (
    ("tflop", "TFLOP/s", 1.0),
    ("gflop", "TFLOP/s", 1e-3),
    ("gbytes?_(per_)?s|gb/?s", "GB/s", 1.0),
)


class Headline(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What tables, plots and comparisons show of a case."""

    ms: float | None = None  # the median
    rate: float | None = None
    unit: str = ""  # TFLOP/s or GB/s
    roof: float | None = None  # the rate that the device's measured peaks allow
    size: float | None = None  # bytes
    dtype: str = ""
    emulated: bool = False


class CaseMetrics(msgspec.Struct, frozen=True):
    metadata: dict[str, Any]
    metrics: dict[str, Any]
    headline: Headline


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
    parameters: Parameters, columns: ColumnSet, work: Work, timed: Timed
) -> CaseMetrics:
    samples = _samples(work, timed)
    totals = {"flops": work.flops, "bytes": round(work.moved), "gbytes": work.moved / 1e9}
    totals["half_gbytes"] = work.moved / 2e9
    slowest = samples["ms"].index(max(samples["ms"]))
    metrics: dict[str, Any] = {}
    for name, quantity in columns.statistics.items():
        metrics |= statistics(name, samples[quantity])
    metrics |= {name: samples[quantity][slowest] for name, quantity in columns.slowest.items()}
    metrics |= {name: totals[quantity] for name, quantity in columns.totals.items()}
    metrics["reference_error"] = timed.error
    metadata = parameters | {name: work.labels[name] for name in columns.labels}
    metadata["implementation"] = "emulated: " * timed.emulated + timed.implementation
    metadata |= {"device": timed.device, "num_devices": work.ranks}
    return CaseMetrics(metadata, metrics, _headline(work, timed, samples["ms"]))


def reported_metrics(parameters: Parameters, reported: Reported) -> CaseMetrics:
    metadata, metrics = dict(_flattened(reported.metadata)), dict(_flattened(reported.metrics))
    times = (metadata | metrics).get("ici_average_time_ms_list")
    if isinstance(times, list) and all(map(_is_finite_number, times)):
        metrics |= statistics("ici_average_time_ms", times)
    return CaseMetrics(parameters | metadata, metrics, _guessed_headline(parameters, metrics))


def _samples(work: Work, timed: Timed) -> dict[str, list[float]]:
    """Every quantity that a column of configs/benchmarks.yaml can name, for each run."""
    steps = [[max(ms, _SHORTEST_MS) for ms in times] for times in timed.times_ms]

    def rate(amount: float, step: int = 0) -> list[float]:
        return [amount / ms * 1e3 for ms in steps[step]]

    peak = None if timed.emulated else _published_peak(timed.device, work.dtype)
    return {
        "ms": steps[0],
        "gflops_per_sec": rate(work.flops / 1e9),
        "tflops_per_sec": rate(work.flops / 1e12),
        "tflops_per_sec_per_device": rate(work.flops / 1e12 / work.ranks),
        "share_of_peak": rate(work.flops / 1e12 / work.ranks / peak) if peak else [],
        "gbytes_per_sec": rate(work.moved / 1e9),
        "gibytes_per_sec": rate(work.moved / 2**30),
        "gibytes_per_sec_back": rate(work.moved / 2**30, -1),
    }


def _headline(work: Work, timed: Timed, times: list[float]) -> Headline:
    ms = percentile(sorted(times), 50)
    amount, unit = (work.flops / 1e12, "TFLOP/s") if work.flops else (work.moved / 1e9, "GB/s")
    roof = None
    if peaks := timed.peaks:
        computing = work.flops / peaks.flops_per_second if work.flops else 0
        roof = amount / max(computing, work.moved / peaks.bytes_per_second)
    return Headline(
        ms=ms,
        rate=amount / ms * 1e3 if amount else None,
        unit=unit if amount else "",
        roof=roof,
        size=work.moved or work.memory,
        dtype=work.dtype,
        emulated=timed.emulated,
    )


def _guessed_headline(parameters: Parameters, metrics: Mapping[str, Any]) -> Headline:
    """A user's first time in `ms` and first rate, by their names. Of a statistic, the median."""
    numbers = {name: value for name, value in metrics.items() if _is_finite_number(value)}
    numbers = dict(sorted(numbers.items(), key=lambda item: bool(_OTHER_STATISTIC.search(item[0]))))
    rates = (
        (value * factor, unit)
        for pattern, unit, factor in _RATE_NAMES
        for name, value in numbers.items()
        if re.search(pattern, name, re.IGNORECASE)
    )
    rate, unit = next(rates, (None, ""))
    return Headline(
        ms=next((value for name, value in numbers.items() if _TIME_NAME.search(name)), None),
        rate=rate,
        unit=unit,
        size=numbers.get("total_bytes"),
        dtype=str(parameters.get("dtype", "")),
    )


def _flattened(nested: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Inner names stand alone, as existing tables have them, unless that would lose a value."""
    leaves = list(_leaves(nested, ()))
    uses = Counter(path[-1] for path, _ in leaves)
    for path, value in leaves:
        yield (path[-1] if uses[path[-1]] == 1 else ".".join(path)), value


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
