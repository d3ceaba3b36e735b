"""What is known of a checkpoint that `eval` is given. These are stored formats."""

import re
from collections import Counter
from pathlib import Path

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.files.reading import file_digest, user_path
from mpconsole.core.measure.models import describes_model, model_source

GGUF_PART = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")  # as llama-gguf-split names them


class StoredAs(msgspec.Struct, frozen=True, array_like=True):
    """How a checkpoint holds one matrix."""

    weights: str  # by our name for the format if we have one: `int4_g128`, `q4_k`, `bf16`
    bits: float  # for each element, with the scales
    activations: str = ""  # the format that its inputs are cast to, if any

    @property
    def is_quantised(self) -> bool:
        return self.bits < 16

    def __str__(self) -> str:
        return f"{self.weights}/{self.activations}" if self.activations else self.weights


class Described(msgspec.Struct, frozen=True, kw_only=True):
    path: str  # an absolute folder or GGUF file
    digest: str  # of its contents
    method: str
    bytes: int
    formats: dict[str, StoredAs]  # by the original's parameter names
    kv_cache: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def is_gguf(self) -> bool:
        return self.method == "GGUF"

    @property
    def formats_text(self) -> str:
        """`210 at int4_g64, 2 at bf16; the KV cache at fp8`"""
        counts = Counter(each.weights for each in self.formats.values()).most_common()
        said = [", ".join(f"{count} at {name}" for name, count in counts)]
        if activations := sorted({each.activations for each in self.formats.values()} - {""}):
            said.append(f"activations at {' or '.join(activations)}")
        if self.kv_cache:
            said.append(f"the KV cache at {self.kv_cache}")
        return "; ".join(said)


def checkpoint_source(typed: str, workdir: str = "") -> str:
    """As an absolute folder or GGUF file, or a hub name."""
    path = user_path(typed.strip(), workdir)
    if path.is_file():
        with path.open("rb") as file:
            is_gguf = file.read(4) == b"GGUF" or path.suffix.lower() == ".gguf"
        if not is_gguf:
            raise InputError(f"{path} is no GGUF file: give one, or the folder of a checkpoint")
        return str(path)
    files = sorted({_first_part(each) for each in path.glob("*.gguf")})
    if files and not any(path.glob("*.safetensors")):
        if files[1:]:
            raise InputError(f"{path} holds {len(files)} GGUF files: give one of them")
        return files[0]
    if not path.exists() and (path.suffix.lower() == ".gguf" or path.parent.is_dir()):
        raise InputError(f"--checkpoint: no such file or folder: {path}")
    return model_source(typed, workdir)


def checkpoint_files(path: Path) -> list[Path]:
    """Those that decide what it computes."""
    if path.is_dir():
        files = (each for each in sorted(path.iterdir()) if each.is_file())
        return [
            f for f in files if describes_model(f.name) or f.suffix in (".safetensors", ".json")
        ]
    return sorted(each for each in path.parent.iterdir() if _first_part(each) == _first_part(path))


def _first_part(file: Path) -> str:
    """Of a split GGUF file. Any other is its own."""
    return GGUF_PART.sub(r"-00001-of-\1.gguf", str(file))


def checkpoint_digest(path: Path) -> str:
    """Of its contents, so a copy has the same."""
    files = checkpoint_files(path)
    names = [file.name for file in files] if path.is_dir() else []
    return cache.digest(names, list(map(_sha256, files)))


def _sha256(file: Path) -> str:
    """A file is read once, for as long as it stays untouched."""
    status = file.stat()
    key = cache.digest(str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if (digest := cache.load("file-digests", key, str)) is None:
        digest = file_digest(file)
        cache.store("file-digests", key, digest)
    return digest
