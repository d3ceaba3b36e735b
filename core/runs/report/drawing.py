"""A chart with its scales and labels worked out, to be drawn in text or as SVG."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mpconsole.core.runs.exhibits import Bars, Chart, Scatter
from mpconsole.core.streams.lines import printable

_MOST_BARS = 40  # one for each layer of a model of 8B. The tables have the rest
_LABEL_WIDTH = 44
_TICKS = 5  # at most so many steps, before the ends are rounded outwards
_ROUND_STEPS = (1, 2, 5, 10)


@dataclass(frozen=True)
class Bar:
    label: str
    length: float  # as a share of the longest
    value: str


@dataclass(frozen=True)
class BarDrawing:
    title: str
    bars: Sequence[Bar]


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: Sequence[float]  # rising, and evenly spaced from one end to the other
    logarithmic: bool = False

    def place(self, value: float) -> float:
        """From 0 to 1."""
        scale: Callable[[float], float] = math.log10 if self.logarithmic else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return (scale(value) - low) / (high - low)

    @property
    def labels(self) -> list[tuple[float, str]]:
        """Each tick's place and text."""
        return [(self.place(tick), f"{tick:,.10g}") for tick in self.ticks]


@dataclass(frozen=True)
class Series:
    name: str
    style: int  # its place among the chart's sets of points, of which some may be empty
    places: Sequence[tuple[float, float]]  # each from 0 to 1


@dataclass(frozen=True)
class PointDrawing:
    x: Axis
    y: Axis
    series: Sequence[Series]
    bound: float | None  # its place in y
    bound_name: str


Drawing = BarDrawing | PointDrawing


def drawing_of(chart: Chart | None, mask: Callable[[str], str]) -> Drawing | None:
    """None if there is nothing to draw. Values that have no place, such as NaN, are left out."""
    if chart is None:
        return None

    def shown(text: str) -> str:
        return printable(" ".join(mask(text).split()))

    if isinstance(chart, Bars):
        return _bars(chart, shown)

    def has_place(x: float, y: float) -> bool:
        return math.isfinite(x) and math.isfinite(y) and (y > 0 or not chart.logarithmic)

    sets = [[point for point in points if has_place(*point)] for points in chart.points]
    every = [point for points in sets for point in points]
    if not every:
        return None
    names, bound = (chart.names, chart.bound) if isinstance(chart, Scatter) else ((), None)
    if bound is not None and not has_place(0, bound):
        bound = None
    heights = [y for _, y in every] + ([] if bound is None else [bound])
    across = Axis(shown(chart.x), _round_ticks([x for x, _ in every]))
    ticks = _powers_of_ten(heights) if chart.logarithmic else _round_ticks(heights)
    up = Axis(shown(chart.y), ticks, chart.logarithmic)
    series = [
        Series(
            shown(names[style]) if names else "",
            style,
            [(across.place(x), up.place(y)) for x, y in points],
        )
        for style, points in enumerate(sets)
        if points
    ]
    if bound is None:
        return PointDrawing(across, up, series, None, "")
    return PointDrawing(across, up, series, up.place(bound), f"the goal, {bound:.6g}")


def _bars(chart: Bars, shown: Callable[[str], str]) -> BarDrawing | None:
    values = [(label, value) for label, value in chart.values if math.isfinite(value)]
    if not values:
        return None
    title = f"{chart.title} ({chart.unit})" if chart.unit else chart.title
    if len(values) > _MOST_BARS:
        title += f", the {_MOST_BARS} largest of {len(values):,}"
        largest = sorted(range(len(values)), key=lambda place: -values[place][1])[:_MOST_BARS]
        values = [values[place] for place in sorted(largest)]
    longest = max(value for _, value in values)
    bars = [
        Bar(_shortened(shown(label)), value / longest if value > 0 else 0.0, _number(value))
        for label, value in values
    ]
    return BarDrawing(shown(title[:1].upper() + title[1:]), bars)


def _shortened(label: str) -> str:
    """In the middle, since names that are alike differ at either end."""
    if len(label) <= _LABEL_WIDTH:
        return label
    half = (_LABEL_WIDTH - 1) // 2
    return f"{label[:half]}…{label[-half:]}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _round_ticks(values: list[float]) -> list[float]:
    low, high = min(values), max(values)
    if math.isclose(low, high):
        margin = abs(low) / 10 or 1.0
        low, high = low - margin, high + margin
    rough = (high - low) / _TICKS
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(each * power for each in _ROUND_STEPS if each * power >= rough)
    return [count * step for count in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _powers_of_ten(values: list[float]) -> list[float]:
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    return [10.0**power for power in range(low, max(high, low + 1) + 1)]
