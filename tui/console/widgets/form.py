"""Named values, one a line. Enter flips a switch, offers the choices, or asks for text."""

import json
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.runs.secrets import BY_FORM, CARRIERS, Secrets
from mpconsole.core.runs.settings import About, assignments, settings_of, typed
from mpconsole.core.runs.spec import RunSpec, S, revised
from mpconsole.tui.completion import completer_for
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.widgets.columns import Column
from mpconsole.tui.console.widgets.table import Explained


@dataclass(frozen=True)
class Field:
    name: str
    value: str | bool  # as it is typed
    hint: str = ""  # what an empty value means, or an example
    choices: Sequence[str] = ()
    edit: Callable[[], object] | None = None  # a dialog of the owner's own
    about: About = About("")  # noqa: RUF009
    shown: str = ""  # where that reads better than the value
    is_heading: bool = False

    @property
    def text(self) -> str:
        if isinstance(self.value, bool):
            return "● on" if self.value else "○ off"
        secrets = Secrets.of({}) if self.name in CARRIERS else BY_FORM
        return secrets.mask(self.shown or self.value) or self.hint


def heading(title: str, remark: str = "") -> Field:
    return Field(title, "", remark, is_heading=True)


def spec_field(spec: RunSpec, name: str, *, example: bool = False) -> Field:
    """A setting as a form shows it. While it is empty, that is what this means, or an `example`."""
    setting, value = settings_of(type(spec))[name], getattr(spec, name)
    hint = setting.about.example if example else setting.about.unset or "not set"
    text = _as_typed(name, msgspec.to_builtins(value))
    return Field(name, text, hint, setting.choices, about=setting.about, shown=setting.text(value))


def edited(spec: S, name: str, text: str) -> S:
    """What is typed is the whole value: `env` is replaced, where `rerun --set` adds to it."""
    if name != "env" or text.startswith("{"):
        return revised(spec, {name: text})
    try:
        return revised(spec, {name: assignments(shlex.split(text), name)})
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"cannot read env: {error}") from None


def _as_typed(name: str, value: Any) -> str | bool:
    if isinstance(value, bool | str):
        return value
    if name == "env":
        return " ".join(f"{variable}={shlex.quote(text)}" for variable, text in value.items())
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, ensure_ascii=False) if value else ""
    return "" if value is None else typed(value)


_COLUMNS: list[Column[Field]] = [
    Column(
        "",
        lambda field: field.name if field.is_heading else f" {field.name}",
        style=lambda field: look.HEADING if field.is_heading else look.MUTED,
    ),
    Column(
        "",
        lambda field: field.text,
        style=lambda field: "" if field.value else look.MUTED,
        flexible=True,
    ),
]


class Form(Explained[Field]):
    """Gives `change` a field's name and its new text; `change` may refuse with InputError."""

    CURSOR_OUTLASTS_FOCUS = False

    def __init__(
        self, title: str, change: Callable[[str, str], object], *, id: str | None = None
    ) -> None:
        super().__init__(title, _COLUMNS, key=lambda field: field.name, id=id)
        self._change = change

    def can_rest_on(self, row: Field) -> bool:
        return not row.is_heading

    def searched_text(self, row: Field) -> str:
        return f"{super().searched_text(row)} {row.about.help}"

    def explanation(self, row: Field) -> str:
        return row.about.help + f" Such as {row.about.example}" * bool(row.about.example)

    @action("table.open", "enter", "change", "Change this setting", footer=True)
    def open_row(self) -> object:
        field = self.current
        return self.edit(field) if field and not field.is_heading else None

    def edit(self, field: Field) -> object:
        def change(text: str) -> object:
            return self._change(field.name, text)

        if field.edit:
            return field.edit()
        if isinstance(field.value, bool):
            return change("false" if field.value else "true")
        about = field.about
        title = f"{field.name}: {about.help}" if about.help else field.name
        if field.choices:
            return self.app.ask_choice(title, field.choices, change, field.value or field.hint)
        hint = f"such as {about.example}" if about.example else field.hint
        completer = completer_for(about.metavar)
        return self.app.ask_text(title, field.value, change, hint, complete=completer)
