"""All that a person can do to a run, from the console or the command line."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from mpconsole.core.devices.choice import check_placement
from mpconsole.core.devices.identity import ProcessId
from mpconsole.core.devices.job import module_command
from mpconsole.core.devices.processes import RUN_MARKER
from mpconsole.core.errors import InputError, RunError
from mpconsole.core.files.text import user_path
from mpconsole.core.files.writing import replacing, write_atomically
from mpconsole.core.home import home
from mpconsole.core.runs.folder import RunFolder, all_folders, find_folder, new_folder
from mpconsole.core.runs.journal import JournalWriter
from mpconsole.core.runs.kind import kind_named
from mpconsole.core.runs.records import JOURNAL_VERSION, Created
from mpconsole.core.runs.recovery import clean_up, recover
from mpconsole.core.runs.spec import RunSpec, check_common, revised
from mpconsole.core.runs.spec_file import read_spec, spec_text
from mpconsole.core.runs.state import RunState
from mpconsole.core.streams.lines import last_lines

_POLL_SECONDS = 0.05
_CANCEL_SECONDS = 30.0


def start(spec: RunSpec, *, name: str = "", parent: str | None = None) -> RunState:
    """Check a spec, which may take seconds, and return once its runner is going."""
    spec = msgspec.structs.replace(spec, workdir=str(user_path(spec.workdir)))
    check_common(spec)
    check_placement(spec.devices, spec.ray)
    spec = kind_named(spec.kind).check(spec)
    folder = new_folder()
    write_atomically(folder.spec, spec_text(spec))
    if name:
        folder.rename(name)
    with replacing(folder.journal) as first_line:
        journal = JournalWriter(first_line)
        values, creator = msgspec.to_builtins(spec), ProcessId.own()
        journal.append(
            Created(version=JOURNAL_VERSION, spec=values, creator=creator, parent=parent)
        )
        journal.close()
    try:
        return _launch(folder, spec)
    except RunError:
        shutil.rmtree(folder.path)
        raise


def open_run(reference: str) -> RunState:
    """A run by its id, its name, or `last`."""
    state = RunState.load(find_folder(reference))
    refresh(state)
    return state


def refresh(state: RunState) -> bool:
    """Catch up with a run, and clean up after its runner if that has died. True if it changed."""
    changed = state.refresh()
    if state.status == "interrupted" and state.folder.unsettled_mark.exists():
        with suppress(OSError):  # the mark stays, so the next look tries again
            recover(state.folder)
    return changed


def list_runs() -> tuple[list[RunState], list[str]]:
    """Every run, newest first, and a line for each that cannot be read."""
    states, problems = [], []
    for folder in all_folders():
        try:
            states.append(RunState.load(folder))
        except (InputError, OSError) as error:
            problems.append(str(error))
    return states, problems


def follow(state: RunState) -> Iterator[RunState]:
    """The state now, and after each change until the run ends."""
    yield state
    while state.active:
        time.sleep(_POLL_SECONDS)
        if refresh(state):
            yield state
    _await_clean_up(state)


def cancel(state: RunState) -> None:
    """Return once the run's children are gone and the user's files are back."""
    refresh(state)
    if state.active:
        state.folder.cancel_request.touch()
    deadline = time.monotonic() + _CANCEL_SECONDS
    while state.active:
        if time.monotonic() > deadline:
            raise RunError(f"run {state.id} was asked to stop, but {_runner(state)} has not yet")
        time.sleep(_POLL_SECONDS)
        refresh(state)


def resume(state: RunState, *, force: bool = False) -> RunState:
    """Go on from the journal. `force` takes a run over from a host that is known to be gone."""
    refresh(state)
    if state.status in ("done", "unmet"):
        return state
    elsewhere = state.owner is not None and not state.owner.local
    if state.active and not (force and elsewhere):
        hint = "if that host is gone, use --force" if elsewhere else "attach to it, or cancel it"
        raise InputError(f"run {state.id} is still {state.status} under {_runner(state)}: {hint}")
    spec = read_spec(state.folder.spec)
    check_common(spec)
    with state.folder.owned(wait=not state.active):
        refresh(state)
        if state.status != "done":
            clean_up(state)
    return _launch(state.folder, spec)


def rerun(state: RunState, changes: Mapping[str, Any] | None = None) -> RunState:
    """A new run with the same spec, but for the `changes`."""
    return start(revised(read_spec(state.folder.spec), changes or {}), parent=state.id)


def delete(state: RunState) -> None:
    """Remove a run's folder, with its logs and its copies of replaced files."""
    refresh(state)
    if state.active:
        raise InputError(f"run {state.id} is {state.status}: cancel it first")
    _await_clean_up(state)
    if state.folder.unsettled_mark.exists():
        raise InputError(f"run {state.id} has files to give back: open it on the host that ran it")
    shutil.rmtree(state.folder.path)


def _await_clean_up(state: RunState) -> None:
    deadline = time.monotonic() + _CANCEL_SECONDS
    local = state.owner is not None and state.owner.local
    with suppress(OSError):
        while local and state.folder.unsettled_mark.exists() and time.monotonic() < deadline:
            recover(state.folder)
            if state.refresh() and state.active:
                return
            time.sleep(_POLL_SECONDS / 5)


def _launch(folder: RunFolder, spec: RunSpec) -> RunState:
    before = RunState.load(folder).owner
    env = {name: value for name, value in os.environ.items() if name != RUN_MARKER}
    with folder.runner_log.open("ab") as log:
        # This returns when the runner closes its standard output: once it is in the journal.
        subprocess.run(
            [*module_command("mpconsole.core.runs.runner"), str(folder.path)],
            cwd=spec.workdir,
            env=env | {"MPCONSOLE_HOME": str(home())},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
            check=False,
        )
    state = RunState.load(folder)
    if state.owner == before:
        cause = "".join(last_lines(folder.runner_log, 1)) or "it said nothing; is the disk full?"
        raise RunError(f"the runner did not start: {cause}")
    return state


def _runner(state: RunState) -> str:
    return f"pid {state.owner.pid} on {state.owner.host}" if state.owner else "its runner"
