"""Which executor a run gets."""

from mpconsole.core.devices.executor import Client, Executor
from mpconsole.core.devices.local import LocalExecutor
from mpconsole.core.devices.slots import slots_for


def check_placement(devices: str | None, ray: str | None) -> None:
    """Refuse what `open_executor` would, before a run is made."""
    slots_for(devices)


async def open_executor(devices: str | None, ray: str | None, client: Client) -> Executor:
    return LocalExecutor(slots_for(devices), client)
