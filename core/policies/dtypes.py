"""The number formats of configs/formats.yaml, by any of their names."""

from functools import cache

import msgspec

from mpconsole.core.errors import unknown
from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.home import CONFIGS


class NumberFormat(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    bits: float
    short: str
    about: str
    block: int = 0
    aliases: tuple[str, ...] = ()
    ttnn: bool = False
    tt_xla: str = ""

    @property
    def spellings(self) -> tuple[str, ...]:
        names = (self.name, self.short, self.tt_xla, *self.aliases)
        return tuple(dict.fromkeys(name for name in names if name))

    def bytes_of(self, elements: int) -> float:
        return elements * self.bits / 8


@cache
def number_formats() -> tuple[NumberFormat, ...]:
    path = CONFIGS / "formats.yaml"
    entries = read_yaml(path).items()
    return tuple(convert({"name": name, **entry}, NumberFormat, path) for name, entry in entries)


def number_format(name: str) -> NumberFormat:
    try:
        return _by_spelling()[name.strip().lower()]
    except KeyError:
        raise unknown("dtype", name, _by_spelling()) from None


@cache
def _by_spelling() -> dict[str, NumberFormat]:
    return {spelling: entry for entry in number_formats() for spelling in entry.spellings}
