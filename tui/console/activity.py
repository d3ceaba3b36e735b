"""What goes on: this host's active runs, and the devices of this host and the named ones."""

import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from mpconsole.core.errors import InputError
from mpconsole.core.runs.folder import unsettled_folders
from mpconsole.core.runs.state import RunState
from mpconsole.tui.console.actions import ActionApp

if TYPE_CHECKING:
    from mpconsole.core.devices.host import DeviceStatus, HostStatus


_HOLDER_SECONDS = 1.9
_READING_SECONDS = 5.0
HISTORY = 12  # readings of each device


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


def _other_hosts() -> list[Callable[[], "HostStatus"]]:
    """What reads each of those that are to be watched."""
    from mpconsole.core.devices.host import HostStatus
    from mpconsole.core.devices.remote.hosts import named_hosts, routes

    try:
        watched = [route for name in named_hosts() for route in routes(name, None) if route.watched]
    except InputError as error:
        return [partial(HostStatus, [], [str(error)])]
    if not watched:
        return []
    from mpconsole.core.devices.remote.watching import WatchedHost

    return [WatchedHost(route).status for route in watched]


@dataclass
class _Host:
    read: Callable[[], "HostStatus"]
    devices: list["DeviceStatus"] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    next_reading: float = 0.0


@dataclass(frozen=True)
class DeviceLine:
    now: "DeviceStatus"
    history: tuple["DeviceStatus", ...]  # oldest first


class DeviceWatch:
    """Asks for holders often, since that is cheap, and runs the vendors' tools only if wanted."""

    def __init__(self, app: ActionApp, changed: Callable[[], object]) -> None:
        self._app, self._changed = app, changed
        self._here = _Host(_read_host)
        self._others: list[_Host] | None = None
        self._history: dict[str, deque[DeviceStatus]] = defaultdict(lambda: deque(maxlen=HISTORY))
        self._next_holders = 0.0

    @property
    def lines(self) -> list[DeviceLine]:
        devices = (device for host in self._hosts for device in host.devices)
        return [DeviceLine(device, tuple(self._history[device.name])) for device in devices]

    @property
    def problems(self) -> list[str]:
        return [problem for host in self._hosts for problem in host.problems]

    @property
    def summary(self) -> str:
        """Of this host."""
        devices = self._here.devices
        busy = sum(device.holder is not None for device in devices)
        if len(devices) == 1:
            return f"{devices[0].name} {'busy' if busy else 'free'}"
        return f"{busy} of {len(devices)} devices busy" if devices else ""

    @property
    def _hosts(self) -> list[_Host]:
        return [self._here, *(self._others or ())]

    def want_readings(self, *, everywhere: bool = False) -> None:
        """Bring load and memory up to date, unless they are fresh or on their way."""
        if everywhere and self._others is None:
            others = self._others = []
            self._app.in_background(_other_hosts, lambda found: others.extend(map(_Host, found)))
        for host in self._hosts:
            if time.monotonic() >= host.next_reading:
                host.next_reading = float("inf")
                self._app.when_answered(host.read, partial(self._take, host))

    def poll_holders(self) -> None:
        if self._here.devices and time.monotonic() >= self._next_holders:
            from mpconsole.core.devices.host import with_holders

            self._next_holders = time.monotonic() + _HOLDER_SECONDS
            self._here.devices = with_holders(self._here.devices)

    def _take(self, host: _Host, status: "HostStatus") -> None:
        host.devices, host.problems = status.devices, status.problems
        host.next_reading = time.monotonic() + _READING_SECONDS
        for device in status.devices:
            self._history[device.name].append(device)
        self._changed()
