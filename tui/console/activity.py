"""What goes on on this host: its active runs, and its devices."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from mpconsole.core.errors import InputError
from mpconsole.core.runs.folder import unsettled_folders
from mpconsole.core.runs.state import RunState
from mpconsole.tui.console.actions import ActionApp

if TYPE_CHECKING:
    from mpconsole.core.devices.host import DeviceStatus, HostStatus


_HOLDER_SECONDS = 1.9
_READING_SECONDS = 10.0


class ActiveRuns:
    """The runs that are going, whoever started them."""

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


def _read_host() -> "HostStatus":
    from mpconsole.core.devices.host import host_status  # in the thread, and after the first frame

    return host_status()


class DeviceWatch:
    """Asks for holders often, since that is cheap, and runs the vendors' tools only if wanted."""

    def __init__(self, app: ActionApp, changed: Callable[[], object]) -> None:
        self.devices: list[DeviceStatus] = []
        self.problems: list[str] = []
        self._app, self._changed = app, changed
        self._next_reading = self._next_holders = 0.0

    @property
    def summary(self) -> str:
        busy = sum(device.holder is not None for device in self.devices)
        if len(self.devices) == 1:
            return f"{self.devices[0].name} {'busy' if busy else 'free'}"
        return f"{busy} of {len(self.devices)} devices busy" if self.devices else ""

    def want_readings(self) -> None:
        """Bring load and memory up to date, unless they are fresh or on their way."""
        if time.monotonic() >= self._next_reading:
            self._next_reading = float("inf")
            self._app.in_background(_read_host, self._take)

    def poll_holders(self) -> None:
        if self.devices and time.monotonic() >= self._next_holders:
            from mpconsole.core.devices.host import with_holders

            self._next_holders = time.monotonic() + _HOLDER_SECONDS
            self.devices = with_holders(self.devices)

    def _take(self, status: "HostStatus") -> None:
        self.devices, self.problems = status.devices, status.problems
        self._next_reading = time.monotonic() + _READING_SECONDS
        self._changed()
