"""The paths that people type, and their text files as they save them."""

import codecs
import os
from pathlib import Path

from mpconsole.core.errors import InputError

MIB = 1 << 20
MAX_TEXT_BYTES = 256 * MIB

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def user_path(path: str | Path, base: str | Path = "") -> Path:
    """The absolute form of a path that a person typed, relative to `base` or the working folder."""
    return Path(os.path.normpath(Path.cwd() / base / os.path.expanduser(path)))  # noqa: PTH111


def user_file(path: str | Path, base: str | Path = "") -> Path:
    """Likewise, of a file to write. `out/` must not become a file named `out`."""
    if str(path).endswith("/"):
        raise InputError(f"{path} names a folder: give a file in it")
    return user_path(path, base)


def encoding_of(start: bytes) -> str:
    """The encoding that a file's first bytes show: its mark, UTF-16's zeros, or else UTF-8."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[0:64:2], start[1:64:2]
    if odd and 0 not in even and odd.count(0) > len(odd) // 2:
        return "utf-16-le"
    if odd and 0 not in odd and even.count(0) > len(even) // 2:
        return "utf-16-be"
    return "utf-8"


def read_bytes(path: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > limit
            data = b"" if too_large else file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if too_large or len(data) > limit:
        raise InputError(f"{path} is larger than the limit of {limit // MIB} MiB")
    return data


def decode(data: bytes, source: str | Path) -> str:
    """Text with plain newlines, from UTF-8, UTF-16 or UTF-32."""
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{source}, line {line}: not valid {encoding.upper()} text; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise InputError(f"{source} is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    return decode(read_bytes(path, limit), path)
