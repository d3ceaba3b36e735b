"""Lists of names as fewer globs that match those names and no others."""

import re
from collections.abc import Collection, Iterable
from glob import escape
from itertools import groupby

from mpconsole.core.policies.globs import matcher

_FIRST_INDEX = re.compile(r"(?<=\.)(?:0|[1-9][0-9]*)(?=\.|$)")
_ANY_INDEX = re.compile(r"(?<=\.)[0-9]+(?=\.|$)")


def shortest_globs(names: Iterable[str], universe: Collection[str]) -> list[str]:
    """Globs that match exactly `names` among `universe`. Only indices are generalised."""
    chosen = dict.fromkeys(names)
    others = [name for name in universe if name not in chosen]
    families: dict[str, list[str]] = {}
    for name in chosen:
        families.setdefault(_ANY_INDEX.sub("*", escape(name)), []).append(name)
    globs = []
    for glob, members in families.items():
        if len(members) > 1 and not any(map(matcher(glob), others)):
            globs.append(glob)
        else:
            globs += _by_digit_classes(members)
    return globs


def _by_digit_classes(names: list[str]) -> list[str]:
    """Names that differ only in a layer's last digit, as `layers.1[0-35].mlp`."""
    digits: dict[tuple[str, str], list[int]] = {}
    for name in map(escape, names):
        if index := _FIRST_INDEX.search(name):
            last = index.end() - 1
            digits.setdefault((name[:last], name[last + 1 :]), []).append(int(name[last]))
        else:
            digits[name, ""] = []
    return [before + _digit_class(found) + after for (before, after), found in digits.items()]


def _digit_class(digits: list[int]) -> str:
    text = ""
    for _, run in groupby(enumerate(sorted(digits)), lambda pair: pair[1] - pair[0]):
        span = [str(digit) for _, digit in run]
        text += f"{span[0]}-{span[-1]}" if len(span) > 2 else "".join(span)
    return f"[{text}]" if len(digits) > 1 else text
