"""Cleaning up after a runner, whether it ended by itself or was killed."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from mpconsole.core.devices.locks import Holder, try_flock
from mpconsole.core.devices.processes import RUN_MARKER, ProcessId, end_all
from mpconsole.core.errors import InputError
from mpconsole.core.files.writing import write_atomically
from mpconsole.core.runs.folder import RunFolder, unsettled_folders
from mpconsole.core.runs.state import RunState
from mpconsole.core.runs.user_files import settle_files

CLEAN_UP_SECONDS = 30.0


def mark_unsettled(folder: RunFolder) -> None:
    """The mark names this process, so a live run is passed over without reading its journal."""
    write_atomically(folder.unsettled_mark, msgspec.json.encode(ProcessId.own()))


def runner_of(folder: RunFolder) -> ProcessId | None:
    """The process that left the mark, alive or not."""
    try:
        return msgspec.json.decode(folder.unsettled_mark.read_bytes(), type=ProcessId)
    except (FileNotFoundError, ValueError, msgspec.MsgspecError):
        return None


def recover_all() -> None:
    """End the orphans, and give back the files, of each run whose runner died on this host."""
    for folder in unsettled_folders():
        with suppress(InputError, OSError):  # the mark stays, so the next command tries again
            recover(folder)


def evict_orphans(holder: Holder) -> None:
    """Free a lock that only a dead run's orphans hold, whichever of this user's homes it is of."""
    if holder.process and holder.process.alive():
        return
    recover_all()
    folder = RunFolder(Path(holder.folder))
    with suppress(InputError, OSError):
        if holder.folder and not folder.path.exists():
            end_all([], RUN_MARKER, holder.folder)
        # Anyone can write a lock file, so the folder itself must say that its runner is dead.
        elif holder.folder and folder.path.stat().st_uid == os.getuid():
            recover(folder)


def recover(folder: RunFolder) -> None:
    """If another process is already at it, wait: the caller may be about to read those files."""
    deadline = time.monotonic() + CLEAN_UP_SECONDS
    while _deserted(folder) and time.monotonic() < deadline:
        if not folder.journal.exists():
            with folder.unsettled_mark.open("rb+") as mark:  # the folder's own lock went with it
                if try_flock(mark.fileno()):
                    clean_up_deleted(folder)
                    return
        else:
            with folder.owned() as held:
                if held and _deserted(folder):
                    clean_up(RunState.load(folder))
                    folder.unsettled_mark.unlink(missing_ok=True)
                    return
        time.sleep(0.02)


def clean_up_deleted(folder: RunFolder) -> None:
    """After a run whose folder was deleted before it had ended."""
    end_all([], RUN_MARKER, folder.mark)
    settle_files(folder, keep=False)
    if folder.gone:  # its last writes may have made some of it again
        shutil.rmtree(folder.path, ignore_errors=True)
    folder.unsettled_mark.unlink(missing_ok=True)


def clean_up(state: RunState) -> None:
    """Only for the run's owner."""
    folder = state.folder
    children = [child.pid for child in state.children if child.local and child.alive()]
    end_all(children, RUN_MARKER, folder.mark)
    shutil.rmtree(folder.path / "scratch", ignore_errors=True)
    folder.reserve.unlink(missing_ok=True)
    settle_files(folder, keep=state.status == "done")


def _deserted(folder: RunFolder) -> bool:
    if runner := runner_of(folder):
        return not runner.alive()
    return folder.unsettled_mark.exists() and (folder.gone or not RunState.load(folder).active)
