"""Files on their way between a runner and a node."""

import hashlib
import io
import zipfile
from pathlib import Path

from mpconsole import configs
from mpconsole.core.files.home import CONFIGS

CHUNK_BYTES = 8 << 20

_SHIPPED = ("core", "backends", "configs")
_LARGEST_HASHED = 16 << 20


def packed_code() -> bytes:
    """Our code and configs, as a zip file that holds the package."""
    packed, root = io.BytesIO(), CONFIGS.parent
    with zipfile.ZipFile(packed, "w", strict_timestamps=False) as archive:
        for path in (path for name in _SHIPPED for path in (root / name).rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                archive.write(path, "mpconsole" / path.relative_to(root))
    return packed.getvalue()


def code_folders() -> list[str]:
    """Where that code is here, by each of its names: an editable install reaches it by links."""
    roots = {CONFIGS.parent, Path(configs.__file__).parent.parent}
    return [str(root / name) for root in roots for name in _SHIPPED]


def files_under(path: Path) -> list[Path]:
    """A file itself, or all in a folder."""
    found = path.rglob("*") if path.is_dir() else [path]
    return [file for file in found if file.is_file() and "__pycache__" not in file.parts]


def fingerprint(path: Path) -> str:
    """Equal for the same content or, where reading takes long, the same file of a shared folder."""
    try:
        status = path.stat()
        if status.st_size > _LARGEST_HASHED:
            return f"{status.st_size}-{status.st_mtime_ns}"
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return ""


def read_chunk(path: Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(CHUNK_BYTES)


def write_chunk(path: Path, offset: int, chunk: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab" if offset else "wb") as file:
        file.write(chunk)
