"""The trials that a rerun takes over from the run that it repeats."""

from contextlib import suppress

from mpconsole.core.errors import InputError
from mpconsole.core.runs.folder import find_folder
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.record import SearchRecord, TrialRow
from mpconsole.core.search.spec import GOALS


def inherited_trials(state: RunState) -> list[TrialRow]:
    """Only if nothing but the goal differs: a user's test can change without our knowing."""
    with suppress(InputError):  # the earlier run may have been deleted
        parent = RunState.load(find_folder(state.parent or ""))
        changed = {name for name, value in state.values.items() if parent.values.get(name) != value}
        same_inputs = parent.fact("inputs", str) == state.fact("inputs", str)
        if (
            changed
            and changed <= set(GOALS)
            and same_inputs
            and parent.toolchain == state.toolchain
        ):
            return [row for row in SearchRecord(parent).rows if row.reading]
    return []
