"""Choosing a sweep: one that ships, one near the working folder, or any path."""

from collections.abc import Callable
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

from mpconsole.core.bench.spec import shipped_sweeps
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import MAX_YAML_BYTES
from mpconsole.core.files.reading import read_text
from mpconsole.tui.console import look
from mpconsole.tui.console.dialogs.picker import Picker
from mpconsole.tui.console.widgets.columns import Column

Choice = tuple[str, str]  # what `--config` takes, and a description

_MOST_FILES = 500
_COLUMNS: list[Column[Choice]] = [
    Column("", lambda choice: choice[0]),
    Column("", lambda choice: choice[1], style=look.MUTED, flexible=True),
]


def find_sweeps() -> list[Choice]:
    """Reads files, so it is for a background thread."""
    shipped = shipped_sweeps().items()
    choices = [(name, _description(read_text(path))) for name, path in shipped]
    nearby = chain.from_iterable(Path().glob(f"{'*/' * depth}*.y*ml") for depth in range(3))
    for path in sorted(islice(nearby, _MOST_FILES)):
        with suppress(InputError):
            if "benchmark_name" in (text := read_text(path, MAX_YAML_BYTES)):
                choices.append((str(path), _description(text)))
    return choices


def sweep_picker(choices: list[Choice], choose: Callable[[str], object]) -> Picker[Choice]:
    return Picker(
        "sweep",
        _COLUMNS,
        choices,
        lambda choice: choose(choice[0]),
        typed=lambda text: (text, "this path"),
        placeholder="type to narrow the list, or a path",
    )


def _description(text: str) -> str:
    first = text.partition("\n")[0]
    return first.lstrip("# ") if first.startswith("#") else ""
