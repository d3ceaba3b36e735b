"""What to measure on: the default text, or the user's file, folder or data set.

A corpus is streamed, so its size costs time and no memory.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache as remembered
from functools import cached_property
from itertools import chain, islice
from pathlib import Path

import msgspec

from mpconsole.core.devices.memory import host_bytes
from mpconsole.core.devices.remote.transfer import fingerprint
from mpconsole.core.errors import InputError, located
from mpconsole.core.files import cache
from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.files.reading import MIB, user_path
from mpconsole.core.files.walking import visible_files
from mpconsole.core.measure.text.chats import Chat, text_names
from mpconsole.core.measure.text.data_sets import HUB_CHARACTERS, HUB_NAME, hub_copy
from mpconsole.core.measure.text.files import NotText, TextFile
from mpconsole.core.measure.text.formats import (
    FORMATS,
    Format,
    format_of,
    records_of,
    sequences_of,
)
from mpconsole.core.measure.text.records import Document, RecordReader, UnclearRecord, named_fields
from mpconsole.core.measure.text.tally import Tally
from mpconsole.core.runs.intake import Unit

BETWEEN_DOCUMENTS = "\n\n"
# Are read of a corpus, each file having its share. More would take over some minutes.
MOST_CHARACTERS, MOST_DOCUMENTS = 1024 * MIB, 2_000_000

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm")
_TEXT_SUFFIXES = (".txt", ".md", ".rst")
_DESCRIPTIONS = ("readme", "license", "licence")  # of a data set, beside its files
# A record is held whole, and a chat then takes up to 20 bytes a character: under a tenth of memory.
_MEMORY_PER_CHARACTER = 256
_FEWEST_DOCUMENTS = 1000  # that a file's share may have, however small it is beside the others
_CHECKED_FIRST = 200  # documents
_MOST_HASHED_FILES, _MOST_HASHED_BYTES = 1000, 32 * MIB


class Openings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """See configs/openings.yaml."""

    requests: tuple[str, ...]
    prompts: tuple[str, ...]


@remembered
def openings() -> Openings:
    path = CONFIGS / "openings.yaml"
    return convert(read_yaml(path), Openings, path)


class More(str):
    """A further piece of the document before it. A file of plain text comes in such pieces."""


@dataclass(frozen=True)
class Corpus:
    name: str  # for messages
    paths: tuple[Path, ...]
    field: str = ""  # as --corpus-field
    memory: int | None = None  # as --memory
    is_folder: bool = False
    left_out: tuple[tuple[str, int], ...] = ()  # before any file is opened; see `Tally.skipped`

    @cached_property
    def images(self) -> list[Path]:
        return [path for path in self.paths if path.suffix.lower() in _IMAGE_SUFFIXES]

    @cached_property
    def size(self) -> int:
        """In bytes, as it is stored."""
        return sum(path.stat().st_size for path in self.paths)

    @property
    def documents(self) -> tuple[Document, ...]:
        """All at once, which only a small corpus allows."""
        documents: list[Document] = []
        for piece in self.stream():
            documents.append(f"{documents.pop()}{piece}" if isinstance(piece, More) else piece)
        return tuple(documents)

    def new_tally(self) -> Tally:
        return Tally(skipped=Counter(dict(self.left_out)))

    def stream(self, tally: Tally | None = None) -> Iterator[Document]:
        """Its documents in order. `tally` counts them, and is complete once they have ended."""
        return _Reading(self, tally or self.new_tally()).documents()


class _Reading:
    """One pass over a corpus."""

    def __init__(self, corpus: Corpus, tally: Tally) -> None:
        self._corpus, self._tally = corpus, tally
        self._records = RecordReader(corpus.field, tally)
        named = [path.lower() for _, path in named_fields(corpus.field)]
        self._columns = {*named, *(path.partition(".")[0] for path in named)} or text_names()
        self._passed_over: InputError | None = None  # why the first file was, if all are

    def documents(self) -> Iterator[Document]:
        corpus, tally = self._corpus, self._tally
        files = [(file, format, file.path.stat().st_size) for file, format in self._files()]
        stored = sum(size for _, _, size in files) or 1
        for file, format, size in files:
            characters = tally.characters + MOST_CHARACTERS * size / stored
            documents = tally.documents + max(_FEWEST_DOCUMENTS, MOST_DOCUMENTS * size / stored)
            tally.files += 1
            for document in self._of_file(file, format):
                tally.documents += not isinstance(document, More)
                tally.characters += len(str(document))
                tally.chats += isinstance(document, Chat)
                yield document
                if tally.characters > characters or tally.documents > documents:
                    tally.skipped["file end (the corpus is too large to read whole)"] += 1
                    break
        with located(corpus.name):
            self._records.check_named_fields()
        if not tally.records:
            skipped = f", and skipped {tally.intake('').skipped_text}" if +tally.skipped else ""
            raise self._passed_over or InputError(
                f"{corpus.name} is empty{skipped}: give a corpus with some text in it"
            )

    def _files(self) -> Iterator[tuple[TextFile, Format]]:
        """Of a folder, those that hold text."""
        corpus, skipped = self._corpus, self._tally.skipped
        max_record = (corpus.memory or host_bytes()) // _MEMORY_PER_CHARACTER
        files = [TextFile(path, max_record) for path in corpus.paths]
        is_data_set = corpus.is_folder and any(file.suffix in FORMATS for file in files)
        if corpus.images and len(corpus.images) == len(files):
            raise InputError(
                f"{corpus.name} holds only images, and the model reads text: give --corpus text"
            )
        for file in files:
            describes = file.path.name.lower().startswith(_DESCRIPTIONS)
            if is_data_set and describes and file.suffix not in FORMATS:
                skipped["file (a README or a licence)"] += 1
            elif file.suffix in _IMAGE_SUFFIXES:
                skipped["image"] += 1
            elif format := self._format(file):
                yield file, format

    def _format(self, file: TextFile) -> Format | None:
        try:
            format = format_of(file)
        except NotText as error:
            if not self._corpus.is_folder or file.suffix in _TEXT_SUFFIXES:
                raise
            self._pass_over(error, f"{file.suffix} file (not text)".lstrip())
            return None
        if format == "text" and self._corpus.field and self._corpus.is_folder:
            self._tally.skipped["plain file (without the --corpus-field)"] += 1
            return None
        return format

    def _of_file(self, file: TextFile, format: Format) -> Iterator[Document]:
        tally = self._tally
        unit: Unit = "sequence" if format == "fasta" else "record"
        if tally.records and tally.unit != unit:
            raise InputError(
                f"{self._corpus.name} holds both FASTA and other text, such as {file.path.name}: "
                "give a folder of one kind"
            )
        tally.unit = unit
        if format == "text":
            return self._plain_text(file)
        if format == "fasta":
            return chain.from_iterable(self._counted([each]) for each in sequences_of(file))
        return self._of_records(file, format)

    def _plain_text(self, file: TextFile) -> Iterator[str]:
        is_blank = True
        for number, piece in enumerate(file.pieces()):
            if is_blank and not piece.isspace():
                is_blank = False
                self._tally.records += 1
            yield More(piece) if number else piece
        if is_blank and self._corpus.is_folder:
            self._tally.skipped["empty file"] += 1

    def _of_records(self, file: TextFile, format: Format) -> Iterator[Document]:
        entries = records_of(file, format, self._columns, self._tally)
        for number, (place, record) in enumerate(entries):
            try:
                documents = self._records.documents(record)
            except RecursionError:
                raise InputError(f"{file.path}, {place}: nested too deeply") from None
            except UnclearRecord as unclear:
                error = InputError(f"{file.path}, {place}: {unclear}")
                # A JSON file of one object is a folder's metadata, such as dataset_info.json.
                may_be_metadata = self._corpus.is_folder and file.suffix == ".json"
                if not (may_be_metadata and number == 0 and next(entries, None) is None):
                    raise error from None
                self._tally.files -= 1
                self._pass_over(error, ".json file (with no known text field)")
                return
            yield from self._counted(documents)

    def _counted(self, documents: list[Document]) -> list[Document]:
        """Those of one record."""
        if any(str(document).strip() for document in documents):
            self._tally.records += 1
        elif documents:
            self._tally.skipped[f"empty {self._tally.unit}"] += 1
        return documents

    def _pass_over(self, error: InputError, what: str) -> None:
        self._passed_over = self._passed_over or error
        self._tally.skipped[what] += 1


def corpus_source(corpus: str, workdir: str = "") -> str:
    """What a person typed, as an absolute path or a data set's name. A path that exists wins."""
    path = user_path(corpus, workdir)
    # A folder of the owner's name makes it a mistyped path, of which the hub should not hear.
    return corpus if _could_be_on_the_hub(corpus) and not path.parent.exists() else str(path)


def _could_be_on_the_hub(corpus: str) -> bool:
    if not (named := HUB_NAME.fullmatch(corpus)):
        return False
    file = TextFile(Path(named[1]))
    return not (file.compression or file.suffix in (*FORMATS, *_TEXT_SUFFIXES))


def _is_on_the_hub(corpus: str) -> bool:
    return _could_be_on_the_hub(corpus) and not Path(corpus).exists()


def read_corpus(corpus: str, field: str = "", memory: int | None = None) -> Corpus:
    """The file, folder or data set that `corpus` names, or the default text if it is empty."""
    if not corpus:
        return Corpus("the default text", tuple(sorted((CONFIGS / "text").glob("*.txt"))))
    if _is_on_the_hub(corpus):
        copy, is_whole = hub_copy(corpus)
        rest = f"data set end (past its first {HUB_CHARACTERS // MIB} MiB)"
        return Corpus(corpus, (copy,), field, memory, left_out=() if is_whole else ((rest, 1),))
    path = user_path(corpus)
    if path.is_dir():
        files, hidden = visible_files(path)  # macOS leaves a ._NAME beside each
        if lost := next((file for file in files if not file.is_file()), None):
            raise InputError(f"cannot read {lost} (it leads to no file): remove it")
        left_out = (("hidden name", hidden),)
        return Corpus(str(path), tuple(files), field, memory, is_folder=True, left_out=left_out)
    if not path.exists():
        hint = "" if path.suffix else "; a data set of the hub goes by OWNER/NAME"
        raise InputError(f"cannot read {path}: No such file or directory{hint}")
    if not path.is_file():
        raise InputError(f"{path} is a pipe or a device, which cannot be read twice: save it first")
    return Corpus(str(path), (path,), field, memory)


def check_corpus(corpus: str, field: str = "", memory: int | None = None) -> None:
    """Of its start alone, so that it is quick."""
    if _is_on_the_hub(corpus):
        return
    found = read_corpus(corpus, field, memory)
    if not found.images:  # which may be all that the model reads
        for _ in islice(found.stream(), _CHECKED_FIRST):
            pass


def joined(documents: Iterable[Document]) -> Iterator[str]:
    """As one text, in pieces."""
    for number, document in enumerate(documents):
        if number and not isinstance(document, More):
            yield BETWEEN_DOCUMENTS
        yield str(document)


def read_verbatim(corpus: Corpus, characters: int, tally: Tally | None = None) -> str:
    """Its start with its byte-order mark, which tt-xla tokenises as part of the text."""
    first = TextFile(corpus.paths[0]) if corpus.paths else None
    text = "\ufeff" if first and first.suffix not in FORMATS and first.has_utf8_mark else ""
    for piece in joined(corpus.stream(tally)):
        if len(text := text + piece) >= characters:
            break
    return text[:characters]


def corpus_digest(corpus: str) -> str:
    """Names the content, wherever it lies. Suffixes count: they say how to read it.

    Where that would take long to read, names, sizes and times stand for it. A data set of the hub
    is fetched once, so its name does.
    """
    if _is_on_the_hub(corpus):
        return cache.digest(corpus)
    found = read_corpus(corpus)
    is_small = len(found.paths) <= _MOST_HASHED_FILES and found.size <= _MOST_HASHED_BYTES
    marks = []
    for path in found.paths:
        file, status = TextFile(path), path.stat()
        name = path.relative_to(found.name) if found.is_folder else file.suffix + file.compression
        content = fingerprint(path) if is_small else (status.st_size, status.st_mtime_ns)
        marks.append((os.fsencode(name), content))
    return cache.digest(marks)
