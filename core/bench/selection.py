"""Case numbers as text: `3,7-9`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from mpconsole.core.errors import InputError


@dataclass(frozen=True)
class Selection:
    spans: tuple[range, ...]  # in order, and apart

    @classmethod
    def parse(cls, text: str | None, count: int) -> "Selection":
        """No text selects all `count` cases."""
        if text is None:
            return cls((range(count),))
        spans = []
        for part in text.split(","):
            if not (found := re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part)):
                raise InputError(f"cases must look like 3,7-9, not {text!r}")
            first, last = int(found[1]), int(found[2] or found[1])
            if not first <= last < count:
                raise InputError(f"no cases {part.strip()}: the sweep's are 0 to {count - 1}")
            spans.append(range(first, last + 1))
        return cls.joining(spans)

    @classmethod
    def of(cls, numbers: Iterable[int]) -> "Selection":
        return cls.joining(range(number, number + 1) for number in numbers)

    @classmethod
    def joining(cls, spans: Iterable[range]) -> "Selection":
        joined: list[range] = []
        for span in sorted(spans, key=lambda span: span.start):
            if joined and span.start <= joined[-1].stop:
                joined[-1] = range(joined[-1].start, max(joined[-1].stop, span.stop))
            else:
                joined.append(span)
        return cls(tuple(joined))

    def within(self, first: int, count: int) -> "Selection":
        cut = (range(max(s.start, first), min(s.stop, first + count)) for s in self.spans)
        return Selection(tuple(span for span in cut if span))

    def __iter__(self) -> Iterator[int]:
        return (number for span in self.spans for number in span)

    def __len__(self) -> int:
        return sum(map(len, self.spans))

    def __str__(self) -> str:
        return ",".join(f"{s[0]}-{s[-1]}" if len(s) > 1 else str(s[0]) for s in self.spans)
