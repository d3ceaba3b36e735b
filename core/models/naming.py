"""What configs/models.yaml says: presets, and what a module's name means."""

from functools import cache

import msgspec

from mpconsole.core.files.documents import convert, read_yaml
from mpconsole.core.home import CONFIGS
from mpconsole.core.models.inventory import Role


class Preset(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    model: str
    bytes: int
    about: str


class _Known(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    presets: tuple[Preset, ...]
    roles: dict[Role, tuple[str, ...]]
    experts: frozenset[str]
    kept: dict[str, frozenset[str]]


def presets() -> tuple[Preset, ...]:
    return _known().presets


def role_of(module: str) -> Role:
    for role, endings in _known().roles.items():
        if any(f".{module}".endswith(f".{ending}") for ending in endings):
            return role
    return "other"


def is_expert(module: str) -> bool:
    return not _known().experts.isdisjoint(module.split("."))


def reason_to_keep(module: str) -> str | None:
    """Why this module's parameters are never lowered, if its name says so."""
    parts = module.split(".")
    return next((why for why, names in _known().kept.items() if not names.isdisjoint(parts)), None)


@cache
def _known() -> _Known:
    path = CONFIGS / "models.yaml"
    return convert(read_yaml(path), _Known, path)
