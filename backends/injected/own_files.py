"""Which files are the user's own, and which of them a process has loaded or read."""

from __future__ import annotations

import os
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_SYSTEM_FOLDERS = (("proc",), ("sys",), ("dev",), ("etc",))


class FilesRead:
    """The user's data files that are opened for reading, from now until a `with` block ends."""

    def __init__(self) -> None:
        self.files: set[str] = set()
        self._listening = True
        sys.addaudithook(self._note)  # which cannot be removed

    def __enter__(self) -> set[str]:
        return self.files

    def __exit__(self, *_error: object) -> None:
        self._listening = False

    def _note(self, event: str, details: tuple[Any, ...]) -> None:
        if event != "open" or not self._listening or isinstance(details[0], int):
            return
        with suppress(OSError, ValueError):  # the opening itself says what is wrong with a path
            path, reads = Path(os.fsdecode(details[0])).absolute(), not details[2] & os.O_WRONLY
            is_data = path.suffix not in (".py", ".pyc") and path.parts[1:2] not in _SYSTEM_FOLDERS
            if reads and is_data and is_own_file(str(path)) and path.is_file():
                self.files.add(str(path))


def is_own_file(file: str) -> bool:
    """Not one of Python's, nor of an installed package."""
    installed = "site-packages" in file or "dist-packages" in file
    return file.startswith(os.sep) and not (installed or file.startswith(_STANDARD_LIBRARY))


def own_files() -> list[str]:
    """Of the user's own modules that the process has loaded."""
    modules = [
        module
        for name, module in list(sys.modules.items())
        if not name.startswith(("mpconsole", "sitecustomize"))
    ]
    return sorted(filter(is_own_file, map(file_of, modules)))


def is_standard(function: Any) -> bool:
    file = function.__code__.co_filename
    return bool(file.startswith((_STANDARD_LIBRARY, "<frozen")) and "site-packages" not in file)


def file_of(module: Any) -> str:
    """Asks the module nothing, since a lazy one would import what it is asked for."""
    if not issubclass(type(module), ModuleType):
        return ""
    return str(object.__getattribute__(module, "__dict__").get("__file__") or "")
