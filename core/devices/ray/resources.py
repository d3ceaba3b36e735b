"""What `--devices` means on a cluster: which resource makes a slot, and how many to use."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import msgspec

from mpconsole.core.devices.presets import Resource, presets
from mpconsole.core.devices.slots import device_words
from mpconsole.core.errors import InputError, unknown

_DEMAND = re.compile(
    r"(?P<name>[a-z_][\w.-]*)(?:=(?P<units>[1-9]\d{0,3}))?(?:\*(?P<most>[1-9]\d{0,5}))?"
)
_NOT_DEVICES = re.compile(r"memory$|object_store_memory$|node:|accelerator_type:")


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
    offered = [preset for preset in presets().ray if preset.resource in largest]
    if demand.name is not None:
        offered += map(Resource, largest)
        offered = [o for o in offered if demand.name in (o.resource.lower(), *o.aliases)]
    if not offered:
        raise unknown("resource of the Ray cluster", demand.name or "cpu", sorted(largest))
    chosen, room = offered[0], int(largest[offered[0].resource])
    if demand.units and demand.units > room:
        raise InputError(f"no node has {demand.units} of {chosen.resource}: the most is {room}")
    return msgspec.structs.replace(chosen, units=demand.units or min(chosen.units, room))
