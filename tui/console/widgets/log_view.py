"""A log of any size that follows, pauses, searches and jumps to errors."""

import asyncio
import os
import re
from array import array
from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

from rich.text import Text

from mpconsole.core.runs.secrets import BY_FORM
from mpconsole.core.streams.lines import decoded
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.widgets.pane import ScrollingPane

BLOCK = 1 << 15
LONGEST_LINE = 1 << 12  # bytes shown of one line
_READ_AT_ONCE = 1 << 16  # a screenful of ordinary lines
_SEARCH_BYTES = 1 << 17  # small, since a search holds the interpreter's lock for this much
_POLL_SECONDS = 0.25
_BYTES_A_STEP = 4 << 20  # a few milliseconds, so keys get through while a large log is indexed
_SIDEWAYS = 20
_ERROR = r"error\b|exception\b|traceback|fatal|fail(?:ed|ure)\b|abort|segmentation fault|tt_throw"
_WARNING = re.compile(r"\bwarn|warning\b", re.IGNORECASE)
_ERROR_TEXT = re.compile(_ERROR, re.IGNORECASE)
_ERROR_BYTES = re.compile(_ERROR.encode())


class LogIndex:
    """Any line of a growing file, by number, in memory that hardly grows with it.

    It holds one count for each block of the file: the newlines before it. Whatever is shown is
    read again from the file.
    """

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


def _no_search(view: "LogView") -> str:
    return "" if view.sought else "search for something first"


def _no_log(view: "LogView") -> str:
    return "" if view.index else "the log is empty"


class LogView(ScrollingPane):
    def __init__(self, title: str = "Log", *, empty: str = "", id: str | None = None) -> None:
        super().__init__(title, empty=empty or "Nothing has been logged yet.", id=id)
        self.index: LogIndex | None = None
        self.secrets = BY_FORM
        self.following = True
        self.sought = ""
        self.found: int | None = None  # the line that the last jump landed on
        self._top = self._left = self._jumps = 0

    def open(self, path: Path | None) -> None:
        """Show a file, which need not exist yet."""
        if path != (None if self.index is None else self.index.path):
            self.index = None if path is None else LogIndex(path)
            self.following, self.found, self._left = True, None, 0
            self._jumps += 1
            self._catch_up()
            self.redraw()

    def is_showing_under(self, folder: Path) -> bool:
        return self.index is not None and self.index.path.is_relative_to(folder)

    def on_mount(self) -> None:
        self._poll = self.set_interval(_POLL_SECONDS, self._catch_up_if_seen)

    def on_show(self) -> None:
        self._poll.resume()

    def on_hide(self) -> None:
        self._poll.pause()

    def _catch_up_if_seen(self) -> None:
        if self.screen.is_current:  # not from behind a dialog that fills the screen
            self._catch_up()

    def _catch_up(self) -> None:
        if self.index is not None and self.index.grow(_BYTES_A_STEP):
            if self.index.caught_up:
                self.redraw()
            else:
                self.set_timer(0.001, self._catch_up)

    def draw(self, width: int, height: int) -> list[Text]:
        if not self.index:
            return []
        last_top = max(0, len(self.index) - height)
        self._top = last_top if self.following else min(self._top, last_top)
        lines = self.index.lines(self._top, height)
        return [self._styled(line, width, n) for n, line in enumerate(lines, self._top)]

    def _styled(self, raw: bytes, width: int, number: int) -> Text:
        text = self.secrets.mask(decoded(raw)).expandtabs(4)
        style = (
            look.BAD if _ERROR_TEXT.search(text) else look.WARNING if _WARNING.search(text) else ""
        )
        if number == self.found:
            style += " bold underline"
        line = Text(text[self._left : self._left + width], style)
        if self.sought:
            line.highlight_words([self.sought], look.CURSOR, case_sensitive=False)
        return line

    def note(self) -> str:
        if not self.index:
            return ""
        sought = f"/{self.sought} · " if self.sought else ""
        if self.following:
            return f"{sought}following"
        return f"{sought}paused at {self._top + 1:,}/{len(self.index):,}"

    def move(self, lines: int) -> None:
        last_top = max(0, len(self.index or ()) - self.size.height)
        self._top = max(0, min(self._top + lines, last_top))
        self.following, self.found = lines > 0 and self._top == last_top, None
        self.redraw()

    @action("log.follow", "space", "pause", "Pause, or follow the end again", footer=True)
    def toggle_follow(self) -> None:
        self.following, self.found = not self.following, None
        self.redraw()

    @action("log.search", "/", "search", "Search the log", footer=True, unless=_no_log)
    async def ask_search(self) -> None:
        await self.app.ask_text("search", self.sought, self.search)

    def search(self, text: str) -> None:
        """From the end backward while following; otherwise onward from the lines in view."""
        self.sought, self.found = text, None
        self.redraw()
        if text:
            self._jump_to_sought(backward=self.following)

    @action("log.next", "n", "next", "Go to the next match", footer=True, unless=_no_search)
    def next_match(self) -> None:
        self._jump_to_sought(backward=False)

    @action("log.previous", "N", "previous", "Go to the previous match", unless=_no_search)
    def previous_match(self) -> None:
        self._jump_to_sought(backward=True)

    @action("log.next_error", "]", "next error", footer=True, unless=_no_log)
    def next_error(self) -> None:
        self._jump(_ERROR_BYTES, False, "The log shows no error.")

    @action("log.previous_error", "[", "previous error", unless=_no_log)
    def previous_error(self) -> None:
        self._jump(_ERROR_BYTES, True, "The log shows no error.")

    @action("log.right", "right", "right", "Show the rest of long lines")
    def shift_right(self) -> None:
        self._left += _SIDEWAYS
        self.redraw()

    @action("log.left", "left", "left", "Go back towards the start of lines")
    def shift_left(self) -> None:
        self._left = max(0, self._left - _SIDEWAYS)
        self.redraw()

    def back(self) -> bool:
        """Escape ends a search, if there is one."""
        had = bool(self.sought)
        self.search("")
        return had

    def _jump_to_sought(self, backward: bool) -> None:
        pattern = re.compile(re.escape(self.sought.encode().lower()))
        self._jump(pattern, backward, f"The log does not hold {self.sought!r}.")

    def _jump(self, pattern: re.Pattern[bytes], backward: bool, missing: str) -> None:
        self._jumps += 1
        self.run_worker(self._seek(pattern, backward, missing, self._jumps))

    async def _seek(self, pattern: re.Pattern[bytes], back: bool, missing: str, jump: int) -> None:
        if (index := self.index) is None:
            return

        def abandoned() -> bool:
            return jump != self._jumps or not self.is_running

        in_view = self._top + self.size.height if back else self._top
        here = in_view if self.found is None else self.found + (not back)
        for start in (here, len(index) if back else 0):  # then round from the other end
            line = await asyncio.to_thread(index.find, pattern, start, back, abandoned)
            if abandoned():
                return
            if line is not None:
                self.found, self.following = line, False
                self._top = max(0, line - self.size.height // 3)
                self.redraw()
                return
        self.notify(missing)
