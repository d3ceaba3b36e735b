"""The times and rates among the results of a user's own benchmark, known by their names.

The columns of one measurement, such as `time_ms_p50` and `time_ms_max`, make one figure.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from statistics import NormalDist, median, quantiles
from typing import Any

import msgspec

from mpconsole.core.bench.timings import Timing
from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS

_WORD = re.compile(r"p\d+(?:\.\d+)?(?![a-z])|[^\W_]+")
_HUMP = re.compile(r"(?<=[a-z\d])(?=[A-Z])")
_NTH = re.compile(r"(\d+)th[\W_]*percentile|percentile[\W_]*(\d+)")
_PERCENTILE = re.compile(r"p\d+(\.\d+)?")
_WITH_A_UNIT = re.compile(r"\s*(\d*\.?\d+(?:e[-+]?\d+)?)\s*(\w*)\s*")
_CLOCK = re.compile(r"(\d+):(\d\d):(\d\d(?:\.\d+)?)")  # as a timedelta prints
_SECOND_MS = 1000
_HALFWAY, _TAIL = 0.5, 0.9  # a quartile is taken to be halfway to any statistic short of the tail
_CENTRES = ("samples", "p50", "", "mean")  # the best first; "" is a number with no statistic


class _Vocabulary(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    milliseconds: dict[float, frozenset[str]]
    times: frozenset[str]
    rates: frozenset[str]
    amounts: frozenset[str]
    others: frozenset[str]
    moments: frozenset[str]
    statistics: dict[str, frozenset[str]]
    fillers: frozenset[str]

    def unit(self, word: str) -> float | None:
        return next((ms for ms, words in self.milliseconds.items() if word in words), None)

    def statistic(self, word: str) -> str:
        if _PERCENTILE.fullmatch(word):
            return word
        return next((name for name, words in self.statistics.items() if word in words), "")


@dataclass(frozen=True)
class Figure:
    """A time, or a rate, whose inverse stands for one."""

    name: str  # of the column that gives its value
    subject: tuple[str, ...]  # what was measured, whatever the spelling and the unit
    timing: Timing | None  # None if it is no positive number
    is_rate: bool
    in_ms: bool  # False if it has no unit
    is_guess: bool = False  # its name leaves open whether more of it is better

    @property
    def ms(self) -> float | None:
        return self.timing.value if self.timing and self.in_ms else None

    def measures_as(self, other: "Figure") -> bool:
        alike = (self.subject, self.is_rate) == (other.subject, other.is_rate)
        return alike and self.in_ms == other.in_ms


@dataclass(frozen=True)
class _Name:
    stem: tuple[str, ...]  # its words, less those for the unit and the statistic
    unit: float | None  # in ms
    statistic: str
    is_time: bool
    is_rate: bool
    is_guess: bool


@dataclass(frozen=True)
class _Column:
    name: str
    meaning: _Name
    numbers: list[float]  # in ms, where the meaning has a unit


def figures_in(columns: Mapping[str, Any]) -> list[Figure]:
    """Every time and every rate."""
    families: defaultdict[object, dict[str, _Column]] = defaultdict(dict)
    for column in _columns(columns):
        meaning = column.meaning
        if meaning.is_time or meaning.is_rate:
            family = families[meaning.stem, meaning.unit, meaning.is_rate]
            if meaning.statistic in family:
                family = families[column.name]
            family[meaning.statistic] = column
    return _distinct(filter(None, map(_figure, families.values())))


def figures_to_compare(columns: Mapping[str, Any], metrics: Sequence[str] = ()) -> list[Figure]:
    """Those that `metrics` names or, if it names none of them, all times, or else all rates."""
    if named := figures_named(columns, metrics):
        return named
    figures = figures_in(columns)
    return [figure for figure in figures if not figure.is_rate] or figures


def figures_named(columns: Mapping[str, Any], metrics: Sequence[str]) -> list[Figure]:
    return [figure for metric in metrics if (figure := _named(columns, metric))]


def _named(columns: Mapping[str, Any], metric: str) -> Figure | None:
    """By a column's name, with or without its statistic. Any number can stand for a time."""
    figures, wanted = figures_in(columns), _meaning(metric)
    for column in _columns(columns):
        if metric.casefold() in (column.name.casefold(), column.name.casefold().split(".")[-1]):
            whole = (figure for figure in figures if figure.name == column.name)
            return next(whole, None) or _figure_of(column, {})
    for figure in figures:
        meaning = _meaning(figure.name)
        same_unit = wanted.unit in (None, meaning.unit)
        if meaning.stem == wanted.stem and same_unit and not wanted.statistic:
            return figure
    return None


@cache
def _vocabulary() -> _Vocabulary:
    path = CONFIGS / "time_names.yaml"
    return convert(read_yaml(path), _Vocabulary, path)


def _words(name: str) -> list[str]:
    text = _HUMP.sub(" ", name).casefold().replace("/", " per ").replace("%", " percent ")
    return _WORD.findall(_NTH.sub(lambda found: f"p{found[1] or found[2]}", text))


@lru_cache(maxsize=4096)
def _meaning(name: str) -> _Name:
    known, words = _vocabulary(), _words(name)
    statistics = [statistic for word in words if (statistic := known.statistic(word))]
    rest = [word for word in words if not known.statistic(word)]
    # Of `first_second_ms`, the last is the unit.
    place = max((n for n, word in enumerate(rest) if known.unit(word)), default=None)
    unit = None if place is None else known.unit(rest[place])
    before_unit = rest[place - 1] if place else ""
    stem = tuple(w for n, w in enumerate(rest) if n != place and w not in known.fillers)

    says_time = not known.times.isdisjoint(stem)
    says_rate = not known.rates.isdisjoint(stem)
    is_abridged = before_unit in known.amounts  # as in `tokens_s`
    is_of_each = unit is not None and "per" in stem  # as in `per_token_s`
    may_be_rate = not (says_time or is_of_each) and unit in (None, _SECOND_MS)
    is_rate = before_unit == "per" or (may_be_rate and (says_rate or is_abridged))
    is_guess = may_be_rate and is_abridged and not says_rate and len(stem) > 1  # `load_images_s`
    subject = set(stem) - known.times
    is_moment = "time" in stem and len(subject) == 1 and subject <= known.moments
    is_count = unit is None and "total" in stem and stem[-1].endswith("flops")
    counts = not (is_moment or is_count) and known.others.isdisjoint(stem)
    is_time = not is_rate and (says_time or unit is not None)
    statistic = statistics[-1] if statistics else ""
    return _Name(stem, unit, statistic, counts and is_time, counts and is_rate, is_guess)


def _columns(columns: Mapping[str, Any]) -> Iterable[_Column]:
    """Those that hold numbers, or that would if their measurement had not failed."""
    known = _vocabulary()
    stated = (str(value) for name, value in columns.items() if "unit" in _words(name))
    stated_unit = next(filter(None, map(known.unit, stated)), None)
    for name, value in columns.items():
        meaning, values = _meaning(name), _flat(value)
        if isinstance(value, list):
            meaning = replace(meaning, statistic="samples")
            if meaning.unit and not meaning.stem:  # `samples_s` is no rate here
                meaning = replace(meaning, is_time=True, is_rate=False)
        if None in (readings := [_reading(each) for each in values]):
            continue
        pairs = list(filter(None, readings))
        unit = next((own for _, own in pairs if own), None) or meaning.unit or stated_unit
        if meaning.is_rate:
            yield _Column(name, meaning, [number for number, _ in pairs])
        else:
            is_time = meaning.is_time or bool(unit and not meaning.stem)
            numbers = [number * (own or unit or 1) for number, own in pairs]
            yield _Column(name, replace(meaning, unit=unit, is_time=is_time), numbers)


def _flat(value: object) -> list[object]:
    return [leaf for item in value for leaf in _flat(item)] if isinstance(value, list) else [value]


def _reading(value: object) -> tuple[float, float | None] | None:
    """A number and the unit that it carries, if it is one. A stored NaN has become None."""
    if value is None or str(value).casefold() in ("nan", "inf", "n/a", ""):
        return math.nan, None
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value, None
    if clock := _CLOCK.fullmatch(str(value)):
        return 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3]), _SECOND_MS
    if text := _WITH_A_UNIT.fullmatch(str(value).casefold()):
        unit = _vocabulary().unit(text[2])
        return (float(text[1]), unit) if unit or not text[2] else None
    return None


def _figure(family: dict[str, _Column]) -> Figure | None:
    """None if it has only deviations and counts."""
    percentiles = sorted(filter(_PERCENTILE.fullmatch, family))
    for statistic in (*_CENTRES, "min", *percentiles, "max"):
        if statistic in family:
            return _figure_of(family[statistic], family)
    return None


def _figure_of(centre: _Column, family: dict[str, _Column]) -> Figure:
    meaning = centre.meaning
    subject = tuple(word for word in meaning.stem if word not in _vocabulary().times)
    if meaning.statistic not in _CENTRES:
        subject += (meaning.statistic,)
    timing = _timing(centre, family)
    in_ms = meaning.unit is not None and not meaning.is_rate
    is_guess = meaning.is_guess or not (meaning.is_time or meaning.is_rate or in_ms)
    return Figure(centre.name, subject, timing, meaning.is_rate, in_ms, is_guess)


def _timing(centre: _Column, family: dict[str, _Column]) -> Timing | None:
    """The median, between the fastest sample and the upper quartile of the times."""
    numbers, is_rate = centre.numbers, centre.meaning.is_rate
    if not (numbers and all(0 < number < math.inf for number in numbers)):
        return None
    times = [1 / number for number in numbers] if is_rate else numbers
    if len(times) > 1:
        return Timing(median(times), min(times), quantiles(times, method="inclusive")[-1])
    if not (known := _others(centre, family)):
        return Timing.lone(times[0])
    time = times[0]
    ratios = {name: (1 / each if is_rate else each) / time for name, each in known.items()}
    down = min(1, *ratios.values())
    up = max(ratio ** _to_quartile(name) for name, ratio in ratios.items())
    # What is given on one side only is taken to hold on the other too.
    down = down if down < 1 else 1 / up
    up = up if up > 1 else down**-_HALFWAY
    return Timing(time, time * down, time * up)


def _to_quartile(statistic: str) -> float:
    """How far a quartile lies on the way from the median to this statistic, by a normal law."""
    share = float(statistic[1:]) / 100 if _PERCENTILE.fullmatch(statistic) else 0
    if not _TAIL < share < 1:
        return _HALFWAY
    return NormalDist().inv_cdf(0.75) / NormalDist().inv_cdf(share)


def _others(centre: _Column, family: dict[str, _Column]) -> dict[str, float]:
    """What other statistics say of the samples' range, less the outliers that a p90 leaves out."""
    given = {name: column.numbers[0] for name, column in family.items() if column.numbers}
    value = given.pop(centre.meaning.statistic, 0)
    given.pop("other", None)
    if (deviation := given.pop("deviation", 0)) > 0 and "min" not in given:
        return {"min": max(value - deviation, value / 1000), "max": value + 2 * deviation}
    if "p90" in given and not centre.meaning.is_rate:
        given = {name: number for name, number in given.items() if number <= given["p90"]}
    # The statistics of a single run are all the same, and tell no range.
    return {name: each for name, each in given.items() if 0 < each < math.inf and each != value}


def _distinct(figures: Iterable[Figure]) -> list[Figure]:
    """One time that is given twice, as in seconds and in milliseconds, is one figure."""
    kept: list[Figure] = []
    for figure in figures:
        twins = (other.ms for other in kept if other.measures_as(figure))
        if not any(ms and figure.ms and math.isclose(ms, figure.ms) for ms in twins):
            kept.append(figure)
    return kept
