"""Quantities as people type them (`90%`, `1e6`, `3,7-9`) and as they read them."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime

from mpconsole.core.errors import InputError


def number(value: object, name: str) -> float:
    try:
        parsed = float(str(value))
    except ValueError:
        parsed = math.nan
    if not math.isfinite(parsed):
        raise InputError(f"{name} must be a number, not {value!r}")
    return parsed


def whole_number(value: object, name: str) -> int:
    if isinstance(value, int) and not isinstance(value, bool):
        return value
    parsed = number(value, name)
    if not parsed.is_integer():
        raise InputError(f"{name} must be a whole number, not {value!r}")
    return int(parsed)


def percentage(value: object, name: str) -> float:
    """`90` or `90%`, as 90."""
    parsed = number(str(value).strip().removesuffix("%"), name)
    if not 0 <= parsed <= 100:
        raise InputError(f"{name} must be a percentage from 0 to 100, not {parsed:g}")
    return parsed


def fraction(value: object, name: str) -> float:
    """`0.9` or `90%`, as 0.9."""
    if str(value).strip().endswith("%"):
        return percentage(value, name) / 100
    parsed = number(value, name)
    if not 0 <= parsed <= 1:
        raise InputError(f"{name} must be from 0 to 1, or a percentage with %, not {parsed:g}")
    return parsed


def size_in_bytes(value: object, name: str) -> int:
    """`200MB`, `1.5 GiB` or `2e8`. Without the i, units are powers of 1,000."""
    found = re.fullmatch(r"(.*?)\s*(?:([kmgt])(i?))?b?", str(value).strip().lower(), re.DOTALL)
    assert found
    power = " kmgt".index(found[2] or " ")
    try:
        size: int = round(number(found[1], name) * (1024 if found[3] else 1000) ** power)
    except (InputError, OverflowError):
        size = 0
    if not 0 < size < 1 << 62:
        raise InputError(f"{name} must be a size such as 200MB or 1.5GiB, not {value!r}")
    return size


def span_of(text: str) -> range:
    """`3`, `7-9` or `7..9`, with both ends. Empty for any other text."""
    found = re.fullmatch(r"([0-9]{1,9})(?:(?:-|\.\.)([0-9]{1,9}))?", text)
    return range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)


@dataclass(frozen=True)
class Ranges:
    """A set of whole numbers, written as `3,7-9`."""

    spans: tuple[range, ...]  # in order, and apart

    @classmethod
    def parse(cls, text: str, what: str) -> "Ranges":
        """`3,7-9`, `3 7-9` or `[3, 7-9]`. `what` names one of the numbers, for the error."""
        inside = re.sub(r"\s*-\s*", "-", text.strip().removeprefix("[").removesuffix("]"))
        spans = {part: span_of(part) for part in inside.replace(",", " ").split()}
        for part in (part for part, span in spans.items() if not span):
            raise InputError(f"{part!r} is not a {what} or a rising range, as in 3,7-9")
        return cls.joining(spans.values())

    @classmethod
    def of(cls, numbers: Iterable[int]) -> "Ranges":
        return cls.joining(range(number, number + 1) for number in numbers)

    @classmethod
    def joining(cls, spans: Iterable[range]) -> "Ranges":
        joined: list[range] = []
        for span in sorted(spans, key=lambda span: span.start):
            if joined and span.start <= joined[-1].stop:
                joined[-1] = range(joined[-1].start, max(joined[-1].stop, span.stop))
            else:
                joined.append(span)
        return cls(tuple(joined))

    def within(self, first: int, count: int) -> "Ranges":
        cut = (range(max(s.start, first), min(s.stop, first + count)) for s in self.spans)
        return Ranges(tuple(span for span in cut if span))

    def __iter__(self) -> Iterator[int]:
        return (number for span in self.spans for number in span)

    def __len__(self) -> int:
        return sum(map(len, self.spans))

    def __str__(self) -> str:
        return ",".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in self.spans)


def clock(seconds: float) -> str:
    """`01:12`, or `2:01:12` from an hour on."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute:02}:{second:02}"


def date_and_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).strftime("%b %d %H:%M")


def byte_size(count: float) -> str:
    """In powers of 1,000, to three digits or so."""
    units = ["B", "kB", "MB", "GB", "TB"]
    while count >= 999.5 and len(units) > 1:
        count /= 1000
        del units[0]
    return f"{count:.{1 if count < 99.95 and units[0] != 'B' else 0}f} {units[0]}"


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def three_digits(value: float, like: float | None = None) -> str:
    """Or with as many decimals as `like` then has."""
    size = abs(value if like is None else like)
    if size and not 1e-5 <= size < 1e6:
        return f"{value:.2g}"
    return f"{value:.{max(0, 2 - math.floor(math.log10(size or 100)))}f}"
