"""The paths that people type, and their text files as they save them."""

import hashlib
import json
import os
from pathlib import Path

from mpconsole.core.errors import InputError

MIB = 1 << 20
MAX_TEXT_BYTES = 256 * MIB


def user_path(path: str | Path, base: str | Path = "") -> Path:
    """The absolute form of a path that a person typed, relative to `base` or the working folder."""
    return Path(os.path.normpath(Path.cwd() / base / os.path.expanduser(path)))  # noqa: PTH111


def user_file(path: str | Path, base: str | Path = "") -> Path:
    """Likewise, of a file to write. `out/` must not become a file named `out`."""
    if str(path).endswith("/"):
        raise InputError(f"{path} names a folder: give a file in it")
    return user_path(path, base)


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


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def decode(data: bytes, source: str | Path) -> str:
    """Text with plain newlines, from UTF-8, UTF-16 or UTF-32."""
    encoding = json.detect_encoding(data)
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
