"""This host's devices as they are now: who holds each, and how busy it is."""

import os

import msgspec
import psutil

from mpconsole.core.devices import locks
from mpconsole.core.devices.cards import Card, find_cards
from mpconsole.core.devices.locks import Holder
from mpconsole.core.devices.slots import CPU, STAND_IN
from mpconsole.core.units import byte_size


class Device(msgspec.Struct, frozen=True):
    name: str
    model: str
    lock: str
    load: float | None = None  # percent
    memory_used: int | None = None  # bytes
    memory_total: int | None = None
    holder: Holder | None = None

    @property
    def memory(self) -> str:
        sizes = (self.memory_used, self.memory_total)
        return " of ".join(byte_size(size) for size in sizes if size is not None)


class Survey(msgspec.Struct, frozen=True):
    devices: list[Device]
    problems: list[str]


def survey() -> Survey:
    """The visible cards, or else the CPU. It blocks while the vendors' tools run."""
    cards = find_cards(os.environ)
    hidden = [f"{card.name} is hidden by {setting}" for card, setting in cards.hidden]
    devices = [_card(card) for card in cards.visible] or [_cpu()]
    return Survey(with_holders(devices), cards.problems + hidden)


def with_holders(devices: list[Device]) -> list[Device]:
    """The devices with their holders as of now, which is cheap to learn.

    The CPU of a host with cards, and stand-ins, are listed for as long as a run holds them.
    """
    lasting = [d for d in devices if d.name != CPU and not d.name.startswith(STAND_IN)]
    cpu = next((device for device in devices if device.name == CPU), None) or _cpu()
    stand_ins = [Device(name, "no card", name) for name in locks.names(f"{STAND_IN}:")]
    now = [
        msgspec.structs.replace(device, holder=locks.holder_of(device.lock))
        for device in (*lasting, cpu, *stand_ins)
    ]
    return [
        device for place, device in enumerate(now) if device.holder or place < (len(lasting) or 1)
    ]


def _card(card: Card) -> Device:
    now = card.reading
    return Device(card.name, card.model, card.lock, now.load, now.memory_used, now.memory_total)


def _cpu() -> Device:
    cores, memory = os.cpu_count() or 1, psutil.virtual_memory()
    load = min(100, round(100 * os.getloadavg()[0] / cores))
    return Device(CPU, f"{cores} cores", CPU, load, memory.total - memory.available, memory.total)
