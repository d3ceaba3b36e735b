"""The slots that `--devices` names."""

import re

import msgspec

from mpconsole.core.errors import InputError


class Slot(msgspec.Struct, frozen=True):
    name: str
    locks: tuple[str, ...]
    pins: dict[str, str] = {}  # variables that show a child this card alone


def slots_for(devices: str | None) -> list[Slot]:
    if devices is None or devices == "cpu":
        return [Slot("cpu", ("cpu",))]
    if found := re.fullmatch(r"cpu\*([1-9]\d{0,2})", devices):
        return [Slot(f"cpu:{index}", ("cpu",)) for index in range(int(found[1]))]
    raise InputError(f"no device {devices!r} on this host")
