"""Results that are costly to make and safe to lose, keyed by all that affects them."""

import hashlib
import shutil
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from mpconsole.core.files.home import private_folder
from mpconsole.core.files.writing import write_atomically

T = TypeVar("T")


def digest(*parts: object) -> str:
    """A short, stable name for any JSON-like values or structs."""
    return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:24]


def entry(section: str, key: str, suffix: str = ".json") -> Path:
    """The path of an entry, which need not exist yet."""
    folder = private_folder("cache") / section
    folder.mkdir(exist_ok=True)
    return folder / f"{key}{suffix}"


def load(section: str, key: str, kind: type[T]) -> T | None:
    """The stored value. A corrupt entry counts as missing, so it is simply made again."""
    try:
        checksum, _, body = entry(section, key).read_bytes().partition(b"\n")
        return msgspec.json.decode(body, type=kind) if checksum == _checksum(body) else None
    except (OSError, msgspec.MsgspecError):
        return None


def store(section: str, key: str, value: object) -> None:
    body = msgspec.json.encode(value)
    write_atomically(entry(section, key), _checksum(body) + b"\n" + body)


def size() -> int:
    """Bytes that the cache takes."""
    total = 0
    for path in private_folder("cache").rglob("*"):
        with suppress(FileNotFoundError):  # a worker's activations come and go
            total += path.stat().st_size * path.is_file()
    return total


def clear() -> None:
    shutil.rmtree(private_folder("cache"))


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()
