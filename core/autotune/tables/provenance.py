"""Where a table's entries come from, in a file beside it that its readers' globs do not match."""

import re
from collections.abc import Collection
from pathlib import Path

import msgspec

from mpconsole.core.autotune.plan import Origin
from mpconsole.core.files.documents import convert, read_json


class Source(msgspec.Struct, frozen=True):
    origin: Origin
    run: str
    date: str
    entries: list[str]


def provenance_path(table: Path) -> Path:
    return table.with_name(f"about.{table.name}.provenance")


def read_sources(table: Path, entries: Collection[str]) -> list[Source]:
    """Those of the entries that the table still holds."""
    path = provenance_path(table)
    sources = convert(read_json(path), list[Source], path) if entries and path.is_file() else []
    return restricted(sources, entries)


def restricted(sources: list[Source], entries: Collection[str]) -> list[Source]:
    trimmed = (
        msgspec.structs.replace(
            source, entries=[name for name in source.entries if name in entries]
        )
        for source in sources
    )
    return [source for source in trimmed if source.entries]


def sources_text(sources: list[Source]) -> str:
    return msgspec.json.format(msgspec.json.encode(sources)).decode() + "\n"


def named_device(table: Path) -> str:
    """vLLM puts the device in the file's name."""
    found = re.search(r"device_name=([^,]+)", table.stem)
    return found[1].replace("_", " ") if found else ""
