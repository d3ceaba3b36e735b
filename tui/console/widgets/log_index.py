"""Any line of a growing file, by number, in memory that hardly grows with it.

The index holds one count for each block of the file: the newlines before it. The file itself is
the truth, and is read again for whatever is shown.
"""

import os
import re
from array import array
from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

BLOCK = 1 << 15
LONGEST_LINE = 1 << 12  # bytes shown of one line
_READ_AT_ONCE = 1 << 16  # a screenful of ordinary lines
_SEARCH_BYTES = 1 << 17  # small, since a search holds the interpreter's lock for this much


class LogIndex:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._forget()

    def _forget(self) -> None:
        self.size = 0
        self.caught_up = True
        self._newlines_before = array("q", [0])
        self._newlines = 0
        self._ends_in_newline = True

    def __len__(self) -> int:
        return self._newlines + (not self._ends_in_newline)

    def grow(self, most_bytes: int) -> bool:
        """Index what has been added, up to `most_bytes` of it. True if anything changed."""
        try:
            size = self.path.stat().st_size
        except OSError:
            size = 0
        if size == self.size:
            return False
        if size < self.size:
            self._forget()
        added = self._read(self.size, min(size - self.size, most_bytes))
        done = 0
        while done < len(added):
            stop = min(len(added), done + BLOCK - self.size % BLOCK)
            self._newlines += added.count(b"\n", done, stop)
            self.size += stop - done
            if self.size % BLOCK == 0:
                self._newlines_before.append(self._newlines)
            done = stop
        if added:
            self._ends_in_newline = added.endswith(b"\n")
        self.caught_up = self.size == size or not added
        return True

    def lines(self, first: int, count: int) -> list[bytes]:
        """As a terminal would leave them: of a progress bar, only what follows its last CR."""
        starts = self._starts(first, min(count, len(self) - first) + 1)
        low, high = min(starts, default=0), max(starts, default=0)
        whole = self._read(low, high - low) if high - low <= _READ_AT_ONCE else None

        def read(offset: int, count: int) -> bytes:
            if whole is None:
                return self._read(offset, count)
            return whole[offset - low : offset - low + count]

        return [_line(start, end, read) for start, end in pairwise(starts)]

    def find(
        self, pattern: re.Pattern[bytes], line: int, backward: bool, abandoned: Callable[[], bool]
    ) -> int | None:
        """The nearest line with a match: from `line` on, or else before it. Case is ignored."""
        position = self._starts(line, 1)[0]
        while not abandoned() and (position > 0 if backward else position < self.size):
            step = -_SEARCH_BYTES if backward else _SEARCH_BYTES
            low, high = sorted((position, max(0, min(position + step, self.size))))
            lead = min(low, 1)  # a byte of context, so that a cut word is not taken for a whole one
            text = self._read(low - lead, lead + high - low + LONGEST_LINE).lower()
            found = [m.start() - lead + low for m in pattern.finditer(text, lead)]
            if inside := [offset for offset in found if offset < high]:
                return self._line_at(inside[-1 if backward else 0])
            position = low if backward else high
        return None

    def _line_at(self, offset: int) -> int:
        block, within = divmod(offset, BLOCK)
        return self._newlines_before[block] + self._read(block * BLOCK, within).count(b"\n")

    def _starts(self, first: int, count: int) -> list[int]:
        """Where `count` lines begin; the size, for those past the end."""
        starts, block, ends = [], -1, [0]
        for line in range(first, first + count):
            if not 0 < line <= self._newlines:
                starts.append(0 if line <= 0 else self.size)
                continue
            if (holder := bisect_left(self._newlines_before, line) - 1) != block:
                block = holder
                ends = [m.end() for m in re.finditer(b"\n", self._read(block * BLOCK, BLOCK))]
            nth = line - self._newlines_before[block] - 1
            starts.append(block * BLOCK + ends[nth] if nth < len(ends) else self.size)
        return starts

    def _read(self, offset: int, count: int) -> bytes:
        try:
            with self.path.open("rb", buffering=0) as file:
                return os.pread(file.fileno(), max(0, count), offset)
        except OSError:  # the run was deleted under us
            return b""


def _line(start: int, end: int, read: Callable[[int, int], bytes]) -> bytes:
    tail_start = max(start, end - LONGEST_LINE)
    _, overwritten, tail = read(tail_start, end - tail_start).rstrip().rpartition(b"\r")
    return tail if overwritten or tail_start == start else read(start, LONGEST_LINE)
