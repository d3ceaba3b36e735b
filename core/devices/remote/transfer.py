"""Files on their way between a runner and a node."""

import functools
import hashlib
import io
import zipfile
from pathlib import Path

CHUNK_BYTES = 4 << 20

# An editable install reaches our code by links, so it has two names.
_ROOT, _REAL_ROOT = Path(__file__).parents[3], Path(__file__).resolve().parents[3]
_SHIPPED = ("core", "backends", "configs")
_LARGEST_HASHED = 16 << 20


@functools.cache
def packed_code() -> bytes:
    """Our code and configs, as a zip file that holds the package."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in (path for name in _SHIPPED for path in (_REAL_ROOT / name).rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                archive.write(path, "mpconsole" / path.relative_to(_REAL_ROOT))
    return packed.getvalue()


def code_folders() -> list[str]:
    return [str(root / name) for root in {_ROOT, _REAL_ROOT} for name in _SHIPPED]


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
