"""Inventories of models that are never built, from their modules' names alone."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.files.documents import convert, parse_json
from mpconsole.core.files.reading import read_text, user_path
from mpconsole.core.precision.globs import MAX_GLOB_LENGTH
from mpconsole.core.precision.inventory import Inventory, Weight, is_expert, role_of

# Whole blocks of every format, so that no target finds it ragged.
NOMINAL_SHAPE = (1024, 1024)

_NAME = re.compile(r"[\w/-]+(\.[\w/-]+)*")
_COMMENT = re.compile(r"(^|\s)#.*")
_BULLET = re.compile(r"^[-*]\s+")
_QUOTES = "\"'`‘’“”"
_JSON_START = re.compile(r"\s*\{")
# An index of its own, as in blocks.3.mlp; or else at the end of a word, as in block3.mlp.
_INDICES = (
    re.compile(r"(.*?(?:^|\.))([0-9]{1,4})(\.|$)"),
    re.compile(r"(.*?(?:layer|block|stage)s?_?)([0-9]{1,4})([._/]|$)", re.IGNORECASE),
)


class _Described(msgspec.Struct):
    used: dict[str, object]


def read_modules(path: Path) -> Inventory:
    """From a file of names, one a line, or the JSON of `Policy.describe()`.

    A name that is the parent of another is a module of its own: no rule for it reaches the other.
    """
    path = user_path(path)
    places: dict[str, str] = {}
    for place, name in _entries(read_text(path), path):
        if problem := _problem(name):
            raise InputError(f"{path}, {place}: {name[:80]!r} {problem}")
        if name in places:
            raise InputError(f"{path}, {place}: {name} is on {places[name]} too: list it once")
        places[name] = place
    if not places:
        raise InputError(f"{path} names no modules: give one a line, as in encoder.layer.0.mlp")
    names = list(places)
    weights = with_layers(
        [Weight(n, n, NOMINAL_SHAPE, role=role_of(n), expert=is_expert(n)) for n in names]
    )
    return Inventory(
        str(path), cache.digest(names), "unknown", layer_count(weights), weights, sized=False
    )


def with_layers(weights: Sequence[Weight]) -> tuple[Weight, ...]:
    layers = layers_by_name([weight.module for weight in weights])
    return tuple(replace(w, layer=layer) for w, layer in zip(weights, layers, strict=True))


def layers_by_name(modules: Sequence[str]) -> list[int | None]:
    """Each module's layer, by its first index. A second stack, such as a decoder, counts on."""
    found = [next(filter(None, (p.match(name) for p in _INDICES)), None) for name in modules]
    stacks: dict[str, set[int]] = {}
    for match in filter(None, found):
        stacks.setdefault(match[1], set()).add(int(match[2]))
    nested = {match[1] for match in found if match and match[3]}
    starts, start = {}, 0
    for stack, indices in stacks.items():
        if len(indices) > 1 or stack in nested:  # a lone classifier.1 is no layer
            starts[stack], start = start, start + max(indices) + 1
    return [starts[m[1]] + int(m[2]) if m and m[1] in starts else None for m in found]


def layer_count(weights: Sequence[Weight]) -> int:
    return max((weight.layer + 1 for weight in weights if weight.layer is not None), default=0)


def _entries(text: str, path: Path) -> Iterator[tuple[str, str]]:
    """Each name, after its place in the file."""
    if _JSON_START.match(text):
        used = convert(parse_json(text, path), _Described, path).used
        if not used:
            raise InputError(f"{path} has no used modules: describe the policy after a model's run")
        yield from ((f"module {number}", name) for number, name in enumerate(used, 1))
        return
    lines = [_COMMENT.sub("", line).strip() for line in text.split("\n")]
    filled = [index for index, line in enumerate(lines) if line]
    if filled and lines[filled[0]].startswith("[") and lines[filled[-1]].endswith("]"):
        lines[filled[0]] = lines[filled[0]][1:]  # a list from Python or JSON
        lines[filled[-1]] = lines[filled[-1]][:-1]
    for number, line in enumerate(lines, 1):
        for cell in re.split("[,;]", _BULLET.sub("", line)):
            if name := cell.strip().strip(_QUOTES).strip():
                yield f"line {number}", name


def _problem(name: str) -> str | None:
    if re.search(r"\w\[\d+\]", name):
        return "has brackets, which a policy reads as a glob: have the port resolve it as NAME.0"
    if re.search(r"[*?]|\[.*\]", name):
        return "is a glob: list each module by its whole name"
    if len(name) > MAX_GLOB_LENGTH:
        return f"is longer than the limit of {MAX_GLOB_LENGTH} characters"
    if not _NAME.fullmatch(name):
        return "is not a module's name: give one a line, as in encoder.layer.0.mlp"
    return None
