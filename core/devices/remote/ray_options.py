"""What `--ray` and `--devices` mean on a cluster, as far as that is known without loading Ray."""

import importlib.util
import re
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from urllib.parse import urlsplit

import msgspec

from mpconsole.core.devices.slots import device_words
from mpconsole.core.devices.vendors import Resource, device_config
from mpconsole.core.errors import InputError, unknown

AUTO = "auto"

_PORTS = {"": 6379, "ray": 10001}
_CONNECT_SECONDS = 5.0

_DEMAND = re.compile(
    r"(?P<name>[a-z_][\w.-]*)(?:=(?P<units>[1-9]\d{0,3}))?(?:\*(?P<most>[1-9]\d{0,5}))?"
)
_NOT_DEVICES = re.compile(r"memory$|object_store_memory$|node:|accelerator_type:")


def ray_address(typed: str) -> str:
    """The address as `ray.init` takes it."""
    if typed.strip().lower() == AUTO:
        return AUTO
    scheme, host, port = _parts(typed)
    return f"{scheme and f'{scheme}://'}{f'[{host}]' if ':' in host else host}:{port}"


def check_cluster(typed: str) -> None:
    """Ray itself tries an address for minutes before it gives up."""
    if importlib.util.find_spec("ray") is None:
        raise InputError("--ray needs Ray, which is an extra: pip install ray")
    if (address := ray_address(typed)) == AUTO:
        return
    try:
        socket.create_connection(_parts(typed)[1:], _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(
            f"no Ray cluster at {address} ({cause}): start one with `ray start --head`"
        ) from None


def _parts(typed: str) -> tuple[str, str, int]:
    text = typed.strip()
    try:
        url = urlsplit(text if "://" in text else f"//{text}")
        if url.hostname and url.scheme in _PORTS:
            return url.scheme, url.hostname, url.port or _PORTS[url.scheme]
    except ValueError:
        pass
    raise InputError(f"--ray takes the head's HOST:PORT, ray://HOST:PORT or auto, not {typed!r}")


@dataclass(frozen=True)
class Demand:
    name: str | None = None  # None for the cluster's accelerators, or else its CPUs
    units: int | None = None  # of the resource, in one slot
    most: int | None = None  # slots


def read_demand(devices: str | None) -> Demand:
    words = device_words(devices or "all")
    found = _DEMAND.fullmatch(words[0])
    if not found or len(set(words)) > 1:
        raise InputError(
            f"with --ray, --devices names a resource, not {devices!r}: write gpu, tpu, cpu or "
            "the cluster's own name, with *4 for four slots at most"
        )
    units = int(found["units"]) if found["units"] else None
    counted = found["most"] or len(words) > 1
    most = int(found["most"] or 1) * len(words) if counted else None
    return Demand(None if found["name"] in ("all", "auto") else found["name"], units, most)


def choose_resource(demand: Demand, nodes: Iterable[Mapping[str, float]]) -> Resource:
    """`nodes` gives each node's amounts by name."""
    largest: dict[str, float] = {}
    for amounts in nodes:
        for name, amount in amounts.items():
            if amount >= 1 and not _NOT_DEVICES.match(name):
                largest[name] = max(amount, largest.get(name, 0))
    offered = [preset for preset in device_config().ray if preset.resource in largest]
    if demand.name is not None:
        offered += map(Resource, largest)
        offered = [o for o in offered if demand.name in (o.resource.lower(), *o.aliases)]
    if not offered:
        raise unknown("resource of the Ray cluster", demand.name or "cpu", sorted(largest))
    chosen, room = offered[0], int(largest[offered[0].resource])
    if demand.units and demand.units > room:
        raise InputError(f"no node has {demand.units} of {chosen.resource}: the most is {room}")
    return msgspec.structs.replace(chosen, units=demand.units or min(chosen.units, room))
