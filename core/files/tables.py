"""CSV and TSV: read as spreadsheets save them, and written so that they are safe to open in one."""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import MAX_TEXT_BYTES, MIB, decode, read_bytes

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")

_TIME_COLUMNS = ("ms", "time_ms", "latency_ms", "median_ms")
_HEADER_WITHIN = 20  # lines


def table_text(rows: Iterable[Sequence[object]], delimiter: str = ",") -> str:
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows([_inert(cell) for cell in row] for row in rows)
    return text.getvalue()


def _inert(cell: object) -> object:
    if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def timing_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The header and all that follows it, with line numbers, and without blank rows."""
    lines = io.StringIO(decode(_unzipped(path), path)).readlines()
    start, delimiter = _header(lines, path)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield start + reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}: {error}") from None


def _header(lines: list[str], path: Path) -> tuple[int, str]:
    """The first line with a column of times, and the delimiter that sets that column off.

    `csv.Sniffer` takes the tab in a padded `m,\\tms` for the delimiter, and fails under a title.
    """
    for (place, line), delimiter in product(enumerate(lines[:_HEADER_WITHIN]), ",;\t|"):
        if delimiter in line and any(map(is_time, line.split(delimiter))):
            return place, delimiter
    raise InputError(f"{path} is not a CSV of timings: it needs a header with an `ms` column")


def _unzipped(path: Path) -> bytes:
    data = read_bytes(path)
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
        try:
            data = file.read(MAX_TEXT_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            plain = isinstance(error, gzip.BadGzipFile) and file.mtime is None
            if not plain:
                raise InputError(f"{path} is a damaged gzip file") from None
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{path} unpacks to more than the limit of {MAX_TEXT_BYTES // MIB} MiB")
    return data


def is_time(name: str) -> bool:
    return re.sub(r"\W+", "_", name.lower()).strip("_") in _TIME_COLUMNS
