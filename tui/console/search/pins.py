"""Pins chosen on the map, as the globs that a person would have typed."""

import re
from contextlib import suppress

from mpconsole.core.errors import InputError
from mpconsole.core.precision.targets import Group
from mpconsole.core.search.space import pinned_groups

_LAYER = re.compile(r"(?<=\.)\d+(?=\.)")


def pinned_by(globs: tuple[str, ...], groups: list[Group]) -> set[str]:
    """A glob that matches nothing pins nothing here; starting the search reports it."""
    names: set[str] = set()
    for glob in globs:
        with suppress(InputError):
            names |= pinned_groups((glob,), groups)
    return names


def toggled(globs: tuple[str, ...], names: set[str], groups: list[Group]) -> tuple[str, ...]:
    """`globs` with these groups pinned or, if they all are already, freed."""
    before = pinned_by(globs, groups)
    wanted = before - names if names <= before else before | names
    kept = [glob for glob in globs if pinned_by((glob,), groups) <= wanted]
    covered = pinned_by(tuple(kept), groups)
    for group in groups:
        if group.name in wanted - covered:
            for glob in _widest_first(group.name):
                if (reached := pinned_by((glob,), groups)) <= wanted:
                    kept = [old for old in kept if not set() < pinned_by((old,), groups) <= reached]
                    kept.append(glob)
                    covered |= reached
                    break
    return tuple(kept)


def _widest_first(name: str) -> list[str]:
    layer = _LAYER.search(name)
    return [_LAYER.sub("*", name, count=1), f"{name[: layer.end()]}.*", name] if layer else [name]
