"""The one registry of what keys do. It feeds key presses, the footer, the help and the palette.

An action is a method of a widget, a screen or the app. It is on offer while the focus is inside
its owner, and where two share a key, the owner nearer to the focus wins.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

Method = TypeVar("Method", bound=Callable[..., object])
Keymap = Mapping[str, tuple[str, ...]]


@dataclass(frozen=True)
class Action:
    id: str
    keys: tuple[str, ...]
    label: str
    help: str
    footer: bool
    unless: Callable[[Any], str] | None
    method: str


@dataclass(frozen=True)
class Offer:
    """An action, its owner, and the keys that reach it from the present focus."""

    action: Action
    owner: object
    keys: tuple[str, ...]

    @property
    def obstacle(self) -> str:
        """Why the action cannot run now; empty if it can."""
        return self.action.unless(self.owner) if self.action.unless else ""

    def run(self) -> object:
        return getattr(self.owner, self.action.method)()


REGISTRY: dict[str, Action] = {}


def action(
    id: str,
    keys: str,
    label: str,
    help: str = "",
    *,
    footer: bool = False,
    unless: Callable[[Any], str] | None = None,
) -> Callable[[Method], Method]:
    """Register a method as `id` (`group.name`), on the space-separated `keys`.

    `unless` takes the owner and gives the reason why the action is disabled, or "".
    """

    def register(method: Method) -> Method:
        described = help or label.capitalize()
        entry = Action(id, tuple(keys.split()), label, described, footer, unless, method.__name__)
        REGISTRY[id] = vars(method)["action"] = entry
        return method

    return register


@cache
def _declared(owner: type) -> tuple[Action, ...]:
    by_id: dict[str, Action] = {}
    for base in owner.__mro__:
        if not base.__module__.startswith("textual."):
            found = (getattr(member, "action", None) for member in vars(base).values())
            for entry in found:
                if isinstance(entry, Action):
                    by_id.setdefault(entry.id, entry)
    return tuple(by_id.values())


def offers(owners: Iterable[object], keymap: Keymap, taken: Callable[[str], bool]) -> list[Offer]:
    """The actions of `owners`, from the focus outwards. No key is offered twice, or if `taken`."""
    found: dict[str, Offer] = {}
    for owner in owners:
        kind: type = type(owner)
        for entry in _declared(kind):
            found.setdefault(entry.id, Offer(entry, owner, keymap.get(entry.id, entry.keys)))
    # A key that the user chose beats a default one, wherever that is.
    holder: dict[str, str] = {}
    for offer in sorted(found.values(), key=lambda offer: offer.action.id not in keymap):
        for key in offer.keys:
            holder.setdefault(key, "" if taken(key) else offer.action.id)
    return [
        replace(offer, keys=tuple(key for key in offer.keys if holder[key] == id))
        for id, offer in found.items()
    ]
