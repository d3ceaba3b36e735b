"""Named values, one a line. Enter flips a switch, offers the choices, or asks for text."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from mpconsole.core.runs.secrets import BY_FORM, CARRIERS, Secrets
from mpconsole.core.runs.settings import settings_of, typed
from mpconsole.core.runs.spec import RunSpec
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.widgets.table import Column, Rows


@dataclass(frozen=True)
class Field:
    name: str
    value: str | bool
    hint: str = ""  # what an empty value means, or an example
    choices: Sequence[str] = ()
    edit: Callable[[], object] | None = None  # a dialog of the owner's own

    @property
    def text(self) -> str:
        if isinstance(self.value, bool):
            return "● on" if self.value else "○ off"
        secrets = Secrets.of({}) if self.name in CARRIERS else BY_FORM
        return secrets.mask(self.value) or self.hint


def spec_field(spec: RunSpec, name: str, *, example: bool = False) -> Field:
    """A setting as a form shows it. While it is empty, that is what this means, or an `example`."""
    setting = settings_of(type(spec))[name]
    hint = setting.about.example if example else setting.about.unset or "not set"
    return Field(name, _shown(msgspec.to_builtins(getattr(spec, name))), hint, setting.choices)


def _shown(value: Any) -> str | bool:
    if isinstance(value, bool | str):
        return value
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, ensure_ascii=False) if value else ""
    return "" if value is None else typed(value)


_COLUMNS: list[Column[Field]] = [
    Column("", lambda field: field.name, style=look.MUTED),
    Column(
        "",
        lambda field: field.text,
        style=lambda field: "" if field.value else look.MUTED,
        flexible=True,
    ),
]


class Form(Rows[Field]):
    """Gives `change` a field's name and its new text; `change` may refuse with InputError."""

    CURSOR_OUTLASTS_FOCUS = False

    def __init__(
        self, title: str, change: Callable[[str, str], object], *, id: str | None = None
    ) -> None:
        super().__init__(title, _COLUMNS, key=lambda field: field.name, id=id)
        self.remark = ""
        self._change = change

    def note(self) -> str:
        more = "▼" if len(self.rows) > self.size.height else ""
        return f"{self.remark} {more}".strip() if self.remark else super().note()

    @action("table.open", "enter", "change", "Change this setting", footer=True)
    def open_row(self) -> object:
        return self.current and self.edit(self.current)

    def edit(self, field: Field) -> object:
        def change(text: str) -> object:
            return self._change(field.name, text)

        if field.edit:
            return field.edit()
        if isinstance(field.value, bool):
            return change("false" if field.value else "true")
        if field.choices:
            return self.app.ask_choice(field.name, field.choices, change)
        return self.app.ask_text(field.name, field.value, change, field.hint)
