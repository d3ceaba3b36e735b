"""CSV and TSV: read as spreadsheets save them, and written so that they are safe to open in one."""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import MAX_TEXT_BYTES, MIB, decode, read_bytes

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")

_TIME_COLUMNS = ("ms", "time_ms", "latency_ms", "median_ms")
_HEADER_WITHIN = 20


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
    text = decode(_inflated(read_bytes(path), path), path)
    for start, line in enumerate(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]):
        delimiter = max(",;\t|", key=line.count)
        if delimiter in line and any(is_time(cell.strip(' "')) for cell in line.split(delimiter)):
            body = io.StringIO(text.split("\n", start)[-1])
            reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True)
            try:
                for row in reader:
                    if any(cells := [cell.strip() for cell in row]):
                        yield start + reader.line_num, cells
            except csv.Error as error:
                raise InputError(f"{path}, line {start + reader.line_num}: {error}") from None
            return
    raise InputError(f"{path} is not a CSV of timings: it needs a header with an `ms` column")


def _inflated(data: bytes, path: Path) -> bytes:
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise InputError(f"{path} is a damaged gzip file") from None
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{path} unpacks to more than the limit of {MAX_TEXT_BYTES // MIB} MiB")
    return data


def is_time(name: str) -> bool:
    return re.sub(r"\W+", "_", name.lower()).strip("_") in _TIME_COLUMNS
