"""The files that a run reads, and the check that nothing is written over one.

They are found from a spec's values, so a new setting that names a file is covered unasked.
"""

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.files.home import home, named_files
from mpconsole.core.files.walking import EXPERIMENTS
from mpconsole.core.files.writing import is_stream, write_atomically
from mpconsole.core.runs.folder import RunFolder
from mpconsole.core.runs.replaced import was_written
from mpconsole.core.runs.settings import Setting, settings_of
from mpconsole.core.runs.spec import RunSpec

_SCRIPT_SUFFIXES = (".py", ".sh", ".bash")
_NAMED_FILES = {"policy": "policies", "rules": "policies", "target": "targets"}
_OUR_FOLDERS = ("runs", "cache")
_HUB_REPOSITORY = re.compile(r"(models|datasets)--.+")


@dataclass(frozen=True)
class Input:
    path: Path
    role: str  # for people, and to tell one from another: `--corpus`, `the spec file`

    def holds(self, path: Path) -> bool:
        """Whether a write to `path` would change this input, by whatever links it is reached."""
        if _same(path, self.path):
            return True
        if not os.path.isdir(self.path):  # noqa: PTH112
            return False
        file, folder = path.resolve(), self.path.resolve()
        is_inside = file.is_relative_to(folder)
        if is_inside and EXPERIMENTS.name in file.relative_to(folder).parts:
            return False
        if is_inside and self.role == "--corpus":  # a new file there would be read as text too
            return True
        if not path.is_file() or was_written(path):  # a result may lie beside a model's files
            return False
        return is_inside or any(_same(path, each) for each in self.path.rglob("*"))


def named_inputs(spec: RunSpec) -> list[Input]:
    """The files and folders that a spec's settings name, and the scripts of its commands."""
    inputs = [
        Input(path, setting.flag)
        for setting in settings_of(type(spec)).values()
        if setting.name not in (*spec.destinations, "workdir")
        for text in _texts(getattr(spec, setting.name))
        for path in _named_by(spec, setting, text)
    ]
    # A table is extended, not replaced, so it may also be the one that a tuning starts from.
    tables = [spec.path(table) for table in _texts(getattr(spec, "table", None))]
    return [each for each in inputs if each.role != "--start-from" or each.path not in tables]


def named_destinations(spec: RunSpec) -> list[Path]:
    values = (getattr(spec, name, None) for name in spec.destinations)
    return [spec.path(text) for value in values for text in _texts(value)]


def command_files(spec: RunSpec, command: str) -> list[Path]:
    """All files that a command names, also in a `--flag=FILE`, after `-m`, or for `sh -c`."""
    words = re.split(r"""[\s"'=;&|<>(),]+|::""", command)
    with suppress(ValueError):  # the run's own check names an unclosed quote
        words += shlex.split(command)
    words += [f"{name.replace('.', '/')}.py" for name in re.findall(r"\s-m\s+([\w.]+)", command)]
    return list(filter(os.path.isfile, map(spec.path, dict.fromkeys(words))))


def never_lent(inputs: Iterable[Input]) -> list[Input]:
    """Those that a trial's config must not stand in for, even for a while.

    An eval's own config may be the very file that its test reads, and it is put back.
    """
    return [each for each in inputs if each.role != "--config"]


def check_destination(path: Path, inputs: Sequence[Input]) -> None:
    """Refuse to write a file or a folder that is an input, or that another program looks after."""
    if is_stream(path):
        return
    for each in inputs:
        if each.holds(path):
            place = "it is" if _same(path, each.path) else f"it is part of {each.path},"
            raise InputError(f"cannot write {path}: {place} an input ({each.role}); name another")
    for folder in path.resolve().parents:
        if _HUB_REPOSITORY.fullmatch(folder.name) and (folder / "snapshots").is_dir():
            raise InputError(f"cannot write {path}: it is in the Hugging Face cache; name another")


def check_destinations(paths: Sequence[Path], inputs: Sequence[Input]) -> None:
    """For the paths that a person chose. No two may be one file, nor any where we delete."""
    taken: set[Path] = set()
    for path in paths:
        check_destination(path, inputs)
        if any(path.resolve().is_relative_to((home() / own).resolve()) for own in _OUR_FOLDERS):
            raise InputError(f"cannot write {path}: that folder is mpconsole's own; name another")
        if path.resolve() in taken and not is_stream(path):
            raise InputError(f"{path} would be written twice: give one output another path")
        taken.add(path.resolve())


def store_inputs(folder: RunFolder, inputs: Iterable[Input]) -> None:
    """So that all which is later written for the run, its exports too, is checked against them."""
    write_atomically(folder.inputs, json.dumps([[str(each.path), each.role] for each in inputs]))


def stored_inputs(folder: RunFolder) -> list[Input]:
    try:
        return [Input(Path(path), role) for path, role in json.loads(folder.inputs.read_bytes())]
    except FileNotFoundError:
        return []


def _named_by(spec: RunSpec, setting: Setting, text: str) -> Iterator[Path]:
    if setting.about.metavar == "COMMAND":
        # Its other files may be just where the program expects our config or our table.
        program = [spec.path(word) for word in text.split()[:1]]
        files = command_files(spec, text)
        yield from (file for file in files if file.suffix in _SCRIPT_SUFFIXES or file in program)
        return
    if setting.name in _NAMED_FILES and (
        named := named_files(_NAMED_FILES[setting.name]).get(text.lower())
    ):
        yield named
    # Elsewhere a folder of that name is chance, as with `--target vllm` in vLLM's checkout.
    takes_folders = setting.name in ("model", "corpus", "checkpoint")
    for path in {spec.path(text), spec.path(re.sub(r"(?<=\.py):.*", "", text))}:
        # Unlike Path's methods, these do not raise on text too long to be a file name.
        if os.path.isfile(path) or (takes_folders and os.path.isdir(path)):  # noqa: PTH112, PTH113
            yield path


def _texts(value: object) -> list[str]:
    values = value if isinstance(value, tuple | list) else [value]
    return [each.strip() for each in values if isinstance(each, str) and each.strip()]


def _same(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return False
