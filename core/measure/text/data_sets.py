"""What the `datasets` extra reads: Parquet, Arrow, zstd, and the data sets of the hub.

Files are streamed by Arrow, which comes with `datasets`. That library's own loaders would hold a
whole row group, and refuse JSON lines whose fields differ.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.files.reading import MIB
from mpconsole.core.files.writing import replacing

# OWNER/NAME, OWNER/NAME:CONFIG or OWNER/NAME:CONFIG:SPLIT
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([^:]*))?(?::([^:]+))?", re.ASCII)
HUB_CHARACTERS = 64 * MIB  # are fetched of one data set

_HUB_SHARDS = 8  # among which those are shared, since a data set may be sorted
_BATCH_ROWS = 16


def _library(name: str, what: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise InputError(
            f"{what}, which needs the datasets extra: pip install 'mpconsole[datasets]', "
            "or save it as JSONL"
        ) from None


def open_zstd(path: Path) -> IO[bytes]:
    arrow = _library("pyarrow", f"{path} is compressed with zstd")
    stream: IO[bytes] = arrow.input_stream(path, compression="zstd")
    return stream


def parquet_rows(path: Path) -> Iterator[object]:
    parquet = _library("pyarrow.parquet", f"{path} is a Parquet file")
    with (
        _as_table(path, "Parquet"),
        parquet.ParquetFile(path, buffer_size=MIB, pre_buffer=False) as file,
    ):
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            yield from map(_plain, batch.to_pylist())


def arrow_rows(path: Path) -> Iterator[object]:
    """As `save_to_disk` writes them."""
    arrow = _library("pyarrow", f"{path} is an Arrow file")
    with _as_table(path, "Arrow"), arrow.memory_map(str(path)) as file:
        for batch in arrow.ipc.open_stream(file):
            for start in range(0, len(batch), _BATCH_ROWS):
                yield from map(_plain, batch.slice(start, _BATCH_ROWS).to_pylist())


@contextmanager
def _as_table(path: Path, format: str) -> Iterator[None]:
    try:
        yield
    except (OSError, import_module("pyarrow").ArrowException):
        raise InputError(f"{path} is a damaged or incomplete {format} file") from None


def _plain(value: object) -> object:
    """As JSON would have it. Arrow gives every object each key that any of them has."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, bytes):  # some writers do not mark their strings
        try:
            return value.decode()
        except UnicodeDecodeError:
            return None
    return value if value is None or isinstance(value, str | int | float) else str(value)


def hub_copy(name: str) -> tuple[Path, bool]:
    """Its first records as JSON lines, and whether they are all. Fetched once, and then kept."""
    key = cache.digest(name)
    path, is_whole = cache.entry("data-sets", key, ".jsonl"), cache.load("data-sets", key, bool)
    if is_whole is None or not path.is_file():
        with replacing(path) as temporary, temporary.open("w", encoding="utf-8") as file:
            is_whole = _fetch(name, file)
        cache.store("data-sets", key, is_whole)
    return path, is_whole


def _fetch(name: str, file: IO[str]) -> bool:
    datasets = _library("datasets", f"there is no file {name}, so it names a data set of the hub")
    datasets.disable_progress_bars()
    is_whole, room = True, HUB_CHARACTERS
    try:
        rows = _split(datasets, name).decode(False)  # images stay bytes
        shards = min(rows.num_shards, _HUB_SHARDS)
        for index in range(shards):
            left_for_others = room - room // (shards - index)
            for row in rows.shard(shards, index):
                if room <= left_for_others:
                    is_whole = False
                    break
                room -= file.write(json.dumps(_plain(row)) + "\n")
    except InputError:
        raise
    except Exception as error:  # it lets through those of HTTP, of Arrow and of its file systems
        # Up to any address, which can be a signed one.
        cause = " ".join(str(error).split()).partition("http")[0][:300] or type(error).__name__
        raise InputError(
            f"there is no file {name}, and no such data set can be read from the hub: {cause}"
        ) from None
    return is_whole


def _split(datasets: Any, name: str) -> Any:
    match = HUB_NAME.fullmatch(name)
    assert match
    repository, config, split = match.groups()
    splits = datasets.load_dataset(repository, config or None, streaming=True)
    split = split or (next(iter(splits)) if len(splits) == 1 else "train")
    if split not in splits:
        raise InputError(
            f"the data set {repository} has no split {split}: "
            f"give {repository}:{config or ''}:SPLIT, with one of {', '.join(splits)}"
        )
    return splits[split]
