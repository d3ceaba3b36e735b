"""The slots that `--devices` names on a host."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mpconsole.core.devices import slurm
from mpconsole.core.devices.cards import Card, Cards, find_cards
from mpconsole.core.devices.machine import HERE, Machine
from mpconsole.core.devices.supervisor import Pins, Slot, hardware, pinned
from mpconsole.core.devices.vendors import device_config
from mpconsole.core.errors import InputError
from mpconsole.core.quantities import span_of

CPU = "cpu"
STAND_IN = "stand-in"
WHOLE_HOST = "host"
MAX_SLOTS = 1024

_CPUS = re.compile(r"cpus?(?:[*x](\d{1,9})|:?\d{1,9})?|(\d{1,9})[*x]cpus?")
_CARDS = re.compile(r"(?P<vendor>[a-z]+)?[:/]?(?:(?P<span>\d+(?:[.-]+\d+)?)|all|\*)?")
_ANY_VENDOR = (None, "all", "auto", "gpu", "gpus")
_SPELLINGS = "write all, 0,1, 0-3, cuda:0, rocm:0, tt:1, host, cpu or cpu*4"


@dataclass(frozen=True)
class Slots:
    slots: list[Slot]
    warnings: list[str]


def slots_for(devices: str | None, env: Mapping[str, str], machine: Machine = HERE) -> Slots:
    """`env` is what the children will get, so a variable that hides cards there is respected."""
    if (words := device_words(WHOLE_HOST if devices is None else devices)) == [WHOLE_HOST]:
        cards = find_cards(env, machine)
        return Slots([_whole_host(cards)], _warnings(cards))
    cpus = [_CPUS.fullmatch(word) for word in words]
    if all(cpus):
        count = sum(int(found[1] or found[2] or 1) for found in cpus if found)
        return Slots(_cpu_slots(_checked(count), env, machine), [])
    if any(cpus):
        raise InputError(f"--devices {devices} mixes the CPU with cards: choose one kind")
    return _card_slots(words, find_cards(env, machine))


def inherited(machine: Machine) -> dict[str, str]:
    """Those of a host's variables that bear on its slots."""
    return machine.variables([*device_config().hiding, *slurm.VARIABLES, "OMP_NUM_THREADS"])


def names_cpu(devices: str | None) -> bool:
    return devices is not None and all(map(_CPUS.fullmatch, device_words(devices)))


def device_words(devices: str) -> list[str]:
    """The items of a list, however it is spaced, bracketed or quoted."""
    text = re.sub(r"\s*([-*:])\s*", r"\1", devices.lower().replace("/dev/tenstorrent/", "tt:"))
    if words := re.findall(r"[^\s,;\[\]()'\"]+", text):
        return words
    raise InputError(f"--devices names no device: {_SPELLINGS}")


def _whole_host(cards: Cards) -> Slot:
    """It takes every card that is ours, since a user's test may open a whole mesh."""
    pins: dict[str, str | None] = {}
    for name, vendor in device_config().vendors.items():
        if any(card.vendor == name for card, _ in cards.hidden):
            pins |= vendor.bus_order  # so that the cards that it gets are those that we lock
        if any(card.vendor == name for card in cards.others):
            ours = ",".join(card.id for card in cards.visible if card.vendor == name)
            pins |= pinned(vendor.pins, ours)
    if not cards.visible:
        return Slot(CPU, "0", {CPU: CPU}, pins)
    return _slot(cards.visible, pins)


def _warnings(cards: Cards) -> list[str]:
    if cards.visible or not cards.others:
        return cards.problems
    return [*cards.problems, "Slurm gave this job no card, so it runs on the CPU: ask with --gres"]


def _slot(cards: list[Card], pins: Pins) -> Slot:
    return Slot(
        name=",".join(card.name for card in cards),
        id=",".join(card.id for card in cards),
        locks={card.lock: card.name for card in cards},
        pins=pins,
        hardware=hardware(card.model for card in cards),
        number=",".join(card.number for card in cards),
    )


def _cpu_slots(count: int, env: Mapping[str, str], machine: Machine) -> list[Slot]:
    pins = dict(device_config().cpu_pins)
    if count == 1:
        return [Slot(CPU, "0", {CPU: CPU}, pins)]
    # Left alone, each child would start a thread for every core.
    pins["OMP_NUM_THREADS"] = env.get("OMP_NUM_THREADS", str(max(1, machine.cores() // count)))
    return [Slot(f"{CPU}:{index}", str(index), {CPU: CPU}, pins) for index in range(count)]


def _card_slots(words: list[str], cards: Cards) -> Slots:
    wanted = list(_wanted(words))
    if not cards.visible and any(word.startswith("gpu") for word in words):
        raise _absent("GPU", cards)
    if wanted == [(None, None)] and not (cards.visible or cards.problems):
        return Slots([_whole_host(cards)], _warnings(cards))
    if cards.bare_host and all(vendor is None and index is not None for vendor, index in wanted):
        pins, names = device_config().stand_in_pins, {f"{STAND_IN}:{i}": str(i) for _, i in wanted}
        _refuse_repeats([str(index) for _, index in wanted])
        slots = [Slot(name, index, {name: name}, pins) for name, index in names.items()]
        return Slots(slots, [f"this host has no cards: devices {','.join(words)} are stand-ins"])
    chosen = [card for vendor, index in wanted for card in _matching(vendor, index, cards)]
    _refuse_repeats([card.name for card in chosen])
    vendors = sorted({card.vendor for card in chosen})
    if len(vendors) > 1:
        raise InputError(
            f"--devices spans {' and '.join(vendors)} cards: say which, as {vendors[0]}:0"
        )
    vendor = device_config().vendors[vendors[0]]
    pins = {**vendor.pins, **vendor.bus_order}
    return Slots([_slot([card], pins) for card in chosen], cards.problems)


def _wanted(words: list[str]) -> Iterator[tuple[str | None, int | None]]:
    """Vendors and numbers, where None is any. In `cuda:0,1` the vendor carries over."""
    vendors = {
        alias: name
        for name, each in device_config().vendors.items()
        for alias in (name, *each.aliases)
    }
    vendor = None
    for word in words:
        found = _CARDS.fullmatch(word)
        if not found or found["vendor"] not in (*vendors, *_ANY_VENDOR):
            raise InputError(f"cannot read the device {word!r}: {_SPELLINGS}")
        vendor = vendors.get(found["vendor"], vendor)
        if found["span"] is None:
            yield vendor, None
            continue
        _checked(len(span := span_of(found["span"])))
        yield from ((vendor, index) for index in span)


def _matching(vendor: str | None, index: int | None, cards: Cards) -> list[Card]:
    def matches(card: Card) -> bool:
        return vendor in (None, card.vendor) and index in (None, card.reading.index)

    if found := list(filter(matches, cards.visible)):
        return found
    for card, setting in cards.hidden:
        if matches(card):
            raise InputError(f"{card.name} is hidden by {setting}: {_choices(cards)}")
    name = ":".join(str(part) for part in (vendor, index) if part is not None)
    raise _absent(f"device {name}".strip(), cards)


def _absent(what: str, cards: Cards) -> InputError:
    return InputError(f"no {what} on this host: {'; '.join([*cards.problems, _choices(cards)])}")


def _choices(cards: Cards) -> str:
    return f"choose from {', '.join([*(card.name for card in cards.visible), CPU])}"


def _checked(count: int) -> int:
    if not 1 <= count <= MAX_SLOTS:
        raise InputError(f"--devices must name from 1 to {MAX_SLOTS} slots, in rising ranges")
    return count


def _refuse_repeats(names: list[str]) -> None:
    _checked(len(names))
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"--devices names {name} twice, and timed work never shares a device")
