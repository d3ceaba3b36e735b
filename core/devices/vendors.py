"""The vendors of `configs/devices.yaml`, and asking their tools for cards.

A tool may hang, as it does when a card has.
"""

import csv
import functools
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from mpconsole.core.devices.machine import Machine
from mpconsole.core.devices.processes import describe_exit
from mpconsole.core.devices.supervisor import Pins
from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.quantities import number
from mpconsole.core.streams.lines import printable

_JSON_START = re.compile(r"^\s*(\{|\[\s*[{\]])", re.M)  # warnings and progress bars come first
_NUMBER = re.compile(r"\d+(\.\d+)?")


class Tool(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A program that lists cards: as CSV with these `columns`, or else as JSON with `fields`."""

    command: str
    timeout: float = 10.0
    reports_load: bool = True
    columns: tuple[str, ...] = ()
    cards_under: str = ""
    fields: dict[str, str] = {}
    memory_unit: int = 1
    more: "Tool | None" = None  # gives further fields of the same cards

    @property
    def program(self) -> str:
        return self.command.split()[0]


class Vendor(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    model: str  # for cards whose tool gives none
    aliases: tuple[str, ...]
    visible: tuple[tuple[str, ...], ...]
    pins: Pins
    tools: tuple[Tool, ...]
    bus_order: Pins = {}  # makes its runtime count cards as its tool does
    pinned_by_serial: bool = False  # where every card has its own
    own_locks: bool = False  # named by a card's address or serial, and not by its number
    serial_as: str = ""  # how its variable spells a serial that the tool gives as a number
    by_address: bool = False
    nodes: str = ""
    node_address: str = ""
    topology: str = ""  # the driver's description of each card, in the runtime's order

    def narrowing(self, env: Mapping[str, str]) -> list[str]:
        """The variables that count in this environment, in the order in which they narrow."""
        firsts = (next((name for name in names if name in env), None) for names in self.visible)
        return [name for name in firsts if name]

    def spelt(self, serial: str) -> str:
        """As its variable takes a serial. A card that has none reports zero."""
        if not self.serial_as:
            return serial
        number = int(serial, 16) if re.fullmatch(r"0x[0-9a-fA-F]+", serial) else 0
        return self.serial_as.format(number) if number else ""


class Resource(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A Ray resource, of which `units` make one slot."""

    resource: str
    aliases: tuple[str, ...] = ()  # among them, the vendors whose cards it counts
    units: int = 1
    pins: Pins = {}


class TpuSigns(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    variables: dict[str, str]  # each with a pattern for its value
    bus: str
    chips: tuple[str, ...]


class DeviceConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    vendors: dict[str, Vendor]
    tpu: TpuSigns
    renumbering: tuple[str, ...]
    cpu_pins: Pins
    stand_in_pins: Pins
    ray: tuple[Resource, ...]

    @property
    def hiding(self) -> set[str]:
        """The variables that hide cards."""
        return {name for each in self.vendors.values() for names in each.visible for name in names}


@functools.cache
def device_config() -> DeviceConfig:
    path = CONFIGS / "devices.yaml"
    return convert(read_yaml(path), DeviceConfig, path)


class ToolError(Exception):
    """One line on why a tool gave no list of cards."""


class ToolTimeout(ToolError):
    pass


class CardReport(msgspec.Struct, frozen=True):
    """What a tool says of one card."""

    index: int
    serial: str = ""
    model: str = ""
    address: str = ""  # on the bus
    load: float | None = None  # percent
    memory_used: int | None = None  # bytes
    memory_total: int | None = None


def read_cards(tool: Tool, machine: Machine) -> list[CardReport]:
    rows = _rows(tool, machine)
    if tool.more:
        with suppress(ToolError):  # the cards are there all the same
            more = {row.get("index"): row for row in _rows(tool.more, machine)}
            rows = [more.get(row.get("index"), {}) | row for row in rows]
    if "index" not in (tool.columns or tool.fields):
        on_bus = sorted((row for row in rows if row.get("serial")), key=lambda row: row["serial"])
        rows = [row | {"index": str(index)} for index, row in enumerate(on_bus)]
    return [reading for row in rows if (reading := _reading(row, tool.memory_unit))]


def _rows(tool: Tool, machine: Machine) -> list[dict[str, str]]:
    text = _output(tool, machine)
    try:
        rows = _csv_rows(tool, text) if tool.columns else _json_rows(tool, text)
    except (ValueError, csv.Error):
        raise ToolError(f"{tool.program} printed no list of cards: {_first_line(text)}") from None
    return [{name: value for name, value in row.items() if "N/A" not in value} for row in rows]


def _output(tool: Tool, machine: Machine) -> str:
    variable = "MPCONSOLE_TOOL_TIMEOUT"
    seconds = number(os.environ.get(variable) or tool.timeout, variable)
    # tt-smi would list only the cards that its variable leaves, and number them from 0.
    code, out, errors = machine.run(tool.command, seconds, sorted(device_config().hiding))
    if code is None:
        raise ToolTimeout(f"{tool.program} gave no answer in {seconds:g} s")
    if code:
        cause = _first_line(errors + "\n" + out)
        raise ToolError(f"{tool.program} failed ({describe_exit(code)}): {cause}")
    return out


def _csv_rows(tool: Tool, text: str) -> list[dict[str, str]]:
    lines = csv.reader(text.splitlines(), skipinitialspace=True)
    rows = [cells for cells in lines if len(cells) == len(tool.columns)]
    if text.strip() and not rows:
        raise ValueError
    return [dict(zip(tool.columns, cells, strict=True)) for cells in rows]


def _json_rows(tool: Tool, text: str) -> list[dict[str, str]]:
    if not (start := _JSON_START.search(text)):
        raise ValueError
    cards, _ = json.JSONDecoder().raw_decode(text, start.start(1))
    if isinstance(cards, dict):
        cards = cards.get(tool.cards_under, cards)
    if isinstance(cards, dict):
        cards = [card | {"key": key} for key, card in cards.items() if isinstance(card, dict)]
    if not isinstance(cards, list):
        raise ValueError
    return [{name: _at(card, path) for name, path in tool.fields.items()} for card in cards]


def _at(value: Any, path: str) -> str:
    """A path may stop short at a plain value: older tools leave out the `value` level."""
    for step in path.lower().split("."):
        if isinstance(value, dict):
            value = {key.lower(): item for key, item in value.items()}.get(step)
    return "" if value is None else str(value)


def _reading(row: dict[str, str], memory_unit: int) -> CardReport | None:
    index, load, used, total = (
        float(found[0]) if (found := _NUMBER.search(row.get(name, ""))) else None
        for name in ("index", "load", "memory_used", "memory_total")
    )
    if index is None:
        return None
    return CardReport(
        int(index),
        printable(row.get("serial", "")).strip(),
        printable(row.get("model", "")).strip(),
        printable(row.get("address", "")).strip(),
        load,
        None if used is None else round(used * memory_unit),
        None if total is None else round(total * memory_unit),
    )


def _first_line(text: str) -> str:
    return printable(text.strip().partition("\n")[0])[:200] or "it printed nothing"
