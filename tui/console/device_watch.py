"""This host's devices: holders often, since that is cheap; the vendors' tools only when wanted."""

import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mpconsole.core.devices.host import DeviceStatus, HostStatus
    from mpconsole.tui.console.app import ConsoleApp

_HOLDER_SECONDS = 1.9
_SURVEY_SECONDS = 10.0


def _survey() -> "HostStatus":
    from mpconsole.core.devices.host import host_status  # in the thread, and after the first frame

    return host_status()


class DeviceWatch:
    def __init__(self, app: "ConsoleApp") -> None:
        self.devices: list[DeviceStatus] = []
        self.problems: list[str] = []
        self._app = app
        self._next_survey = self._next_holders = 0.0

    @property
    def summary(self) -> str:
        busy = sum(device.holder is not None for device in self.devices)
        if len(self.devices) == 1:
            return f"{self.devices[0].name} {'busy' if busy else 'free'}"
        return f"{busy} of {len(self.devices)} devices busy" if self.devices else ""

    def want_readings(self) -> None:
        """Bring load and memory up to date, unless they are fresh or on their way."""
        if time.monotonic() >= self._next_survey:
            self._next_survey = float("inf")
            self._app.in_background(_survey, self._take)

    def poll_holders(self) -> None:
        if self.devices and time.monotonic() >= self._next_holders:
            from mpconsole.core.devices.host import with_holders

            self._next_holders = time.monotonic() + _HOLDER_SECONDS
            self.devices = with_holders(self.devices)

    def _take(self, status: "HostStatus") -> None:
        self.devices, self.problems = status.devices, status.problems
        self._next_survey = time.monotonic() + _SURVEY_SECONDS
        self._app.main.show_header()
