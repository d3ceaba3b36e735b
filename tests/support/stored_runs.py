"""Runs that are written straight into the home, with no runner."""

from contextlib import closing

import msgspec

from mpconsole.core.runs import control
from mpconsole.core.runs.folder import new_folder
from mpconsole.core.runs.journal import Ended, JournalWriter, Noted
from mpconsole.core.runs.state import RunState


def stored_run(spec, status="done", *, name="", trials=(), **facts):
    """With no `status` it is still queued."""
    folder = new_folder()
    control._fill(folder, spec, name, None)
    with closing(JournalWriter(folder.journal)) as journal:
        for fact, value in facts.items():
            journal.append(Noted(name=fact, value=msgspec.Raw(msgspec.json.encode(value))))
        for trial in trials:
            journal.append(trial)
        if status:
            journal.append(Ended(status=status))
    return RunState.load(folder)
