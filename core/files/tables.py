"""CSV and TSV: read as spreadsheets save them, and written so that they are safe to open in one."""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product, zip_longest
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
    def is_header(cells: list[str]) -> bool:
        return len(cells) > 1 and any(map(is_time, cells))

    return _rows(path, is_header, "timings: it needs a header with an `ms` column")


def parameter_rows(path: Path) -> tuple[tuple[str, ...], ...]:
    """A header of names, in lower case, and then at least one row."""

    def is_header(cells: list[str]) -> bool:
        names = [name for cell in cells if (name := cell.strip(' "\t\n\xa0'))]
        return bool(names) and all(map(str.isidentifier, names))

    (_, header), *rows = _rows(path, is_header, "parameters: it needs a header such as m,k,n")
    names = [name.lower() for name in header]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"{path} has two columns named {twice}; keep one")
    for line, cells in rows:
        if any(cell and not name for name, cell in zip_longest(names, cells)):
            raise InputError(f"{path}, line {line}: a value stands in no column of the header")
    if not rows:
        raise InputError(f"{path} has a header, and no rows")
    return (tuple(names), *(tuple(cells) for _, cells in rows))


def _rows(
    path: Path, is_header: Callable[[list[str]], bool], what: str
) -> Iterator[tuple[int, list[str]]]:
    """The header and all that follows it, with line numbers, and without blank rows.

    The header also tells the delimiter. `csv.Sniffer` takes the tab in a padded `m,\\tms` for it,
    and fails under a title.
    """
    lines = io.StringIO(decode(_unzipped(path), path)).readlines()
    places = product(enumerate(lines[:_HEADER_WITHIN]), ",;\t|")
    headers = ((at, mark) for (at, line), mark in places if is_header(line.split(mark)))
    start, delimiter = next(headers, (0, ""))
    if not delimiter:
        raise InputError(f"{path} is not a CSV of {what}")
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield start + reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {start + reader.line_num}: {error}") from None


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
