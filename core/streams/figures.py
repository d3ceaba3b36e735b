"""Named figures in a trial's output: tt-xla's speed and PCC lines, and lines of the user's own."""

import math
import re
from collections.abc import Iterator, Mapping

from mpconsole.core.errors import InputError
from mpconsole.core.streams.accuracy import Unusable
from mpconsole.core.streams.events import Event, Recogniser

_NUMBER = r"([-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))"
_TT_XLA = {
    "tokens_per_second": re.compile(rf"Avg\. samples per second: {_NUMBER}"),
    "ttft_ms": re.compile(rf"TTFT \(ms\): {_NUMBER}"),
    "prefill_pcc": re.compile(rf"Prefill PCC(?: failed\. PCC)?={_NUMBER}"),
    "decode_pcc": re.compile(rf"First decode PCC(?: failed\. PCC)?={_NUMBER}"),
    "pcc": re.compile(
        r"PCC (?:verification passed with PCC|comparison failed\. (?:PCC|Calculated: pcc))="
        + _NUMBER
    ),
}
_EXPONENT = re.compile(r"[eE][-+]?\d+")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_TRACEBACK = re.compile(r"=+ (FAILURES|ERRORS) =+$")


class Printed(Event, frozen=True, tag="figure"):
    """A figure of tt-xla's benchmarks."""

    name: str
    value: float


class OwnFigures(Event, frozen=True, tag="own_figures"):
    """The last value of each `--figure`, once the output has ended. It may be NaN."""

    values: dict[str, float]
    varying: tuple[str, ...]  # those that had other values before
    unread: dict[str, str]  # what matched last, where no match was a number


class Matched(Event, frozen=True, tag="matched"):
    """The figure in a line that matched `--pattern`."""

    value: float


class BenchmarkRecogniser(Recogniser):
    triggers = (b"samples per second", b"TTFT (ms)", b"PCC")

    def feed(self, line: str) -> Iterator[Event]:
        for name, pattern in _TT_XLA.items():
            if found := pattern.search(line):
                yield Printed(name, float(found[1]))


class _EveryLine(Recogniser):
    @property
    def hungry(self) -> bool:
        return True


class PatternRecogniser(_EveryLine):
    """Reads a percentage or a fraction from the first group of the user's regular expression."""

    def __init__(self, pattern: str) -> None:
        self._pattern = _compiled(pattern)

    def feed(self, line: str) -> Iterator[Event]:
        if found := _figure(self._pattern, line):
            text, value = found
            yield Matched(value) if -1 <= value <= 100 else Unusable(text)


class FigureRecogniser(_EveryLine):
    """Likewise for several figures, of any range."""

    def __init__(self, patterns: Mapping[str, str]) -> None:
        self._patterns = {name: _compiled(pattern) for name, pattern in patterns.items()}
        self._values: dict[str, float] = {}
        self._varying: set[str] = set()
        self._unread: dict[str, str] = {}

    def feed(self, line: str) -> tuple[Event, ...]:
        if _TRACEBACK.match(line):  # pytest goes on to quote the test's source, with its bounds
            self._patterns = {n: p for n, p in self._patterns.items() if n not in self._values}
        for name, pattern in self._patterns.items():
            if found := _figure(pattern, line):
                if self._values.get(name, found[1]) != found[1]:
                    self._varying.add(name)
                self._values[name] = found[1]
            elif match := pattern.search(line):
                self._unread[name] = match[1] or ""
        return ()

    def finish(self) -> list[Event]:
        unread = {name: text for name, text in self._unread.items() if name not in self._values}
        found = OwnFigures(self._values, tuple(sorted(self._varying)), unread)
        return [found] if self._values or unread else []


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"pattern {pattern!r} is not a regular expression: {error}") from None
    if not compiled.groups:
        raise InputError(f"pattern {pattern!r} needs a group around the figure: ([0-9.]+)")
    return compiled


def _figure(pattern: re.Pattern[str], line: str) -> tuple[str, float] | None:
    found = pattern.search(line)
    if not (found and found[1]):
        return None
    # `[0-9.]+` takes in a sentence's full stop, and stops short of an exponent.
    exponent = _EXPONENT.match(line, found.end(1))
    text = found[1].rstrip("%.,; ") + (exponent[0] if exponent else "")
    try:
        return text, float(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)
    except ValueError:
        return None


def last_values(events: list[Event]) -> dict[str, float]:
    """Each figure's last value. tt-xla's `pcc` is the least of those that it printed."""
    values = {event.name: event.value for event in events if isinstance(event, Printed)}
    if pccs := [value for name, value in values.items() if name.endswith("pcc")]:
        values["pcc"] = math.nan if any(map(math.isnan, pccs)) else min(pccs)
    for event in events:
        values |= event.values if isinstance(event, OwnFigures) else {}
    return values
