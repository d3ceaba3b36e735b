"""Globs on dotted names: checking them, moving them from parameters to modules, finding few."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase, translate
from functools import lru_cache
from glob import escape
from typing import NamedTuple, TypeVar

from mpconsole.core.errors import InputError
from mpconsole.core.quantities import Ranges

K = TypeVar("K")

MAX_GLOB_LENGTH = 512

_TOKEN = re.compile(r"\[!?+\]?+[^\]]*\]|.", re.DOTALL)
_WILDCARD = re.compile(r"\[!?+\]?+[^\]]*\]|[*?]")
_OUT_OF_PLACE = re.compile(r"[\s;=:\x00-\x1f\x7f]")

_FIRST_INDEX = re.compile(r"(?<=\.)(?:0|[1-9][0-9]*)(?=\.|$)")
_DIGIT = re.compile(r"([0-9])")
_ANY_INDEX = re.compile(r"(?<=\.)[0-9]+(?=\.|$)")
_LAYER_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.|$)|[0-9]+(?=[._/])")  # not the 1 of a last fc1


def family(name: str) -> str:
    """A glob for the name in every layer."""
    return _LAYER_NUMBER.sub("*", escape(name))


def check_glob(glob: str) -> None:
    if not glob:
        raise InputError("the glob is empty: use * to match every module")
    if len(glob) > MAX_GLOB_LENGTH:
        raise InputError(f"the glob is longer than the limit of {MAX_GLOB_LENGTH} characters")
    if stray := _OUT_OF_PLACE.search(glob):
        raise InputError(f"the glob {glob!r} holds {stray[0]!r}, which no module name does")
    if "[" in _TOKEN.findall(glob):
        raise InputError(f"the glob {glob!r} opens a [ that it never closes")


@lru_cache(maxsize=1 << 15)
def matcher(glob: str) -> Callable[[str], object]:
    """A case-sensitive test of a whole name, in which `*` crosses dots."""
    return re.compile(translate(glob)).match


class GlobSet:
    """Finds the globs that match a name, without trying them all.

    A part of a glob that lies between dots and has no wildcard must be a part of the name too. So
    globs are filed in a tree by such parts, and only those on a name's own branches are tried.
    """

    def __init__(self, globs: Iterable[str]) -> None:
        self._exact: dict[str, list[int]] = {}
        self._tree = _Branch({}, [])
        for position, glob in enumerate(globs):
            if not _WILDCARD.search(glob):
                self._exact.setdefault(glob, []).append(position)
                continue
            branch = self._tree
            for part in _WILDCARD.sub("*", glob).split("."):
                if "*" not in part:
                    branch = branch.children.setdefault(part, _Branch({}, []))
            branch.globs.append((position, glob))

    def matching(self, name: str) -> list[int]:
        """Their positions, in order."""
        branches = [self._tree]
        for part in name.split("."):
            branches += [branch.children[part] for branch in branches if part in branch.children]
        wild = {at for branch in branches for at, glob in branch.globs if matcher(glob)(name)}
        return sorted(wild.union(self._exact.get(name, ())))

    def first_matches(self, names: Iterable[str]) -> dict[int, str]:
        """For the position of each glob that matches any of `names`, the first of those."""
        found: dict[int, str] = {}
        for name in names:
            for position in self.matching(name):
                found.setdefault(position, name)
        return found


class _Branch(NamedTuple):
    children: dict[str, "_Branch"]
    globs: list[tuple[int, str]]


def without_suffix(glob: str, suffix: str) -> list[str]:
    """Globs that, together, match a name exactly when `glob` matches that name plus `suffix`."""
    if not _WILDCARD.search(glob):
        return [glob.removesuffix(suffix)] if glob.endswith(suffix) and glob != suffix else []
    tokens = _TOKEN.findall(glob)
    heads = []
    for cut in range(len(tokens) + 1):
        rest = tokens[cut:]
        if len(rest) - rest.count("*") <= len(suffix) and fnmatchcase(suffix, "".join(rest)):
            # A star at the cut may stretch over the end of the name as well as the suffix.
            end = cut + 1 if tokens[cut : cut + 1] == ["*"] else cut
            heads.append("".join(tokens[:end]))
    heads = [head for head in dict.fromkeys(heads) if head]
    return ["*"] if "*" in heads else heads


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


def shadowing_globs(
    classes: Mapping[K, Sequence[str]], universe: Collection[str]
) -> list[tuple[str, K]]:
    """Few globs that give each name its class, if the first match wins. The last is the default.

    Each family gets one glob, behind its exceptions.
    """
    *_, default = classes
    class_of = {name: key for key, names in classes.items() for name in names}
    families: dict[str, list[str]] = {}
    for name in class_of:
        families.setdefault(family(name), []).append(name)
    exceptions: dict[K, list[str]] = {key: [] for key in classes}
    general = []
    for glob, members in families.items():
        usual = Counter(class_of[name] for name in members).most_common(1)[0][0]
        if len(members) == 1 or set(filter(matcher(glob), universe)) - set(members):
            usual = default
        general += [(glob, usual)] * (usual != default)
        for name in members:
            exceptions[class_of[name]] += [name] * (class_of[name] != usual)
    exact = [(glob, key) for key, names in exceptions.items() for glob in _by_digit_classes(names)]
    return exact + general


def exact_globs(names: Iterable[str]) -> list[str]:
    """Few globs that match these names and no other, for when the others are not known.

    Names that differ in one digit share a class of digits, as in `blocks.1[0-35].mlp.fc[12]`.
    """
    alike: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for name in names:
        pieces = _DIGIT.split(escape(name))
        between, digits = tuple(pieces[::2]), tuple(pieces[1::2])
        alike.setdefault(between, []).append(digits)
    globs = []
    for between, rows in alike.items():
        for place in reversed(range(len(between) - 1)):
            rows = _joined_at(place, rows)
        for row in rows:
            pairs = zip(between, (*row, ""), strict=True)
            globs.append("".join(text + digits for text, digits in pairs))
    return globs


def _joined_at(place: int, rows: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Rows that differ only in the digit at this place become one, with a class of digits there."""
    digits: dict[tuple[tuple[str, ...], tuple[str, ...]], list[int]] = {}
    for row in rows:
        digits.setdefault((row[:place], row[place + 1 :]), []).append(int(row[place]))
    return [(*before, _digit_class(found), *after) for (before, after), found in digits.items()]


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
    spans = Ranges.of(digits).spans
    text = "".join(f"{s[0]}-{s[-1]}" if len(s) > 2 else "".join(map(str, s)) for s in spans)
    return f"[{text}]" if len(digits) > 1 else text
