"""`--tasks`: the names that lm-eval is given, what each may lose, and local tasks' files."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import yaml

from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import YAML_SUFFIXES
from mpconsole.core.files.reading import read_bytes, read_text
from mpconsole.core.quantities import percentage
from mpconsole.core.search.spec import EvalSpec

# Files that may name further ones. lm-eval's own templates have no suffix.
_SOURCE_SUFFIXES = (*YAML_SUFFIXES, ".py", "")
_SOURCE_BYTES = 1 << 20  # a larger file is data


@dataclass(frozen=True)
class Selection:
    # By the name of a task, group or tag, or a glob of them. None where the user gave none.
    tolerances: dict[str, float | None]
    local_files: tuple[Path, ...]  # YAML files that lm-eval must know beside its own

    def stubs(self) -> dict[str, bytes]:
        """Files for one folder, which each include a local file.

        lm-eval takes only one --include_path, and cannot load a group from a path.
        """
        return {
            f"{number:06}.yaml": f"include: {json.dumps(str(path), ensure_ascii=False)}\n".encode()
            for number, path in enumerate(self.local_files)
        }

    def dependencies(self, workdir: str) -> list[Path]:
        """The local files, the Python beside them, and all that they name, at any remove."""
        folders = {path.parent for path in self.local_files}
        waiting = [*self.local_files, *(file for each in folders for file in each.glob("*.py"))]
        found: set[Path] = set()
        while waiting:
            path = waiting.pop().resolve()
            if path not in found and os.access(path, os.R_OK):
                found.add(path)
                if _is_source(path):
                    waiting += _named_files(path, Path(workdir))
        return sorted(found)

    def sources(self, workdir: str) -> list[Path]:
        """Those of the dependencies that may define a task."""
        return list(filter(_is_source, self.dependencies(workdir)))


def read_selection(spec: EvalSpec, include_path: str | None) -> Selection:
    tolerances: dict[str, float | None] = {}
    files: list[Path] = []
    for entry in filter(None, map(str.strip, (spec.tasks or "").split(","))):
        text, tolerance = _split_tolerance(entry)
        names = [text]
        if "/" in text or text.endswith(YAML_SUFFIXES):
            names, needed = _local_tasks(spec.path(text))
            files += needed
        for name in names:
            if name in tolerances:
                raise InputError(f"--tasks names {name} twice; keep one")
            tolerances[name] = tolerance
    if not tolerances:
        raise InputError("--tasks names no task")
    if include_path is not None:
        if not spec.path(include_path).is_dir():
            raise InputError(f"--include_path: no such folder: {spec.path(include_path)}")
        files += sorted(spec.path(include_path).rglob("*.yaml"))
    return Selection(tolerances, tuple(dict.fromkeys(files)))


def _split_tolerance(entry: str) -> tuple[str, float | None]:
    text, colon, tolerance = entry.rpartition(":")
    if not colon or "/" in tolerance or tolerance.endswith(YAML_SUFFIXES):
        return entry, None
    return text.strip(), percentage(tolerance, f"in --tasks, what {text} may lose")


def _local_tasks(path: Path) -> tuple[list[str], list[Path]]:
    """The names to run for a YAML file or a folder of them, and the files that those need."""
    if not path.exists():
        raise InputError(f"--tasks: no such file or folder: {path}")
    files = _yaml_files(path) if path.is_dir() else [path]
    definitions = [_definition(file) for file in files]
    members = {member for _, listed in definitions for member in listed}
    names = [name for name, _ in definitions if name and name not in members]
    if not names:
        raise InputError(f"--tasks: {path} defines no task: a task's YAML has `task: NAME`")
    if members:  # a group's tasks lie beside it, or further down
        files += _yaml_files(files[0].parent, "**/*")
    return list(dict.fromkeys(names)), files


def _yaml_files(folder: Path, glob: str = "*") -> list[Path]:
    found = (path for suffix in YAML_SUFFIXES for path in folder.glob(glob + suffix))
    return sorted(path for path in found if "/." not in f"/{path.relative_to(folder)}")


def _definition(file: Path) -> tuple[str | None, list[str]]:
    """The name of the task or group that a file defines, if any, and a group's members."""
    try:
        # This loader reads lm-eval's `!function` as plain text, and builds no objects.
        config = yaml.load(read_text(file), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{file}: not valid YAML ({' '.join(str(error).split())})") from None
    if not isinstance(config, dict):
        return None, []
    task = config.get("task")
    name, members = (config.get("group"), task) if isinstance(task, list) else (task, [])
    return name if isinstance(name, str) else None, list(_member_names(members))


def _member_names(members: object) -> Iterator[str]:
    """A member is a name, a task with settings of its own, or a further group."""
    if isinstance(members, str):
        yield members
    elif isinstance(members, dict):
        yield from _member_names([members.get("group"), members.get("task")])
    elif isinstance(members, list):
        for member in members:
            yield from _member_names(member)


def _is_source(path: Path) -> bool:
    return path.suffix in _SOURCE_SUFFIXES and path.stat().st_size <= _SOURCE_BYTES


def _named_files(source: Path, workdir: Path) -> Iterable[Path]:
    """Files that a word of the source may mean, as a path or as a module."""
    names = set()
    for word in set(re.findall(r"[\w./-]+", read_bytes(source).decode(errors="replace"))):
        names.add(word)
        parts = word.strip(".").split(".")
        for count in range(1, len(parts) + 1):
            module = "/".join(parts[:count])
            names |= {f"{module}.py", f"{module}/__init__.py"}
    paths = (folder / name for folder in {source.parent, workdir} for name in names)
    return filter(os.path.isfile, paths)  # unlike Path's, it does not raise on an overlong word
