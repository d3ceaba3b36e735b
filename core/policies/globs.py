"""Globs on dotted names: checking them, and moving them between modules and parameters."""

import re
from collections.abc import Callable
from fnmatch import fnmatchcase, translate
from functools import lru_cache

from mpconsole.core.errors import InputError

MAX_GLOB_LENGTH = 512

_TOKEN = re.compile(r"\[!?+\]?+[^\]]*\]|.", re.DOTALL)
_OUT_OF_PLACE = re.compile(r"[\s;=:\x00-\x1f\x7f]")


def check_glob(glob: str) -> None:
    if not glob:
        raise InputError("the glob is empty: use * to match every module")
    if len(glob) > MAX_GLOB_LENGTH:
        raise InputError(f"the glob is longer than the limit of {MAX_GLOB_LENGTH} characters")
    if stray := _OUT_OF_PLACE.search(glob):
        raise InputError(f"the glob {glob!r} holds {stray[0]!r}, which no module name does")
    if "[" in _TOKEN.findall(glob):
        raise InputError(f"the glob {glob!r} opens a [ that it never closes")


@lru_cache(maxsize=8192)
def matcher(glob: str) -> Callable[[str], object]:
    """A case-sensitive test of a whole name, in which `*` crosses dots."""
    return re.compile(translate(glob)).match


def without_suffix(glob: str, suffix: str) -> list[str]:
    """Globs that, together, match a name exactly when `glob` matches that name plus `suffix`."""
    tokens = _TOKEN.findall(glob)
    heads = []
    for cut in range(len(tokens) + 1):
        if fnmatchcase(suffix, "".join(tokens[cut:])):
            # A star at the cut may stretch over the end of the name as well as the suffix.
            end = cut + 1 if tokens[cut : cut + 1] == ["*"] else cut
            heads.append("".join(tokens[:end]))
    heads = [head for head in dict.fromkeys(heads) if head]
    return ["*"] if "*" in heads else heads
