"""Another host's devices as they are now, read over a link that stays open between readings."""

import atexit
import time
from pathlib import Path

from msgspec.structs import replace

from mpconsole.core.devices.host import HostStatus, host_status
from mpconsole.core.devices.remote.connection import Connection
from mpconsole.core.devices.remote.hosts import Route
from mpconsole.core.devices.remote.lease import Lost, NodeError, machine_of

_RETRY_SECONDS = 20.0
_FIRST_RETRY_SECONDS = 600.0  # of a host that has never answered: its key may be wrong


class WatchedHost:
    def __init__(self, route: Route) -> None:
        self.name = route.name or Path(route.command()[0]).name
        self._route = route
        self._connection: Connection | None = None
        self._failed = HostStatus([], [])
        self._pause, self._retry_at = _FIRST_RETRY_SECONDS, 0.0
        atexit.register(self.close)

    def status(self) -> HostStatus:
        """It blocks. Each device's name and each problem starts with the host's name."""
        if time.monotonic() < self._retry_at:
            return self._failed
        try:
            if self._connection is None:
                self._connection = Connection(self._route)
                self._machine = machine_of(self._connection.submit)
            found = host_status(self._machine)
        except (Lost, NodeError) as error:
            self.close()
            self._failed = HostStatus([], [f"{self.name}: {error}"])
            self._retry_at = time.monotonic() + self._pause
            return self._failed
        self._pause = _RETRY_SECONDS
        return HostStatus(
            [replace(device, name=f"{self.name}/{device.name}") for device in found.devices],
            [f"{self.name}: {problem}" for problem in found.problems],
        )

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()
