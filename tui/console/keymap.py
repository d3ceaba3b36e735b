"""The user's own keys, from keys.yaml: `run.cancel: X`, or `table.down: [down, n]`."""

import pkgutil
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path

import platformdirs
from textual.keys import Keys

from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import read_yaml
from mpconsole.tui import console
from mpconsole.tui.console.actions import REGISTRY, Action, Keymap

_MODIFIERS = ("ctrl", "shift", "alt")
_SPELLINGS = {"esc": "escape", "return": "enter", "pgup": "pageup", "pgdn": "pagedown"}


def keymap_path() -> Path:
    return platformdirs.user_config_path("mpconsole") / "keys.yaml"


def read_keymap() -> Keymap:
    path = keymap_path()
    if not path.exists():
        return {}
    document = read_yaml(path) or {}
    if not isinstance(document, dict):
        raise InputError(f"{path}: expected lines such as 'run.cancel: X'")
    keymap = {}
    for name, value in document.items():
        id = str(name).lower()
        if id in keymap:
            raise InputError(f"{path}: the action {id!r} appears twice; keep one")
        keys = [] if value is None else value if isinstance(value, list) else [value]
        keymap[id] = tuple(_key(key, f"{path}, {id}") for key in keys)
    return keymap


def check_ids(keymap: Keymap) -> None:
    """Refuse a name that no action has. Slow, since it imports the whole console."""
    for id in keymap.keys() - every_action().keys():
        nearest = get_close_matches(id, REGISTRY, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else "the help lists their names"
        raise InputError(f"{keymap_path()}: unknown action {id!r}: {hint}")


def every_action() -> dict[str, Action]:
    for module in pkgutil.walk_packages(console.__path__, f"{console.__name__}."):
        import_module(module.name)
    return REGISTRY


def _key(value: object, place: str) -> str:
    text = str(value)
    if len(text) == 1:
        return "space" if text == " " else text
    *modifiers, name = text.lower().split("+")
    name = _SPELLINGS.get(name, name)
    named = len(name) == 1 or name in {key.value for key in Keys}
    if not named or any(modifier not in _MODIFIERS for modifier in modifiers):
        raise InputError(f"{place}: {text!r} is not a key; write one such as x, X, f5 or ctrl+x")
    return "+".join([*modifiers, name])
