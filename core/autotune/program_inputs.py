"""What a command's winners depend on, as far as that can be told without starting it."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from modulefinder import ModuleFinder
from pathlib import Path

from mpconsole.core.autotune.plan import Inputs
from mpconsole.core.autotune.spec import TuneSpec
from mpconsole.core.files import cache
from mpconsole.core.points import Point

_SCRIPTS = (".py", ".sh", ".yaml", ".yml", ".toml")


class ProgramInputs:
    """Each file is read once, so an edit during the run is seen by the next run."""

    def __init__(self, spec: TuneSpec, candidates: Sequence[Point]) -> None:
        self._spec = spec
        self._settings = cache.digest(
            spec.command, spec.env, candidates, spec.check_outputs, spec.scratch
        )
        self._digests: dict[str, str] = {}

    def of(self, loaded: Iterable[str]) -> Inputs:
        """`loaded` are the files that the program named itself, if it was steered."""
        paths = {Path(file) for file in loaded} or self._imported
        paths = {*paths, *self._scripts} - {self._spec.path(self._spec.table or "")}
        here = self._spec.path(".")
        names = (path.relative_to(here) if path.is_relative_to(here) else path for path in paths)
        files = tuple(sorted(map(str, names)))
        return Inputs(files, self._contents(files), self._settings)

    def were_edited(self, inputs: Inputs) -> bool:
        return inputs.contents != self._contents(inputs.files)

    def are_the_same(self, inputs: Inputs) -> bool:
        """A file that is not here, as another host's may not be, could have changed."""
        all_here = all(map(self._digest, inputs.files))
        return all_here and inputs.settings == self._settings and not self.were_edited(inputs)

    def _contents(self, files: Sequence[str]) -> str:
        return cache.digest(list(map(self._digest, files)))

    def _digest(self, file: str) -> str:
        if file not in self._digests:
            self._digests[file] = ""
            with suppress(OSError):
                self._digests[file] = cache.digest(self._spec.path(file).read_bytes())
        return self._digests[file]

    @cached_property
    def _scripts(self) -> set[Path]:
        """Those that the command names, also within `sh -c` or `--config=`."""
        words = self._spec.words(self._spec.command or "")
        parts = {*words, *(part for word in words for part in re.split(r"[\s=;&|]+", word))}
        paths = (self._spec.path(part) for part in parts if part.endswith(_SCRIPTS))
        # Unlike `Path.is_file`, this takes a word that is too long for a name.
        return {path for path in paths if os.path.isfile(path)}  # noqa: PTH113

    @cached_property
    def _imported(self) -> set[Path]:
        """The modules that the scripts import from their own folders, or the working one."""
        words = self._spec.words(self._spec.command or "")
        folders = [*(script.parent for script in self._scripts), self._spec.path(".")]
        finder = ModuleFinder(list(map(str, folders)))
        # A script may be in another language, or import in a way that the finder cannot follow.
        for script in self._scripts:
            with suppress(Exception):
                finder.load_file(str(script))
        if "-m" in words[:-1]:
            with suppress(Exception):
                finder.import_hook(words[words.index("-m") + 1], fromlist=["__main__"])
        files = (getattr(module, "__file__", None) for module in finder.modules.values())
        return {Path(file) for file in files if file}
