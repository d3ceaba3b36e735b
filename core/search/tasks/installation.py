"""The user's lm-eval, as far as it can be known without the seconds that importing it takes."""

import difflib
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.files.reading import read_bytes
from mpconsole.core.search.spec import EvalSpec
from mpconsole.core.search.tasks.selection import Selection

_OLDEST = (0, 4, 9)  # older ones may not take --model_args as JSON
_PROBE_SECONDS = 120  # ample, even for an environment on a cold network disk
_PROBE = """
import importlib.metadata as metadata, importlib.util, json
packages = sorted({f"{each.metadata['Name']} {each.version}" for each in metadata.distributions()})
folder = importlib.util.find_spec("lm_eval").submodule_search_locations[0]
print(json.dumps({"version": metadata.version("lm_eval"), "folder": folder, "packages": packages}))
"""
_PLAIN_NAME = re.compile(r"[\w.+-]+", re.ASCII)  # no glob, and YAML has but one way to spell it
_DEFINED_NAME = re.compile(rb"""^"?(?:task|group|tag)"?: *["']?([\w.+-]+)""", re.MULTILINE)


class Installation(msgspec.Struct, frozen=True):
    version: str
    folder: str  # of the package
    packages: list[str]  # all of that Python's, each with its version

    @staticmethod
    def find(spec: EvalSpec) -> "Installation":
        python = spec.interpreter
        try:
            answer = subprocess.run(
                [python, "-c", _PROBE],
                cwd=spec.workdir or None,
                env=os.environ | spec.env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_PROBE_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            cause = getattr(error, "strerror", "it does not answer")
            raise InputError(f"cannot run {python}: {cause}") from None
        try:
            last_line = answer.stdout.strip().rpartition(b"\n")[2]
            found = msgspec.json.decode(last_line, type=Installation)
        except msgspec.DecodeError:
            raise InputError(
                f"--tasks needs lm-eval, which {python} does not have: "
                "`pip install 'lm-eval[hf]'` there, or give the --python that has it"
            ) from None
        if tuple(map(int, re.findall(r"\d+", found.version))) < _OLDEST:
            raise InputError(
                f"--tasks needs lm-eval {'.'.join(map(str, _OLDEST))} or later, "
                f"and {python} has {found.version}"
            )
        return found

    def digest(self) -> str:
        """With its files' times, since many people install a checkout of it, and edit that."""
        stats = ((path, path.stat()) for path in sorted(_files(Path(self.folder))))
        return cache.digest(self, [(str(p), stat.st_size, stat.st_mtime_ns) for p, stat in stats])

    def check_names(self, selection: Selection, workdir: str) -> None:
        """Refuse a name that no task's file so much as mentions. lm-eval decides on the rest."""
        unseen = {
            name: re.compile(rb"(?<![\w-])%b(?![\w-])" % re.escape(name.encode()))
            for name in selection.tolerances
            if _PLAIN_NAME.fullmatch(name)
        }
        # There are thousands, so those in a folder with a like name go first.
        stems = [name.partition("_")[0] for name in unseen]
        shipped = sorted(
            (path for path in _files(Path(self.folder, "tasks")) if path.suffix != ".md"),
            key=lambda path: not any(stem in str(path.parent) for stem in stems),
        )
        defined: set[bytes] = set()
        for path in (*selection.sources(workdir), *shipped):
            if not unseen:
                return
            text = read_bytes(path)
            defined.update(_DEFINED_NAME.findall(text))
            unseen = {name: word for name, word in unseen.items() if not word.search(text)}
        if unseen:
            raise _unknown_task(next(iter(unseen)), [name.decode() for name in defined])


def _files(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder):
        if not parent.endswith("__pycache__"):
            yield from filter(Path.is_file, (Path(parent, name) for name in names))


def _unknown_task(name: str, defined: list[str]) -> InputError:
    if nearest := difflib.get_close_matches(name, defined, n=1, cutoff=0.8):
        return InputError(f"lm-eval has no task {name!r}: did you mean {nearest[0]!r}?")
    return InputError(
        f"lm-eval has no task {name!r}: name one of its own, a YAML file, or a folder as ./{name}"
    )
