"""The detached process that carries one run: `python -m mpconsole.core.runs.runner FOLDER`."""

import asyncio
import os
import re
import shutil
import signal
import sys
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mpconsole.core.devices.processes import RUN_MARKER, ProcessId
from mpconsole.core.errors import InputError, RunError
from mpconsole.core.runs.folder import RunFolder
from mpconsole.core.runs.host import HOST, Host
from mpconsole.core.runs.journal import Ended, Started
from mpconsole.core.runs.kind import kind_named, read_spec
from mpconsole.core.runs.outputs import forget_outputs, keep_outputs
from mpconsole.core.runs.recovery import clean_up, clean_up_deleted, mark_unsettled
from mpconsole.core.runs.run import Run, RunWriter
from mpconsole.core.runs.spec import RunSpec
from mpconsole.core.runs.state import RunState
from mpconsole.core.runs.user_files import give_back_from_memory

_CANCEL_POLL_SECONDS = 0.2
_RESERVE_BYTES = 1 << 17

_TOOLCHAIN_PACKAGES = re.compile(
    r"mpconsole|torch|transformers|triton|jax|libtpu|ttnn|tt_|pjrt|vllm", re.I
)


def main(folder: RunFolder) -> None:
    if os.fork():  # so that whoever started us has no zombie to reap
        os._exit(0)
    os.environ[RUN_MARKER] = folder.mark
    with folder.owned(patience=1.0) as held:
        if not held:
            sys.exit(f"run {folder.id} already has a runner")
        spec = read_spec(folder.spec)
        writer = RunWriter(RunState.load(folder))
        if writer.state.status not in ("done", "unmet"):
            _carry(spec, writer)
    os._exit(0)  # a thread that is blocked, in Ray or on a dead disk, must not keep our locks


def _carry(spec: RunSpec, writer: RunWriter) -> None:
    state = writer.state
    _announce(spec, writer)
    ended = asyncio.new_event_loop().run_until_complete(_until_ended(spec, writer))
    if writer.deleted:
        if state.folder.journal.exists():  # another run's: with all runs gone, ids start again
            give_back_from_memory(state.folder)
        else:
            clean_up_deleted(state.folder)
        return
    state.folder.reserve.unlink(missing_ok=True)
    if ended.status == "done":
        writer.write(ended, durable=True)  # first: from here on, the user's files stay as written
        clean_up(state)
    else:
        try:
            clean_up(state)  # first: whoever sees the end finds their files back
        finally:
            writer.write(ended, durable=True)
    with suppress(OSError):  # without copies, a change is still known by its time
        keep_outputs(state)
    state.folder.unsettled_mark.unlink(missing_ok=True)


def _announce(spec: RunSpec, writer: RunWriter) -> None:
    state = writer.state
    mark_unsettled(state.folder)
    forget_outputs(state.folder)
    state.folder.reserve.write_bytes(os.urandom(_RESERVE_BYTES))  # zeros may take no room
    before, now = state.toolchain, _toolchain(spec)
    earlier_trials = bool(state.trials)
    writer.write(Started(runner=ProcessId.own(), toolchain=now), durable=True)
    writer.note(HOST, Host.here())
    if earlier_trials and (changes := _differences(before, now)):
        writer.warn(f"the toolchain has changed since the earlier trials: {changes}")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # closes the pipe that our starter waits on


async def _until_ended(spec: RunSpec, writer: RunWriter) -> Ended:
    cancel_request = writer.state.folder.cancel_request
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    work = asyncio.ensure_future(_drive(spec, writer))
    while not (work.done() or signalled.is_set() or cancel_request.exists() or writer.deleted):
        await asyncio.wait([work], timeout=_CANCEL_POLL_SECONDS)
    work.cancel()
    try:
        return await work
    except asyncio.CancelledError:
        return Ended(status="cancelled")
    except (InputError, RunError) as error:
        return Ended(status="failed", reason=str(error), bad_input=isinstance(error, InputError))
    except OSError as error:
        place = error.filename or writer.state.folder.path
        return Ended(status="failed", reason=f"{error.strerror or error}: {place}")
    except Exception as error:
        with suppress(OSError):
            traceback.print_exc()
        log = writer.state.folder.runner_log
        return Ended(status="failed", reason=f"internal error {error!r}; see {log}")


async def _drive(spec: RunSpec, writer: RunWriter) -> Ended:
    kind = kind_named(spec.kind)
    devices = await asyncio.to_thread(kind.devices, spec)
    executor = await replace(spec.placement, devices=devices).open(writer)
    try:
        return await kind.drive(spec, Run(spec, writer, executor))
    finally:
        await executor.close()


def _toolchain(spec: RunSpec) -> dict[str, str]:
    """Versions by package. Where `--python` has one too, its version counts."""
    sites = [Path(entry) for entry in sys.path]
    with suppress(InputError):  # the run itself says that it is gone
        if spec.python and (python := shutil.which(spec.interpreter)):
            sites[:0] = Path(python).parent.parent.glob("lib/python*/*-packages")
    versions: dict[str, str] = {}
    for site in sites:  # by folder names: importing any of these packages takes seconds
        for installed in sorted(site.glob("*.dist-info")):
            name, _, version = installed.stem.partition("-")
            if _TOOLCHAIN_PACKAGES.match(name):
                versions.setdefault(name, version)
    return versions


def _differences(before: dict[str, str], now: dict[str, str]) -> str:
    return ", ".join(
        f"{name} {before.get(name, 'absent')} -> {now.get(name, 'absent')}"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name)
    )


if __name__ == "__main__":
    try:
        main(RunFolder(Path(sys.argv[1])))
    except (InputError, OSError) as problem:
        with suppress(OSError):
            print(problem, flush=True)  # to our starter: the log's disk may be full
        raise
