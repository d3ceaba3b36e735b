"""The runs that are going, whoever started them."""

from contextlib import suppress

from mpconsole.core.errors import InputError
from mpconsole.core.runs.folder import unsettled_folders
from mpconsole.core.runs.state import RunState


class ActiveRuns:
    def __init__(self) -> None:
        self._states: dict[str, RunState] = {}
        self._stopped: dict[str, RunState] = {}  # still marked, as another host's runs stay

    def __len__(self) -> int:
        return len(self._states)

    def newest_first(self) -> list[RunState]:
        """Those that run come before those that wait."""
        states = self._states.values()
        return sorted(states, key=lambda state: (state.status != "running", -state.created))

    def expect(self, state: RunState) -> None:
        """Watch a run from now, since a short one could end between two polls."""
        self._states[state.id] = RunState(state.folder)

    def poll(self) -> list[RunState]:
        """The runs that have ended since the last poll."""
        marked = {folder.id: folder for folder in unsettled_folders()}
        self._stopped = {id: state for id, state in self._stopped.items() if id in marked}
        for id in marked.keys() - self._states.keys():
            state = self._stopped.setdefault(id, RunState(marked[id]))
            with suppress(InputError, OSError):
                if state.refresh() and state.values and state.active:
                    self._states[id] = self._stopped.pop(id)
        ended = []
        for id, state in list(self._states.items()):
            try:
                state.refresh()
            except OSError:
                del self._states[id]
                continue
            if not state.active:
                ended.append(self._states.pop(id))
        return ended
