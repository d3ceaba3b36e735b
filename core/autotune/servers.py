"""Which card a table is for, by the rules with which vLLM and SGLang name their files."""

import re
from functools import cache
from pathlib import Path

import msgspec

from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.files.home import CONFIGS

_ALIASES = CONFIGS / "kernels" / "servers.yaml"
# A down projection's table ends in `_down`, wherever the card's name stands.
_DEVICE = re.compile(r"(?:^|,)device(?:_name)?=([^,]+?)(?:,|(?:_down)?$)")


class _Alias(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    card: str
    name: str
    table: str = ""


def other_card(table: Path, card: str) -> str:
    """The card that the file is named for, unless a server on this one would read it."""
    if not (card and (found := _DEVICE.search(table.stem))):
        return ""
    names = {re.sub(r"[\s/]+", "_", card), card.replace(" ", "_")}
    for alias in _aliases():
        if re.search(alias.card, card.replace("_", " ")) and re.search(alias.table, table.name):
            names.add(alias.name)
    return "" if found[1] in names else found[1].replace("_", " ")


@cache
def _aliases() -> list[_Alias]:
    return convert(read_yaml(_ALIASES), list[_Alias], _ALIASES)
