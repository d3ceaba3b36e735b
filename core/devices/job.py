"""A piece of work for a device, as plain data that can travel to another host."""

import sys
from typing import Any

import msgspec

# Stands for the job's own folder, on the host where it runs, in `argv`, `env` and `request`.
SCRATCH = "{mpconsole-scratch}"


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
