"""Folders that, first on `PYTHONPATH`, put one module of `backends.injected` into any Python."""

import os

from mpconsole.core.files.home import CONFIGS

SOURCES = CONFIGS.parent / "backends" / "injected"
# A module that takes over Triton's autotuner needs these beside it.
AUTOTUNER_HELPERS = ("autotuner", "bytecode", "card", "digests", "own_files")


def injected_files(module: str, *helpers: str) -> dict[str, bytes]:
    """By their paths in the folder. Each module gets a package of its own, so several can mix."""
    package = f"mpconsole_{module}"
    sources = {"sitecustomize.py": "sitecustomize", f"{package}/__init__.py": module}
    sources |= {f"{package}/{helper}.py": helper for helper in helpers}
    return {path: (SOURCES / f"{name}.py").read_bytes() for path, name in sources.items()}


def first_on_path(folder: str, inherited: str | None) -> str:
    return os.pathsep.join(filter(None, [folder, inherited]))
