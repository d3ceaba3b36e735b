"""Points: a few named values each, such as a shape or a config."""

import math
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

Scalar = bool | int | float | str | None
Value = Scalar | tuple[Scalar, ...]
Point = dict[str, Value]
PointKey = frozenset[tuple[str, Value]]

_CONFIGS_KEPT = 256  # a log names the same few configs for shape after shape
_WORDS: dict[str, Scalar] = {"None": None, "True": True, "False": False}
_TRUTHS = {"true": True, "false": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9]\d{0,30})")
_SEQUENCE = re.compile(r"[(\[]([^()\[\]]*)[)\]]")
_DECIMAL = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")


def scalar_of(text: str) -> Scalar:
    """A number, None or a truth value as Python prints it; anything else, such as 007, is text."""
    text = text.strip()
    if _INTEGER.fullmatch(text):
        return int(text)
    if _DECIMAL.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return _WORDS.get(text, text)


def value_of(text: str) -> Value:
    """As `scalar_of`, and a flat tuple or list becomes a tuple."""
    if not (found := _SEQUENCE.fullmatch(text.strip())):
        return scalar_of(_unquoted(text))
    return tuple(scalar_of(_unquoted(item)) for item in found[1].split(",") if item.strip())


def typed_value(text: str) -> Value:
    """As `value_of`, as people and spreadsheets write: `false` and `TRUE` are truth values."""
    value = value_of(text)
    return tuple(map(as_truth, value)) if isinstance(value, tuple) else as_truth(value)


def as_truth(value: Scalar) -> Scalar:
    """Left as text, `false` would count as true."""
    return _TRUTHS.get(value.lower(), value) if isinstance(value, str) else value


def point_of(text: str, separator: str) -> Point:
    """From `name: value, name: value` as Triton prints it, where a value may hold commas."""
    return dict(_parsed_point(text, separator))


@lru_cache(maxsize=_CONFIGS_KEPT)
def _parsed_point(text: str, separator: str) -> Point:
    starts = re.finditer(rf"(?:^|,\s*)([A-Za-z_]\w*){separator}", text)
    fields = [start for start in starts if not _open_brackets(text, start.start())]
    ends = [field.start() for field in fields[1:]] + [len(text)]
    return {f[1]: value_of(text[f.end() : end]) for f, end in zip(fields, ends, strict=False)}


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def key_of(point: Point) -> PointKey:
    return frozenset(point.items())


def label(point: Point) -> str:
    return " ".join(f"{name}={value}" for name, value in point.items())


def names_of(points: Iterable[Point]) -> list[str]:
    """Every name that the points use, in order of first use."""
    return list(dict.fromkeys(name for point in points for name in point))


def varying_names(points: list[Point]) -> list[str]:
    """The names that tell the points apart."""
    return [name for name in names_of(points) if len({point.get(name) for point in points}) > 1]


def distance(point: Point, other: Point) -> float:
    """Squared. Sizes compare by ratio; other values that differ are as a size that doubles."""

    def apart(one: Any, two: Any) -> float:
        sizes = is_number(one) and is_number(two) and min(one, two) > 0
        return math.log2(one / two) ** 2 if sizes else one != two

    return sum(apart(point.get(name), other.get(name)) for name in point.keys() | other.keys())


def sort_key(value: Value) -> tuple[int, float, str]:
    """Orders any mix of values: numbers, then text, then None."""
    if isinstance(value, int | float):
        return 0, value, ""
    return (2, 0, "") if value is None else (1, 0, str(value))


def _open_brackets(text: str, end: int) -> bool:
    opened = sum(text.count(bracket, 0, end) for bracket in "([{")
    return opened > sum(text.count(bracket, 0, end) for bracket in ")]}")


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
