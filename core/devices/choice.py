"""Which executor a run gets."""

import asyncio
import os
from collections.abc import Mapping

from mpconsole.core.devices.executor import Client, Executor
from mpconsole.core.devices.local import LocalExecutor
from mpconsole.core.devices.ray.address import check_cluster
from mpconsole.core.devices.ray.resources import read_demand
from mpconsole.core.devices.slots import slots_for


def check_placement(devices: str | None, ray: str | None, env: Mapping[str, str]) -> None:
    """Refuse what `open_executor` would, before a run is made."""
    if ray is not None:
        read_demand(devices)
        check_cluster(ray)
    elif devices is not None:
        slots_for(devices, {**os.environ, **env})


async def open_executor(
    devices: str | None, ray: str | None, env: Mapping[str, str], client: Client
) -> Executor:
    if ray is not None:
        from mpconsole.core.devices.ray.executor import connect  # Ray is an extra, and slow to load

        return await connect(ray, read_demand(devices), client)
    found = await asyncio.to_thread(slots_for, devices, {**os.environ, **env})
    for warning in found.warnings:
        client.warn(warning)
    return LocalExecutor(found.slots, client)
