"""Markdown in which whatever a user or a device wrote stays text."""

import re
from collections.abc import Iterable, Iterator, Sequence

_LINE_ENDS = re.compile(r"\r\n?|\n")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Only where they could mean something, so that the file can be read as it is, too.
_MARKUP = re.compile(
    r"[\\`*\[\]~$]"
    r"|(?<![^\W_])_|_(?![^\W_])"  # inside a word, it is no emphasis
    r"|<(?![=\s\d])|&(?=#?\w+;)"
    r"|^[#>]|^[+-](?=[\s-]|$)|#$"  # the marks of a block
)
_NUMBERED = re.compile(r"^(\d+)([.)])(?=\s|$)")
# As our own sentences quote a command.
_QUOTED = re.compile(r"(?<!\S)`([^`\s][^`]*)`(?![^\s.,;:)])")


def plain(text: str) -> str:
    """For a line of a paragraph, a list or a heading."""
    return pieces([(text.strip(), False)])


def prose(text: str) -> str:
    """As `plain`, for a sentence in which backticks stand around a command."""
    return pieces((piece, place % 2 == 1) for place, piece in enumerate(_QUOTED.split(text)))


def pieces(parts: Iterable[tuple[str, bool]]) -> str:
    """A line, from texts that each say whether they are code."""
    line = ""
    for text, is_code in parts:
        if is_code:
            line += code(text) if text else ""
        else:
            line += _MARKUP.sub(r"\\\g<0>", _one_line(text if line else text.lstrip()))
    return _NUMBERED.sub(r"\1\\\2", line.strip())


def code(text: str) -> str:
    """A span of code, on one line."""
    text = _one_line(text)
    fence = _fence(text, least=1)
    space = " " if text.startswith("`") or text.endswith("`") else ""
    return f"{fence}{space}{text}{space}{fence}"


def code_block(text: str) -> str:
    """With its lines as they are, so that a command can be copied from the file too."""
    lines = [_visible(line) for line in _LINE_ENDS.split(text)]
    fence = _fence(text, least=3)
    return "\n".join([fence, *lines, fence])


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Of cells that are Markdown already. Nothing, if there is no row."""
    if body := list(rows):
        for row in (header, ["---"] * len(header), *body):
            # A bar ends a cell even inside a span of code.
            cells = (_one_line(str(cell)).replace("|", "\\|") for cell in row)
            yield f"| {' | '.join(cells)} |"


def _one_line(text: str) -> str:
    return " ".join(map(_visible, _LINE_ENDS.split(text)))


def _visible(line: str) -> str:
    """The file may well be read in a terminal."""
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", line)


def _fence(text: str, least: int) -> str:
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(least, longest + 1)
