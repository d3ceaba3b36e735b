"""A piece of work for a device, as plain data that can travel to another host."""

import json
import re
import sys
from collections.abc import Mapping
from typing import Any

import msgspec

# Stands for the job's own folder, on the host where it runs, in `argv`, `env` and `request`.
SCRATCH = "{mpconsole-scratch}"
# Likewise for the numbers of the job's cards, such as `0,1`.
DEVICE = "{mpconsole-device}"


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """A command that runs to its end or, with a `request`, one call to a warm worker.

    A slot keeps its worker for as long as jobs bring the same `argv` and `env`. The run adds its
    working folder and the user's `--env`.
    """

    label: str
    argv: tuple[str, ...]
    request: Any = None
    env: dict[str, str] = {}
    cwd: str = ""
    slots: int = 1
    inputs: dict[str, bytes] = {}  # put into the scratch folder first, by name
    attachments: tuple[str, ...] = ()  # absolute paths that the job names, and another host needs
    timeout: float | None = None  # seconds; a trial without one gets the run's
    retries: int | None = None  # likewise

    def names(self, text: str) -> bool:
        return _escaped(text) in self._words()

    def rewritten(self, replacements: Mapping[str, str]) -> "Job":
        """The job with placeholders, or whole paths and what lies under them, replaced."""
        new = {_escaped(old): _escaped(text) for old, text in replacements.items()}
        pattern = "|".join(
            rf"(?<![\w./-]){re.escape(old)}(?![\w.-])" if old.startswith("/") else re.escape(old)
            for old in sorted(new, key=len, reverse=True)
        )
        words, count = re.subn(pattern, lambda found: new[found[0]], self._words())
        if not count:
            return self
        argv, env, request = json.loads(words)
        return msgspec.structs.replace(self, argv=tuple(argv), env=env, request=request)

    def _words(self) -> str:
        return json.dumps(msgspec.to_builtins((self.argv, self.env, self.request)))


class Exit(msgspec.Struct, frozen=True, kw_only=True):
    """How a job ended."""

    code: int | None = None  # of the process; None while a worker lives on
    reply: Any = None
    error: str = ""  # a worker's exception, or why the process could not start
    bad_input: bool = False
    lost: bool = False  # its host went away, which says nothing about the job

    @property
    def ok(self) -> bool:
        return not (self.code or self.error or self.lost)


def module_command(module: str) -> tuple[str, ...]:
    """Runs one of our modules, without the working folder on its import path."""
    return (sys.executable, "-P", "-m", module)


def _escaped(text: str) -> str:
    return json.dumps(text)[1:-1]
