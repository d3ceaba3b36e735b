"""The accelerator cards of this host, and which of them an environment may use."""

import shutil
import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from glob import glob
from pathlib import Path

from mpconsole.core.devices.vendors import (
    CardReport,
    Tool,
    ToolError,
    ToolTimeout,
    Vendor,
    device_config,
    read_cards,
)
from mpconsole.core.files import cache

# The answers of tools that report nothing that changes, by the tool's path.
_settled: dict[str, list[CardReport]] = {}


@dataclass(frozen=True)
class Card:
    vendor: str
    id: str  # as the vendor's variable takes it
    reading: CardReport

    @property
    def name(self) -> str:
        return f"{self.vendor}:{self.reading.index}"

    @property
    def model(self) -> str:
        return self.reading.model or device_config().vendors[self.vendor].model

    @property
    def lock(self) -> str:
        by_serial = device_config().vendors[self.vendor].lock_by_serial and self.reading.serial
        return by_serial or self.name


@dataclass
class Cards:
    visible: list[Card] = field(default_factory=list)
    hidden: list[tuple[Card, str]] = field(default_factory=list)  # each with the setting to blame
    problems: list[str] = field(default_factory=list)

    @property
    def bare_host(self) -> bool:
        """No card, and no sign that there should be one."""
        return not (self.visible or self.hidden or self.problems)


def find_cards(env: Mapping[str, str]) -> Cards:
    """Blocks while the vendors' tools run, each for its timeout at most."""
    found = Cards()
    for name, vendor in device_config().vendors.items():
        cards = [Card(name, str(each.index), each) for each in _readings(vendor, found.problems)]
        for variables in vendor.visible if cards else ():
            if variable := next((variable for variable in variables if variable in env), None):
                words = [word.strip() for word in env[variable].split(",")]
                shown = _among(cards, words) if vendor.by_address else _listed(name, cards, words)
                setting = f"{variable}={env[variable]}"
                found.hidden += [(card, setting) for card in cards if card not in shown]
                cards = shown
        found.visible += cards
    return found


def hardware(models: Iterable[str]) -> str:
    """One name for a job's cards."""
    return " + ".join(sorted(set(models)))


def _readings(vendor: Vendor, problems: list[str]) -> list[CardReport]:
    failures, remembered = [], None
    for tool in vendor.tools:
        if path := shutil.which(tool.program):
            try:
                if readings := _ask(tool, path):
                    return readings
                failures.append(f"{tool.program} lists no card")
            except ToolError as error:
                failures.append(str(error))
                if isinstance(error, ToolTimeout):  # the cards are still there, and need locking
                    remembered = remembered or _last_answer(path)
    problems += failures
    return remembered or _from_nodes(vendor)


def _from_nodes(vendor: Vendor) -> list[CardReport]:
    nodes = glob(vendor.nodes)  # noqa: PTH207 (the pattern is absolute)
    links = (Path(vendor.node_address.format(node=Path(node).name)) for node in nodes)
    addresses = sorted(link.resolve().name if link.is_symlink() else "" for link in links)
    return [CardReport(index, address) for index, address in enumerate(addresses)]


def _ask(tool: Tool, path: str) -> list[CardReport]:
    readings = _settled.get(path) or read_cards(tool)
    if not tool.reports_load:
        _settled[path] = readings
    lasting = [CardReport(each.index, each.serial, each.model) for each in readings]
    if lasting != _last_answer(path):
        with suppress(OSError):
            cache.store("cards", _key(path), lasting)
    return readings


def _last_answer(path: str) -> list[CardReport] | None:
    return cache.load("cards", _key(path), list[CardReport])


def _key(path: str) -> str:
    return cache.digest(socket.gethostname(), path)


def _among(cards: list[Card], words: list[str]) -> list[Card]:
    """As Tenstorrent reads its variable: a set of places, and of parts of bus addresses."""

    def names(word: str, place: int, card: Card) -> bool:
        return int(word) == place if word.isdecimal() else word in card.reading.serial

    return [
        card
        for place, card in enumerate(cards)
        if any(names(word, place, card) for word in words if word)
    ]


def _listed(vendor: str, cards: list[Card], words: list[str]) -> list[Card]:
    """As CUDA and HIP read theirs: places or serials, up to the first that is neither."""
    shown: list[Card] = []
    for word in words:
        by_serial = [card for card in cards if word and card.reading.serial.startswith(word)]
        if word.isdecimal():
            named = cards[int(word) : int(word) + 1]
        elif word.startswith("MIG-"):  # a slice of a card, which the tool does not list
            named = [Card(vendor, word, CardReport(len(shown), word, "MIG slice"))]
        else:
            named = by_serial[:1]
        if not named or named[0] in shown:
            break
        shown += named
    return shown
