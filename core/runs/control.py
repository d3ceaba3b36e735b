"""All that a person can do to a run, from the console or the command line."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from mpconsole.core.devices.jobs import module_command
from mpconsole.core.devices.processes import CHILD_MARKER, RUN_MARKER, ProcessId
from mpconsole.core.errors import InputError, RunError
from mpconsole.core.files import cache
from mpconsole.core.files.home import home
from mpconsole.core.files.reading import user_path
from mpconsole.core.files.writing import replacing, write_atomically
from mpconsole.core.runs.against import find_yardstick, keep_yardstick
from mpconsole.core.runs.folder import (
    RunFolder,
    all_folders,
    find_folder,
    new_folder,
    unsettled_folders,
)
from mpconsole.core.runs.inputs import Input, check_destinations, never_lent, store_inputs
from mpconsole.core.runs.journal import Created, Ended, JournalWriter
from mpconsole.core.runs.kind import kind_named, read_spec, spec_text
from mpconsole.core.runs.recovery import CLEAN_UP_SECONDS, clean_up, recover, runner_of
from mpconsole.core.runs.replaced import rescue_copies
from mpconsole.core.runs.secret_forms import is_surely_secret
from mpconsole.core.runs.secrets import stored_settings
from mpconsole.core.runs.spec import RunSpec, check_common, revised
from mpconsole.core.runs.state import RunState
from mpconsole.core.runs.upgrade import FORMAT
from mpconsole.core.streams.lines import last_lines

_POLL_SECONDS = 0.05
_CANCEL_SECONDS = 60.0
_TAKE_OVER_SECONDS = 10.0


def start(
    spec: RunSpec, *, name: str = "", parent: str | None = None, also_reads: Sequence[Input] = ()
) -> RunState:
    """Check a spec, which may take seconds, and return once its runner is going."""
    spec = msgspec.structs.replace(spec, workdir=str(user_path(spec.workdir)))
    check_common(spec)
    _refuse_new_secrets(spec, parent)
    spec.placement.check()
    kind = kind_named(spec.kind)
    spec = kind.check(spec)
    inputs = [*kind.inputs(spec), *also_reads]
    check_destinations(kind.destinations(spec), never_lent(inputs))
    yardstick = find_yardstick(spec)
    folder = new_folder()
    try:
        if yardstick:
            keep_yardstick(folder, yardstick)
        store_inputs(folder, inputs)
        _fill(folder, spec, name, parent)
        return _launch(folder, spec)
    except (RunError, OSError):
        shutil.rmtree(folder.path)
        raise


def open_run(reference: str) -> RunState:
    """A run by its id, its name, or `last`."""
    state = RunState.load(find_folder(reference))
    _check_kind(state)
    refresh(state)
    return state


def refresh(state: RunState) -> bool:
    """Catch up with a run, and clean up after its runner if that has died. True if it changed."""
    changed = state.refresh()
    if state.status == "interrupted":
        with suppress(OSError):  # the mark stays, so the next look tries again
            recover(state.folder)
    return changed


def list_runs() -> tuple[list[RunState], list[str]]:
    """Every run, newest first, and a line for each that cannot be read."""
    states, problems = [], []
    for folder in all_folders():
        try:
            state = RunState.load(folder)
            _check_kind(state)
            states.append(state)
        except (InputError, OSError) as error:
            problems.append(str(error))
    return states, problems


def follow(state: RunState) -> Iterator[RunState]:
    """The state now, and after each change until the run ends."""
    yield state
    while state.active:
        time.sleep(_POLL_SECONDS)
        try:
            changed = refresh(state)
        except FileNotFoundError:
            _await_end(state.owner)  # which gives the user's files back
            recover(state.folder)
            raise RunError(f"run {state.id} was deleted, so it has stopped") from None
        if changed:
            yield state
    _await_clean_up(state)


def cancel(state: RunState) -> None:
    """Return once the run's children are gone and the user's files are back."""
    refresh(state)
    if state.active:
        state.folder.cancel_request.touch()
    _signal_runner(state.folder, signal.SIGCONT)  # one that was stopped would never look
    deadline = time.monotonic() + _CANCEL_SECONDS
    while state.active:
        if time.monotonic() > deadline:
            _kill_runner(state)
        time.sleep(_POLL_SECONDS)
        refresh(state)
    _await_clean_up(state)


def resume(state: RunState, *, force: bool = False) -> RunState:
    """Go on from the journal. `force` takes a run over from a host that is known to be gone."""
    refresh(state)
    if state.status in ("done", "unmet"):
        return state
    _check_stopped(state, force)
    folder = state.folder
    spec = read_spec(folder.spec)
    check_common(spec)
    spec.placement.check()
    with folder.owned(patience=_TAKE_OVER_SECONDS) as held:
        state.refresh()  # another resume may have come first
        if state.status in ("done", "unmet"):
            return state
        _check_stopped(state, force)
        if not held:
            raise RunError(f"run {state.id} is still locked by {_runner(state)}: try again soon")
        clean_up(state)
        folder.unsettled_mark.unlink(missing_ok=True)
        folder.cancel_request.unlink(missing_ok=True)
    return _launch(folder, spec)


def rerun(state: RunState, changes: Mapping[str, Any] | None = None, name: str = "") -> RunState:
    """A new run with the same spec, but for the `changes`."""
    spec = revised(read_spec(state.folder.spec), changes or {})
    return start(spec, name=name, parent=state.id)


def delete(state: RunState) -> list[Path]:
    """Remove a run's folder. Its copies of the user's files move to the paths that are returned."""
    refresh(state)
    if state.active:
        raise InputError(f"run {state.id} is {state.status}: cancel it first")
    _await_clean_up(state)
    if state.folder.unsettled_mark.exists():
        raise InputError(f"run {state.id} has files to give back: open it on the host that ran it")
    rescued = rescue_copies(state.folder)
    shutil.rmtree(state.folder.path)
    return rescued


def clear_cache() -> None:
    for folder in unsettled_folders():
        raise InputError(f"run {folder.id} may be using the cache: wait for it, or cancel it")
    cache.clear()


def _refuse_new_secrets(spec: RunSpec, parent: str | None) -> None:
    """A variable that the parent run has stored already must not stop its rerun."""
    stored = stored_settings(home() / "runs" / parent).get("env", {}) if parent else {}
    for name, value in spec.env.items():
        if is_surely_secret(name, value) and stored.get(name) != value:
            raise InputError(f"--env is saved with the run, so export {name} in your shell instead")


def _fill(folder: RunFolder, spec: RunSpec, name: str, parent: str | None) -> None:
    """The journal comes last and whole: a folder is a run once it has one."""
    write_atomically(folder.spec, spec_text(spec))
    if name:
        folder.rename(name)
    values, creator = msgspec.to_builtins(spec), ProcessId.own()
    with replacing(folder.journal) as first_line, closing(JournalWriter(first_line)) as journal:
        journal.append(Created(version=FORMAT, spec=values, creator=creator, parent=parent))


def _check_kind(state: RunState) -> None:
    try:
        state.spec(kind_named(state.kind).spec_type)
    except InputError as error:
        raise InputError(f"run {state.id} may be from a newer mpconsole: {error}") from None


def _check_stopped(state: RunState, force: bool) -> None:
    elsewhere = state.owner is not None and not state.owner.local
    if state.active and not (force and elsewhere):
        hint = "if that host is gone, use --force" if elsewhere else "attach to it, or cancel it"
        raise InputError(f"run {state.id} is still {state.status} under {_runner(state)}: {hint}")


def _signal_runner(folder: RunFolder, number: int) -> bool:
    with suppress(OSError):
        if (runner := runner_of(folder)) and runner.local and runner.alive():
            os.kill(runner.pid, number)
            return True
    return False


def _kill_runner(state: RunState) -> None:
    """End in its place a runner that does not answer."""
    _signal_runner(state.folder, signal.SIGKILL)
    with state.folder.owned(patience=_TAKE_OVER_SECONDS) as held:
        if not (held and state.owner and state.owner.local):
            raise RunError(f"run {state.id} was asked to stop, but {_runner(state)} has not yet")
        state.refresh()
        clean_up(state)
        if state.active or state.status == "interrupted":
            with closing(JournalWriter(state.folder.journal)) as journal:
                journal.append(Ended(status="cancelled"))
        state.folder.unsettled_mark.unlink(missing_ok=True)


def _await_end(runner: ProcessId | None) -> None:
    deadline = time.monotonic() + CLEAN_UP_SECONDS
    while runner and runner.local and runner.alive() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _await_clean_up(state: RunState) -> None:
    deadline = time.monotonic() + CLEAN_UP_SECONDS
    local = state.owner is not None and state.owner.local
    with suppress(OSError):
        while local and state.folder.unsettled_mark.exists() and time.monotonic() < deadline:
            recover(state.folder)
            if state.refresh() and state.active:
                return
            time.sleep(_POLL_SECONDS / 5)


def _launch(folder: RunFolder, spec: RunSpec) -> RunState:
    before = RunState.load(folder).owner
    # A run that is started from inside a trial is not that trial's to end.
    env = {k: value for k, value in os.environ.items() if k not in (RUN_MARKER, CHILD_MARKER)}
    with folder.runner_log.open("ab") as log, _cancelled_by_ctrl_c(folder):
        # This returns when the runner closes its standard output: once it is in the journal.
        started = subprocess.run(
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
        said = started.stdout.decode(errors="replace").strip()
        cause = said or "".join(last_lines(folder.runner_log, 1)) or "it was killed"
        raise RunError(f"the runner did not start: {cause}")
    return state


@contextmanager
def _cancelled_by_ctrl_c(folder: RunFolder) -> Iterator[None]:
    """The runner may be going already, and nobody has been told of it yet."""
    try:
        yield
    except KeyboardInterrupt:
        folder.cancel_request.touch()
        raise


def _runner(state: RunState) -> str:
    return f"pid {state.owner.pid} on {state.owner.host}" if state.owner else "its runner"
