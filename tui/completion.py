"""What a half-typed path, pytest id or command may become, for the console and for shells."""

import ast
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import read_text

Completer = Callable[[str], list[str]]

_PATH_METAVARS = ("PATH", "FILE", "FOLDER", "TABLE", "PROGRAM")


def completer_for(metavar: str) -> Completer | None:
    if any(word in metavar for word in _PATH_METAVARS):
        return paths
    return {"TEST": pytest_ids, "COMMAND": commands}.get(metavar)


def shared_start(texts: Iterable[str]) -> str:
    alike = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in alike)


def paths(typed: str) -> list[str]:
    """A folder ends in a slash. Hidden names are left out until their dot is typed."""
    folder, slash, start = typed.rpartition("/")
    hidden = ("__pycache__",) if start.startswith(".") else (".", "__pycache__")
    with suppress(OSError, RuntimeError, ValueError):
        with os.scandir(Path(folder + slash).expanduser()) as entries:
            found = [e for e in entries if e.name.startswith(start)]
        shown = (entry for entry in found if not entry.name.startswith(hidden))
        return sorted(folder + slash + entry.name + "/" * entry.is_dir() for entry in shown)
    return []


def commands(typed: str) -> list[str]:
    before, space, word = typed.rpartition(" ")
    return [before + space + path for path in paths(word)]


def pytest_ids(typed: str) -> list[str]:
    """Read from the source, since collecting a device's tests may open the device."""
    file = typed.partition("::")[0].rstrip(":")
    with suppress(InputError, OSError, RuntimeError, SyntaxError, ValueError):
        if file.endswith(".py") and (path := Path(file).expanduser()).is_file():
            ids = _tests(ast.parse(read_text(path)).body, file)
            return [id for id in dict.fromkeys(ids) if id.startswith(typed)]
    return [path for path in paths(typed) if path.endswith(("/", ".py"))]


def _tests(body: list[ast.stmt], within: str) -> Iterator[str]:
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _tests(node.body, f"{within}::{node.name}")
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name[:4] == "test":
            yield f"{within}::{node.name}"
