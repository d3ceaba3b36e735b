"""What `configs/devices.yaml` says of vendors, their tools and cluster resources."""

import functools
from collections.abc import Mapping

import msgspec

from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.home import CONFIGS

# Variables for a child. `{ids}` stands for its cards, and None removes a variable.
Pins = Mapping[str, str | None]


class Tool(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A program that lists cards: as CSV with these `columns`, or else as JSON with `fields`."""

    command: str
    timeout: float = 10.0
    reports_load: bool = True
    columns: tuple[str, ...] = ()
    cards_under: str = ""
    fields: dict[str, str] = {}
    memory_unit: int = 1

    @property
    def program(self) -> str:
        return self.command.split()[0]


class Vendor(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    model: str  # for cards whose tool gives none
    aliases: tuple[str, ...]
    visible: tuple[tuple[str, ...], ...]
    pins: Pins
    tools: tuple[Tool, ...]
    lock_by_serial: bool = False
    nodes: str = ""


class Resource(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A Ray resource, of which `units` make one slot."""

    resource: str
    aliases: tuple[str, ...] = ()  # among them, the vendors whose cards it counts
    units: int = 1
    pins: Pins = {}


class Presets(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    vendors: dict[str, Vendor]
    cpu_pins: Pins
    stand_in_pins: Pins
    ray: tuple[Resource, ...]


@functools.cache
def presets() -> Presets:
    path = CONFIGS / "devices.yaml"
    return convert(read_yaml(path), Presets, path)
