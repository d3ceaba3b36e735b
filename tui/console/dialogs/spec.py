"""Every setting of a spec of any kind, read the way that `rerun --set` reads them."""

import json
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import inspect
from textual.app import ComposeResult

from mpconsole.core.runs.spec import RunSpec, revised, spec_values
from mpconsole.tui.console.actions import action
from mpconsole.tui.console.dialogs.dialog import Dialog
from mpconsole.tui.console.widgets.form import Field, Form


def spec_field(spec: RunSpec, name: str, hint: str = "not set") -> Field:
    """A setting as a form shows it, with the choices that its type allows."""
    declared = next(field for field in msgspec.structs.fields(spec) if field.name == name)
    info = inspect.type_info(declared.type)
    types = info.types if isinstance(info, inspect.UnionType) else (info,)
    choices = [str(v) for t in types if isinstance(t, inspect.LiteralType) for v in t.values]
    return Field(name, _shown(msgspec.to_builtins(getattr(spec, name))), hint, choices)


def _shown(value: Any) -> str | bool:
    if isinstance(value, bool | str):
        return value
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, ensure_ascii=False) if value else ""
    return "" if value is None else str(value).removesuffix(".0")


class SpecDialog(Dialog[None]):
    """Stays open until `start` calls back, so that a refused spec can be put right."""

    def __init__(
        self, heading: str, spec: RunSpec, start: Callable[[RunSpec, Callable[[], object]], None]
    ) -> None:
        super().__init__(heading)
        self.spec = spec
        self._start = start
        self._form = Form("", self._change)
        self._list_fields()

    def body(self) -> ComposeResult:
        yield self._form

    def _list_fields(self) -> None:
        names = sorted(spec_values(self.spec), key=lambda name: name in RunSpec.__struct_fields__)
        self._form.set_rows([spec_field(self.spec, name) for name in names])

    def _change(self, name: str, text: str) -> None:
        self.spec = revised(self.spec, {name: text})
        self._list_fields()

    @action("spec.start", "s", "start", "Start a run with these settings", footer=True)
    def start(self) -> None:
        self._start(self.spec, lambda: self.is_active and self.dismiss(None))
