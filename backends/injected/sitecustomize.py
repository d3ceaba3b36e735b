"""Python runs this at start-up. It has the package beside it patch modules as they are imported."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

_HERE = Path(__file__).resolve().parent


class _PatchOnImport:
    """Importing them here would be too early: a program may first set variables that they read."""

    def __init__(self, patches: dict[str, Callable[[Any], None]]) -> None:
        self._patches = patches
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._patches or name in self._finding:
            return None
        self._finding.add(name)
        try:  # other finders may want to patch it too
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path)
            spec: Any = next(filter(None, specs), None)
        finally:
            self._finding.remove(name)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                self._patches[name](module)

            spec.loader.exec_module = execute_and_patch
        return spec  # type: ignore[no-any-return]


def _run_the_one_we_hide() -> None:
    ours = [at for at, folder in enumerate(sys.path) if Path(folder).resolve() == _HERE]
    spec = PathFinder.find_spec("sitecustomize", sys.path[ours[-1] + 1 :])
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    for package in _HERE.glob("mpconsole_*"):
        sys.meta_path.insert(0, _PatchOnImport(importlib.import_module(package.name).PATCHES))
    _run_the_one_we_hide()
