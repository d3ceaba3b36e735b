"""The one registry of what keys do. It feeds key presses, the footer, the help and the palette.

An action is a method of a widget, a screen or the app. It is on offer while the focus is inside
its owner, and where two share a key, the owner nearer to the focus wins.
"""

import asyncio
import inspect
import re
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeVar

from rich.text import Text
from textual.app import App
from textual.widget import AwaitMount

from mpconsole.core.errors import InputError, RunError
from mpconsole.tui.completion import Completer
from mpconsole.tui.console import look

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., object])
Keymap = Mapping[str, tuple[str, ...]]

_KEY_NAMES = {"escape": "esc", "up": "↑", "down": "↓", "left": "←", "right": "→"}
_ACTION_NAME = re.compile(r"\{(\w+\.\w+)\}")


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


def key_name(key: str) -> str:
    return _KEY_NAMES.get(key, key)


class ActionApp(App[None], inherit_bindings=False):
    """All that a widget or a dialog may ask of the app that shows it."""

    keymap: Keymap

    @abstractmethod
    def offers(self) -> list[Offer]:
        """The actions within reach of the focus, nearest first."""

    @abstractmethod
    def refresh_keys(self) -> None:
        """Bring the footer up to date, after something changed what is disabled."""

    @abstractmethod
    def ask_text(
        self,
        heading: str,
        text: str,
        accept: Callable[[str], object],
        placeholder: str = "",
        *,
        live: bool = False,
        complete: Completer | None = None,
    ) -> AwaitMount:
        """With `live`, `accept` gets the text as it is typed."""

    @abstractmethod
    def ask_choice(
        self, heading: str, choices: Sequence[str], choose: Callable[[str], object], current: str
    ) -> AwaitMount: ...

    def with_keys(self, text: str) -> Text:
        """`text`, with each `{action.name}` in it replaced by that action's key."""
        line = Text()
        for index, part in enumerate(_ACTION_NAME.split(text)):
            if index % 2 == 0:
                line.append(part)
            elif keys := self.keymap.get(part, REGISTRY[part].keys if part in REGISTRY else ()):
                line.append(key_name(keys[0]), f"not dim {look.KEY}")
            else:
                line.append(part)
        return line

    async def perform(self, offer: Offer) -> None:
        if offer not in self.offers():  # a second click, say, on a dialog that the first has closed
            return
        if obstacle := offer.obstacle:
            self.notify(f"Cannot {offer.action.label}: {obstacle}.", severity="warning")
        else:
            await self.attempt(offer.run)

    async def attempt(self, step: Callable[[], object]) -> None:
        """Run `step`, which may be async. What the user can put right is shown, not raised."""
        try:
            outcome = step()
            if inspect.iscoroutine(outcome) or isinstance(outcome, AwaitMount):
                await outcome
        except (InputError, RunError, OSError) as error:
            self.notify(str(error), severity="error")
        self.refresh_keys()

    def in_background(
        self, work: Callable[[], T], then: Callable[[T], object], *, saying: str = ""
    ) -> None:
        """Run blocking `work` in a thread, and give its result to `then` back on this one."""

        async def steps() -> None:
            result = await asyncio.to_thread(work)
            if saying:
                self.notify("")
            await self.attempt(lambda: then(result))

        if saying:
            self.notify(saying, timeout=0)
        self.run_worker(self.attempt(steps))

    def when_answered(self, ask: Callable[[], T], then: Callable[[T], object]) -> None:
        """As `in_background`, for a question to a host or a tool, which quitting need not await."""
        answer: Future[T] = Future()

        def work() -> None:
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(ask())
                except Exception as error:
                    answer.set_exception(error)

        async def steps() -> None:
            result = await asyncio.wrap_future(answer)
            await self.attempt(lambda: then(result))

        threading.Thread(target=work, daemon=True).start()
        self.run_worker(self.attempt(steps))

    def back_in_pane(self) -> bool:
        """Undo the focused pane's filter or search, or else the zoom. False if there is none."""
        back: Any = getattr(self.focused, "back", None)
        if back and back():
            return True
        zoomed = self.screen.maximized is not None
        self.screen.minimize()
        return zoomed
