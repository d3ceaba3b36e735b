"""What to measure on: the default text, the user's text, JSONL or FASTA, or a folder of images."""

import bz2
import codecs
import hashlib
import io
import os
import re
from functools import cache as remembered
from pathlib import Path

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.files.documents import convert, parse_json, read_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.files.reading import (
    MAX_TEXT_BYTES,
    MIB,
    decode,
    read_bytes,
    read_text,
    user_path,
)

_JSONL_SUFFIXES = (".jsonl", ".ndjson")
_FASTA_SUFFIXES = (".fasta", ".fa", ".faa", ".fas", ".fna")
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm")
_JSONL_START = re.compile(r'\s*\{\s*".*\}[ \t]*\n\s*\{')
_LIST_START = re.compile(r"\s*\[[ \t]*\n")
_FASTA_START = re.compile(r"\s*>.*\n\s*[A-Za-z*-]{20,}[ \t]*\n")
_BZIP2_START = re.compile(rb"BZh[1-9]1AY&SY")
_NOT_A_RESIDUE = re.compile(r"[^A-Z.-]")
_TEXT_FIELDS = (
    "text",
    "content",
    "messages",
    "conversations",
    "conversation",
    "prompt",
    "instruction",
    "sequence",
    "value",
)
# Alpaca's, and Dolly's names for the same.
_INSTRUCTION_FIELDS = {
    "system": ("system",),
    "user": ("instruction", "input", "context"),
    "assistant": ("output", "response"),
}
# ShareGPT's names for who speaks.
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "model": "assistant",
}


class Chat(msgspec.Struct, frozen=True):
    turns: tuple[tuple[str, str], ...]  # each a role and what it says

    def __str__(self) -> str:
        """For a model that has no chat template."""
        return "\n".join(content for _, content in self.turns if content)


class Corpus(msgspec.Struct, frozen=True):
    name: str  # for messages
    documents: tuple[str | Chat, ...]
    # From FASTA or images: no window may span two of them, and their model reads no prose.
    sequences: bool = False
    images: tuple[str, ...] = ()  # their files, in place of documents


class Openings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """See configs/openings.yaml."""

    requests: tuple[str, ...]
    prompts: tuple[str, ...]


@remembered
def openings() -> Openings:
    path = CONFIGS / "openings.yaml"
    return convert(read_yaml(path), Openings, path)


def read_corpus(corpus: str) -> Corpus:
    """The file or folder at `corpus`, or the default text if that is empty."""
    if not corpus:
        return Corpus("the default text", tuple(read_text(path) for path in _files(corpus)))
    path = user_path(corpus)
    if path.is_dir():
        return Corpus(str(path), (), sequences=True, images=tuple(map(str, _images(path))))
    text = decode(_unpacked(path), path)
    suffix = _suffix(path)
    if not text.strip():
        raise InputError(f"{path} is empty: give a corpus with some text in it")
    if suffix in _FASTA_SUFFIXES or _FASTA_START.match(text):
        return Corpus(str(path), _sequences(text, path), sequences=True)
    is_list = _LIST_START.match(text)
    if _JSONL_START.match(text) or (suffix in _JSONL_SUFFIXES and not is_list):
        return Corpus(str(path), _records(text, path))
    if suffix in (".json", *_JSONL_SUFFIXES):
        records = convert(parse_json(text, path), list[object], path)
        items = (_document(record, f"{path}, item {n}") for n, record in enumerate(records, 1))
        return Corpus(str(path), tuple(items))
    return Corpus(str(path), (text,))


def check_corpus(corpus: str, field: str = "") -> None:
    read_corpus(corpus)


def is_prose(corpus: str) -> bool:
    return not read_corpus(corpus).sequences


def read_verbatim(corpus: str) -> str:
    """All of a corpus with its byte-order mark, which tt-xla tokenises as part of the text."""
    text = "\n\n".join(map(str, read_corpus(corpus).documents))
    is_marked = corpus and _unpacked(user_path(corpus)).startswith(codecs.BOM_UTF8)
    return "\ufeff" + text if is_marked else text


def corpus_digest(corpus: str) -> str:
    """Names the content, wherever the file lies. The suffix counts: it says how to read it.

    Images can be too many to read, so their names, sizes and times stand for them.
    """
    if corpus and (folder := user_path(corpus)).is_dir():
        found = ((os.fsencode(p.relative_to(folder)), p.stat()) for p in _images(folder))
        return cache.digest([(name, s.st_size, s.st_mtime_ns) for name, s in found])
    digest = hashlib.sha256()
    for path in _files(corpus):
        digest.update(_suffix(path).encode())
        digest.update(read_bytes(path))
    return digest.hexdigest()


def _images(folder: Path) -> list[Path]:
    """At any depth, less hidden files and folders: macOS leaves a ._NAME.jpg beside each."""
    found = []
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        names = (n for n in files if n.lower().endswith(_IMAGE_SUFFIXES) and n[0] != ".")
        found += [Path(parent, name) for name in names]
    if not found:
        raise InputError(
            f"{folder} is a folder with no images: give a file of text, or for a classifier a "
            "folder of JPEG, PNG or the like"
        )
    if lost := next((path for path in found if not path.is_file()), None):
        raise InputError(f"cannot read the image {lost} (it leads to no file): remove it")
    return sorted(found)


def _files(corpus: str) -> list[Path]:
    return [user_path(corpus)] if corpus else sorted((CONFIGS / "text").glob("*.txt"))


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".bz2")).suffix


def _unpacked(path: Path) -> bytes:
    data = read_bytes(path)
    if not _BZIP2_START.match(data):
        return data
    try:
        with bz2.open(io.BytesIO(data)) as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except (OSError, EOFError):
        raise InputError(f"{path} is a damaged or incomplete bzip2 file") from None
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{path} unpacks to more than the limit of {MAX_TEXT_BYTES // MIB} MiB")
    return data


def _sequences(text: str, path: Path) -> tuple[str, ...]:
    records: list[list[str]] = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if line.startswith(">"):
            records.append([])
        elif line and not line.startswith((";", "#")):
            residues = "".join(line.split()).upper().rstrip("*")
            if not records:
                raise InputError(f"{path}, line {number}: FASTA starts with a >NAME line")
            if wrong := _NOT_A_RESIDUE.search(residues):
                raise InputError(f"{path}, line {number}: {wrong[0]!r} is not a residue's letter")
            records[-1].append(residues)
    return tuple("".join(lines) for lines in records)


def _records(text: str, path: Path) -> tuple[str | Chat, ...]:
    documents = []
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                record = parse_json(line, place)
            except InputError as error:
                raise InputError(str(error).replace(f"{place}, line 1,", f"{place},")) from None
            documents.append(_document(record, place))
    return tuple(documents)


def _document(record: object, place: str) -> str | Chat:
    """A string; an object's text field; or a chat, as OpenAI, ShareGPT or Alpaca writes one."""
    if record is None or isinstance(record, str):
        # JSON can hold half a surrogate pair.
        return (record or "").encode(errors="replace").decode()
    if isinstance(record, list) and all(isinstance(part, dict) for part in record):
        turns = tuple((_role(part), str(_document(part, place))) for part in record)
        return Chat(turns) if all(role for role, _ in turns) else str(Chat(turns))
    fields = _fields(record)
    # A table that is saved as JSON has every column in every record.
    field = next((field for field in _TEXT_FIELDS if fields.get(field) not in (None, "")), None)
    if field == "instruction":
        return _instructed(fields, place)
    if field:
        document, system = _document(fields[field], place), fields.get("system")
        if isinstance(document, Chat) and system and isinstance(system, str):
            return Chat((("system", str(_document(system, place))), *document.turns))
        return document
    if not fields.keys().isdisjoint(_TEXT_FIELDS):
        return ""
    if str(fields.get("type")).startswith(("image", "audio", "video")) or "tool_calls" in fields:
        return ""
    raise InputError(f"{place}: expected an object with text in one of {', '.join(_TEXT_FIELDS)}")


def _instructed(fields: dict[str, object], place: str) -> Chat:
    turns = []
    for role, names in _INSTRUCTION_FIELDS.items():
        values = (str(v) if isinstance(v, int | float) else v for v in map(fields.get, names))
        if texts := [text for value in values if (text := str(_document(value, place)))]:
            turns.append((role, "\n\n".join(texts)))
    return Chat(tuple(turns))


def _role(message: object) -> str:
    fields = _fields(message)
    role = str(fields.get("role") or fields.get("from") or "").strip().lower()
    return _ROLES.get(role, role)


def _fields(record: object) -> dict[str, object]:
    pairs = record.items() if isinstance(record, dict) else ()
    return {key.strip().lower(): value for key, value in pairs}
