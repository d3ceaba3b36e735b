"""The accelerator cards of a host, and which of them an environment may use."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from mpconsole.core.devices import slurm
from mpconsole.core.devices.machine import HERE, Machine
from mpconsole.core.devices.numbering import as_the_runtime_counts
from mpconsole.core.devices.vendors import (
    CardReport,
    ToolError,
    ToolTimeout,
    Vendor,
    device_config,
    read_cards,
)
from mpconsole.core.files import cache

_SLICE = "MIG-"  # starts the UUID of a slice of a card, which the tool does not list

# The answers of tools that report nothing that changes, by the tool's path.
_settled: dict[tuple[Machine, str], list[CardReport]] = {}


@dataclass(frozen=True)
class Card:
    vendor: str
    id: str  # as the vendor's variable takes it
    reading: CardReport

    @property
    def name(self) -> str:
        return f"{self.vendor}:{self.reading.index}"

    @property
    def number(self) -> str:
        """As the vendor's tool takes it, which knows a MIG slice only by its UUID."""
        return self.id if self.id.startswith(_SLICE) else str(self.reading.index)

    @property
    def model(self) -> str:
        return self.reading.model or device_config().vendors[self.vendor].model

    @property
    def serial(self) -> str:
        """As the vendor's variable takes it."""
        return device_config().vendors[self.vendor].spelt(self.reading.serial)

    @property
    def lock(self) -> str:
        """The partitions of an AMD card share its serial, and have addresses of their own."""
        lasting = self.reading.address.lower() or self.serial
        return lasting if lasting and device_config().vendors[self.vendor].own_locks else self.name


@dataclass
class Cards:
    visible: list[Card] = field(default_factory=list)
    hidden: list[tuple[Card, str]] = field(default_factory=list)  # each with the setting to blame
    problems: list[str] = field(default_factory=list)
    # Those of the hidden that are other jobs', and that no variable keeps a child from opening.
    others: list[Card] = field(default_factory=list)

    @property
    def bare_host(self) -> bool:
        """No card, and no sign that there should be one."""
        return not (self.visible or self.hidden or self.problems)

    def hide(self, cards: list[Card], shown: list[Card], cause: str) -> list[Card]:
        """Note the cause for each of `cards` that is not among `shown`, and return those."""
        kept = {card.reading for card in shown}
        gone = [card for card in cards if card.reading not in kept]
        self.hidden += [(card, cause) for card in gone]
        return gone


def find_cards(env: Mapping[str, str], machine: Machine = HERE) -> Cards:
    """Blocks while the vendors' tools run, each for its timeout at most."""
    found = Cards()
    for name, vendor in device_config().vendors.items():
        readings = _readings(vendor, machine, found.problems)
        opened = as_the_runtime_counts(vendor, readings, machine)
        cards = [Card(name, each.id, each.reading) for each in opened]
        open_numbers = {card.reading.index for card in cards}
        closed = [Card(name, "", each) for each in readings if each.index not in open_numbers]
        found.hide(closed, [], "the kernel, which does not let this process open it")
        if cards:
            shown = _left_by_variables(cards, env, found)
            found.visible += _left_by_slurm(cards, shown, env, machine, found)
    return found


def _left_by_variables(cards: list[Card], env: Mapping[str, str], found: Cards) -> list[Card]:
    name = cards[0].vendor
    vendor = device_config().vendors[name]
    for variable in vendor.narrowing(env):
        words = [word.strip() for word in env[variable].split(",")]
        shown = _among(cards, words) if vendor.by_address else _listed(name, cards, words)
        found.hide(cards, shown, f"{variable}={env[variable]}")
        cards = shown
    return cards


def _left_by_slurm(
    cards: list[Card], shown: list[Card], env: Mapping[str, str], machine: Machine, found: Cards
) -> list[Card]:
    """Those of `shown` that the job was given. `cards` are all the node's."""
    if (job := slurm.allocation(env)) is None:
        return shown
    listed = bool(device_config().vendors[cards[0].vendor].narrowing(env))
    places = job.places(len(cards), listed=listed, node_cores=machine.cpu()[0])
    others = {card.reading for place, card in enumerate(cards) if place not in places}
    given = [card for card in shown if card.reading not in others]
    cause = f"Slurm, which did not give it to job {job.job} (ask for cards with --gres)"
    found.others += found.hide(shown, given, cause)
    return given


def has_tpu(env: Mapping[str, str]) -> bool:
    """Of this host. A TPU is no card of ours: JAX takes all of a host's chips."""
    signs = device_config().tpu
    if any(re.fullmatch(value, env.get(name, ""), re.I) for name, value in signs.variables.items()):
        return True
    for device in Path(signs.bus).glob("*"):
        with suppress(OSError):
            ids = ((device / name).read_text().strip() for name in ("vendor", "device"))
            if ":".join(ids) in signs.chips:
                return True
    return False


def _readings(vendor: Vendor, machine: Machine, problems: list[str]) -> list[CardReport]:
    failures, remembered = [], None
    for tool in vendor.tools:
        if path := machine.which(tool.program):
            key = cache.digest(machine.name(), path)
            try:
                if readings := _settled.get((machine, path)) or read_cards(tool, machine):
                    if not tool.reports_load:
                        _settled[machine, path] = readings
                    _remember(key, readings)
                    return readings
                failures.append(f"{tool.program} lists no card")
            except ToolError as error:
                failures.append(str(error))
                if isinstance(error, ToolTimeout):  # the cards are still there, and need locking
                    remembered = remembered or cache.load("cards", key, list[CardReport])
    problems += failures
    if remembered or not vendor.nodes:
        return remembered or []
    addresses = sorted(machine.addresses(vendor.nodes, vendor.node_address).values())
    return [CardReport(index, address) for index, address in enumerate(addresses)]


def _remember(key: str, readings: list[CardReport]) -> None:
    lasting = [CardReport(each.index, each.serial, each.model, each.address) for each in readings]
    if lasting != cache.load("cards", key, list[CardReport]):
        with suppress(OSError):
            cache.store("cards", key, lasting)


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
        by_serial = [c for c in cards if word and c.serial.upper().startswith(word.upper())]
        if word.isdecimal():
            named = cards[int(word) : int(word) + 1]
        elif word.startswith(_SLICE):
            named = [Card(vendor, word, CardReport(len(shown), word, "MIG slice"))]
        else:
            named = [replace(card, id=card.serial) for card in by_serial[:1]]
        if not named or named[0].reading in (card.reading for card in shown):
            break
        shown += named
    return shown
