"""Lines out of untrusted bytes: any length, any encoding, any escapes."""

import json
import re
from pathlib import Path

MAX_LINE_BYTES = 1 << 16

_ESCAPES = re.compile(
    r"\x1b\[[0-?]*[ -/]*[@-~]"  # colours and cursor moves
    r"|\x1b[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)"  # titles, links, clipboard writes
    r"|\x1b[ -/]*[0-~]"
    r"|[\x00-\x08\x0a-\x1f\x7f-\x9f]"
)
_INNER_LINE_END = re.compile(r"(?<=\S)\n+(?=\S)")  # which must not join two words


def printable(text: str) -> str:
    """One line of text that cannot move a cursor or change a colour."""
    return text if text.isprintable() else _ESCAPES.sub("", _INNER_LINE_END.sub(" ", text))


def log_encoding(start: bytes) -> str:
    """A log that was truncated under its writer starts with zeros, which say nothing."""
    return "utf-8" if start.startswith(bytes(4)) else json.detect_encoding(start)


def shortened(line: bytes) -> bytes:
    """Both ends of an overlong line: results stand after progress dots as well as before."""
    half = MAX_LINE_BYTES // 2
    return line if len(line) <= MAX_LINE_BYTES else line[:half] + line[-half:]


def decoded(line: bytes) -> str:
    return printable(shortened(line).decode(errors="replace"))


def _last_drawn(line: bytes) -> bytes:
    """What a terminal would leave of a line: of a progress bar, only its last state."""
    return line.rstrip().rpartition(b"\r")[2]


def last_lines(log: Path, count: int, width: int = 300) -> list[str]:
    """The end of a log, for showing beside a failure."""
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - MAX_LINE_BYTES))
            lines = [decoded(_last_drawn(line)).rstrip() for line in file.read().split(b"\n")]
    except OSError:
        return []
    return [line[:width] for line in lines if line][-count:]
