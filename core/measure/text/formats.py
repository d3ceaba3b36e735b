"""One file of a corpus: which format it has, and its records or its sequences."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice, product
from typing import Literal

from mpconsole.core.errors import InputError
from mpconsole.core.measure.text.data_sets import arrow_rows, parquet_rows
from mpconsole.core.measure.text.files import PIECE, TextFile
from mpconsole.core.measure.text.json_records import Entry, json_records
from mpconsole.core.measure.text.tally import Tally

Format = Literal["text", "json", "csv", "fasta", "parquet", "arrow"]

FORMATS: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".fasta", ".fa", ".faa", ".fas", ".fna"), "fasta"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".arrow": "arrow",
}

# A list of objects; or an object with another on the next line, or with no end to its line.
_JSON_START = re.compile(r'\s*(\[\s*\{\s*"|\{\s*"[^"]*"\s*:.*(\}[ \t]*\n\s*\{|\s*\Z))')
_FASTA_START = re.compile(r"\s*>.*\n\s*[A-Za-z*-]{20,}[ \t]*\n")
_NOT_A_RESIDUE = re.compile(r"[^A-Z.-]")
_LONGEST_SEQUENCE = 1 << 20  # residues; a chromosome is taken in parts
_HEADER_WITHIN = 20  # lines
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # which no line has


def format_of(file: TextFile) -> Format:
    """By its suffix, or else by how it starts."""
    if file.suffix in FORMATS:
        return FORMATS[file.suffix]
    with file.opened() as opened:
        start = opened.read(PIECE)
    if _JSON_START.match(start):
        return "json"
    return "fasta" if _FASTA_START.match(file.checked(start, 1)) else "text"


def records_of(
    file: TextFile, format: Format, columns: Collection[str], tally: Tally
) -> Iterator[Entry]:
    """A table's header is the first line that has one of `columns`."""
    if format == "json":
        return json_records(file, tally)
    if format == "csv":
        return _rows(file, columns)
    rows = parquet_rows(file.path) if format == "parquet" else arrow_rows(file.path)
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def sequences_of(file: TextFile) -> Iterator[str]:
    residues: io.StringIO | None = None
    for number, line in enumerate(map(str.strip, file.lines()), 1):
        is_name = line.startswith(">")
        if residues is not None and (is_name or residues.tell() > _LONGEST_SEQUENCE):
            yield residues.getvalue()
            residues = io.StringIO()
        if is_name:
            residues = io.StringIO()
        elif line and not line.startswith((";", "#")):
            letters = "".join(line.split()).upper().rstrip("*")
            if residues is None:
                raise InputError(f"{file.path}, line {number}: FASTA starts with a >NAME line")
            if wrong := _NOT_A_RESIDUE.search(letters):
                raise InputError(
                    f"{file.path}, line {number}: {wrong[0]!r} is not a residue's letter"
                )
            residues.write(letters)
    if residues is not None:
        yield residues.getvalue()


def _rows(file: TextFile, columns: Collection[str]) -> Iterator[Entry]:
    lines = file.lines()
    first = list(islice(lines, _HEADER_WITHIN))
    if not any(map(str.strip, first)):
        return
    start, delimiter = _header_line(first, columns)
    csv.field_size_limit(file.max_record)
    reader = csv.reader(
        chain(first[start:], lines),
        # The one column of a table may hold commas that nobody has put in quotes.
        delimiter=delimiter if delimiter in first[start] else _NO_DELIMITER,
        skipinitialspace=f"{delimiter} " in first[start],
        strict=True,  # or a quote that is never closed would take the rest of the file
    )
    line = start + 1
    try:
        header = _names(next(reader), file)
        line = start + reader.line_num + 1
        for cells in reader:
            place, line = f"line {line}", start + reader.line_num + 1
            if any(map(str.strip, cells[len(header) :])):
                raise InputError(
                    f"{file.path}, {place}: more cells than the header has; "
                    f"put quotes around a text that holds {delimiter!r}"
                )
            # Files that were joined repeat their header.
            if any(map(str.strip, cells)) and list(map(str.strip, cells)) != header:
                yield place, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise InputError(
            f"{file.path}, line {line}: not a valid table ({error}); a cell with a quote in it "
            "stands in quotes, and has that one doubled"
        ) from None


def _header_line(lines: list[str], columns: Collection[str]) -> tuple[int, str]:
    """With its delimiter. Where no line has such a column, the first, so that it can be listed."""
    for (start, line), mark in product(enumerate(lines), _DELIMITERS):
        if any(cell.strip(' "\t\n\xa0').lower() in columns for cell in line.split(mark)):
            return start, max((mark, *_DELIMITERS), key=line.count)
    start = next(at for at, line in enumerate(lines) if line.strip())
    return start, max(_DELIMITERS, key=lines[start].count)


def _names(cells: list[str], file: TextFile) -> list[str]:
    header = [cell.strip() for cell in cells]
    lowered = [name.lower() for name in header if name]
    if twice := next((name for name in lowered if lowered.count(name) > 1), None):
        raise InputError(f"{file.path} has two columns named {twice}; keep one")
    return header
