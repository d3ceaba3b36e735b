"""Terminals as they are: some vanish, some know no UTF-8, and none may be sent a stray escape."""

import locale
import os
import re
import select
import signal
import sys
import threading
import unicodedata
from functools import cache

from rich.cells import cell_len
from rich.segment import Segment
from textual.color import Color
from textual.drivers.linux_driver import LinuxDriver
from textual.filter import LineFilter

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]")
_LOOKALIKES = {
    "-": "─╌–—·",
    "=": "━═▅▆",
    "|": "│┃║▏▎▕",
    "+": "╭╮╰╯┌┐└┘├┤┬┴┼┏┓┗┛▓▣",
    "#": "█▇■",
    ":": "▒▃▄◧",
    ".": "░▁▂□",
    "*": "●◆•★",
    "o": "○◇",
    "@": "◉",
    ">": "▸▶→›≥»",
    "<": "◂◀←‹≤«",
    "^": "▲↑",
    "v": "▼↓✓",
    "x": "×✗",
    "~": "…≈±",
    "u": "µ",
}
_ASCII = {glyph: plain for plain, glyphs in _LOOKALIKES.items() for glyph in glyphs}


class NoControls(LineFilter):
    """The last guard: whatever a widget draws, no control character reaches the terminal."""

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [
            segment
            if segment.text.isprintable()
            else Segment(_CONTROLS.sub(_blanks, segment.text), segment.style)
            for segment in segments
        ]


def _blanks(match: re.Match[str]) -> str:
    return " " * cell_len(match[0])


@cache
def _lookalike(glyph: str) -> str:
    if "⠀" <= glyph <= "⣿":
        return "."
    letter = unicodedata.normalize("NFKD", glyph)[0]
    return _ASCII.get(glyph, letter if letter.isascii() else "?") * cell_len(glyph)


def to_ascii(text: str) -> str:
    """The same picture in ASCII, cell for cell."""
    return _NOT_ASCII.sub(lambda match: _lookalike(match[0]), text)


def speaks_utf8() -> bool:
    """By the locale that the user named. Python's own guess, UTF-8, stands where none is."""
    named = next(filter(None, map(os.environ.get, ("LC_ALL", "LC_CTYPE", "LANG"))), "")
    if "." in named:  # a login can name a locale that this host has not installed
        return "utf8" in named.lower().replace("-", "")
    return locale.getencoding().lower() == "utf-8"


class TerminalDriver(LinuxDriver):
    def start_application_mode(self) -> None:
        self._utf8 = speaks_utf8()
        if self._utf8:
            sys.__stderr__.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        super().start_application_mode()  # type: ignore[no-untyped-call]

    def _get_terminal_size(self) -> tuple[int, int]:
        """The terminal's own word: an exported COLUMNS would not follow a resize."""
        columns, lines = os.get_terminal_size(self.fileno)
        return (columns, lines) if columns and lines else super()._get_terminal_size()

    def write(self, data: str) -> None:
        super().write(data if self._utf8 else to_ascii(data))

    def run_input_thread(self) -> None:
        while not self.exit_event.is_set():
            try:
                super().run_input_thread()
            except UnicodeDecodeError:  # é on a Latin-1 keyboard: lose the key, not the console
                continue


def exit_on_hangup() -> None:
    """End the process when its terminal goes, with or without a SIGHUP.

    Textual would spin on the dead terminal, or block for ever writing to it. The console holds
    nothing unsaved, so there is nothing to shut down.
    """

    def watch() -> None:
        hangup = select.poll()
        hangup.register(sys.stdin.fileno(), select.POLLHUP)
        hangup.poll()
        os._exit(128 + signal.SIGHUP)

    threading.Thread(target=watch, name="hangup", daemon=True).start()
