"""Runs so long that reading one between two keys would stall the console."""

from mpconsole.core.runs.folder import RunFolder
from mpconsole.core.runs.kind import kind_named
from mpconsole.core.runs.state import RunState

LONG_JOURNAL_BYTES = 1 << 19  # some 1,500 trials


def is_long(folder: RunFolder) -> bool:
    return folder.journal.stat().st_size > LONG_JOURNAL_BYTES


def digested(folder: RunFolder) -> RunState:
    """For a thread: the state, with all that its kind derives from it worked out already."""
    state = RunState.load(folder)
    kind_named(state.kind).summary(state)
    return state
