"""Matching the cards that a vendor's tool lists with those that its runtime opens.

The two may count in different orders, so a number means the same card to both only by luck.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from msgspec.structs import replace

from mpconsole.core.devices.machine import Machine
from mpconsole.core.devices.vendors import CardReport, Vendor


@dataclass(frozen=True)
class Opened:
    """A card that the runtime can open."""

    reading: CardReport
    id: str  # names this card, and no other, in the vendor's variable


def as_the_runtime_counts(
    vendor: Vendor, readings: Sequence[CardReport], machine: Machine
) -> list[Opened]:
    """In the runtime's order, and without those that it cannot open."""
    if vendor.topology and readings:
        readings = _in_drivers_order(readings, machine.read(vendor.topology))
    serials = [vendor.spelt(each.serial) for each in readings]
    distinct = all(serials) and len(set(serials)) == len(serials)
    if vendor.pinned_by_serial and distinct and not _nodes_agree(vendor, serials, machine):
        return list(map(Opened, readings, serials))
    return [Opened(each, str(place)) for place, each in enumerate(readings)]


def _nodes_agree(vendor: Vendor, addresses: list[str], machine: Machine) -> bool:
    """Whether each card's device node bears its number.

    Tenstorrent's runtime took nodes' numbers, and no addresses, until February 2026. It now
    counts by bus. Where the two agree, a number is right for any release.
    """
    if not vendor.nodes:
        return False
    by_bus = {str(place): address for place, address in enumerate(addresses)}
    return machine.addresses(vendor.nodes, vendor.node_address) == by_bus


def _in_drivers_order(readings: Sequence[CardReport], files: dict[str, str]) -> list[CardReport]:
    """AMD's runtime counts its driver's nodes, and takes each card's UUID from them."""
    by_address = {each.address.lower(): each for each in readings}
    nodes = dict(_gpu_nodes(files))
    if not nodes or len(by_address) < len(readings) or not nodes.keys() <= by_address.keys():
        return list(readings)
    return [
        replace(by_address[address], serial=hex(unique_id)) for address, unique_id in nodes.items()
    ]


def _gpu_nodes(files: dict[str, str]) -> Iterator[tuple[str, int]]:
    """Each one's bus address and unique id. A card that we may not open has no readable file."""
    for path in sorted(files, key=lambda path: int(PurePosixPath(path).parent.name)):
        node = {name: int(value) for name, value in re.findall(r"(\w+) (\d+)", files[path])}
        if node.get("simd_count"):  # a CPU has none
            bus, slot = divmod(node["location_id"], 256)
            device, function = divmod(slot, 8)
            address = f"{node.get('domain', 0):04x}:{bus:02x}:{device:02x}.{function}"
            yield address, node.get("unique_id", 0)
