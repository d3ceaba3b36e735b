"""Cleaning up after a runner, whether it ended by itself or was killed."""

import shutil
from contextlib import suppress

from mpconsole.core.devices.processes import end_groups, marked_groups
from mpconsole.core.errors import InputError
from mpconsole.core.runs.folder import RunFolder, unsettled_folders
from mpconsole.core.runs.state import RunState
from mpconsole.core.runs.user_files import settle_files


def recover_all() -> None:
    """End the orphans, and give back the files, of each run whose runner died on this host."""
    for folder in unsettled_folders():
        with suppress(InputError, OSError):  # the mark stays, so the next command tries again
            recover(folder)


def recover(folder: RunFolder) -> None:
    with folder.owned(wait=False) as held:
        if held and folder.unsettled_mark.exists():
            state = RunState.load(folder)
            if not state.active and state.owner and state.owner.local:
                clean_up(state)
                folder.unsettled_mark.unlink(missing_ok=True)


def clean_up(state: RunState) -> None:
    """Only for the run's owner."""
    children = {child.pid for child in state.children if child.local and child.alive()}
    end_groups(children | marked_groups(str(state.folder.path)))
    settle_files(state.folder, keep=state.status == "done")
    shutil.rmtree(state.folder.path / "scratch", ignore_errors=True)
