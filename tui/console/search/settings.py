"""The Model, Policy and Device panes: the search that the start key would run."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from textual import getters
from textual.app import ComposeResult
from textual.widget import Widget

from mpconsole.core.errors import InputError
from mpconsole.core.measure.models import CatalogEntry, catalog
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.inventory import presets
from mpconsole.core.precision.targets import load_target, target_names
from mpconsole.core.quantities import byte_size
from mpconsole.core.runs.settings import settings_of
from mpconsole.core.runs.spec import revised
from mpconsole.core.search.spec import SearchSpec
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import ActionApp
from mpconsole.tui.console.dialogs.dialog import Picker
from mpconsole.tui.console.widgets.form import Field, Form, spec_field
from mpconsole.tui.console.widgets.table import Column

# Settings that fit one model or one target, and so do not outlive it.
_BOUND_TO = {
    "model": ("pin", "scores", "output", "results", "checkpoint"),
    "target": ("pin", "scores", "output", "results", "checkpoint"),
}
_EMULATOR = "The emulator, on this host's CPU or GPU"
_MODEL_COLUMNS: list[Column[CatalogEntry]] = [
    Column("", lambda entry: entry.model, flexible=True, narrowest=40),
    Column("", lambda entry: entry.bytes or None, byte_size, right=True),
    Column("", lambda entry: "on disk" if entry.cached else "", style=look.GOOD),
    Column("", lambda entry: entry.about, style=look.MUTED, optional=True),
]


@cache
def _formats(target: str, workdir: str) -> str:
    try:
        loaded = load_target(target, workdir)
    except InputError:
        return ""
    return " → ".join(number_format(side.weights).short for side in (loaded.high, loaded.low))


class SearchForms(Widget):
    if TYPE_CHECKING:
        app = getters.app(ActionApp)

    def __init__(self, spec: SearchSpec, changed: Callable[[], object]) -> None:
        super().__init__()
        self.spec = spec
        self.model = Form("Model", self.change_one, id="model")
        self.policy = Form("Policy", self.change_one, id="policy")
        self.device = Form("Device", self.change_one, id="device")
        self._changed = changed
        self._sizes = {preset.model: byte_size(preset.bytes) for preset in presets()}
        self._list_fields()

    def compose(self) -> ComposeResult:
        yield from (self.model, self.policy, self.device)

    def adopt(self, spec: SearchSpec) -> None:
        self.spec = spec
        self._list_fields()

    def describe_model(self, model: str, size: str) -> None:
        self._sizes[model] = size
        self._list_fields()

    def change(self, changes: Mapping[str, object]) -> None:
        spec = revised(self.spec, changes)
        if "target" in changes:
            load_target(spec.target, spec.workdir)
        for name, dependants in _BOUND_TO.items():
            if getattr(spec, name) != getattr(self.spec, name):
                spec = revised(spec, dict.fromkeys(dependants))
        self.adopt(spec)
        self._changed()

    def change_one(self, name: str, text: str) -> None:
        self.change({name: text})

    def _list_fields(self) -> None:
        spec = self.spec
        self.model.remark = self._sizes.get(spec.model, "")
        self.model.set_rows(
            [
                Field("name", spec.model_name, edit=self.pick_model),
                spec_field(spec, "corpus"),
            ]
        )
        self.policy.remark = _formats(spec.target, spec.workdir)
        self.policy.set_rows(
            [
                Field("goal", spec.goal_text.removeprefix("keep "), edit=self.pick_goal),
                replace(spec_field(spec, "target"), edit=self.pick_target),
                spec_field(spec, "round"),
                spec_field(spec, "policy"),
                spec_field(spec, "pin"),
                spec_field(spec, "strategy"),
                spec_field(spec, "metric"),
                spec_field(spec, "scores"),
                spec_field(spec, "output"),
            ]
        )
        elsewhere = spec.workdir not in ("", str(Path.cwd()))
        own_test = ("python", "reset_command", "pattern", "confirm", "trust", "devices_per_trial")
        particular = ("windows", "products", "protocol") if spec.emulated else own_test
        self.device.set_rows(
            [
                Field("trial", spec.device_name, edit=self.pick_device),
                *([spec_field(spec, "workdir")] if elsewhere else []),
                spec_field(spec, "devices"),
                spec_field(spec, "ray"),
                spec_field(spec, "timeout"),
                spec_field(spec, "retries"),
                *(spec_field(spec, name) for name in particular),
            ]
        )

    async def pick_model(self) -> None:
        def choose(entry: CatalogEntry) -> None:
            if entry.bytes:
                self._sizes.setdefault(entry.model, byte_size(entry.bytes))
            self.change({"model": entry.model})

        def typed(text: str) -> CatalogEntry:
            return CatalogEntry(text, 0, False, "as typed")

        hint = "type any Hugging Face name or folder"
        await self.app.push_screen(
            Picker("Model", _MODEL_COLUMNS, catalog(), choose, typed=typed, placeholder=hint)
        )

    async def pick_target(self) -> None:
        columns: list[Column[str]] = [
            Column("", str),
            Column("", lambda name: _formats(name, self.spec.workdir), style=look.MUTED),
        ]

        def choose(name: str) -> None:
            self.change({"target": name})

        await self.app.push_screen(Picker("Target", columns, target_names(), choose, typed=str))

    async def pick_goal(self) -> None:
        await self._pick_then_ask("Goal", ["relative", "threshold", "share"])

    async def pick_device(self) -> None:
        await self._pick_then_ask("Where trials run", ["", "test", "command"])

    async def _pick_then_ask(self, heading: str, names: list[str]) -> None:
        """One of some settings that exclude each other. No name stands for the emulator."""
        abouts = {name: settings_of(SearchSpec)[name].about for name in names if name}
        cleared = dict.fromkeys(abouts)

        def reads(name: str) -> str:
            return abouts[name].help.removesuffix(".") if name else _EMULATOR

        def choose(name: str) -> object:
            def accept(text: str) -> None:
                self.change(cleared | {name: text})

            if not name:
                self.change(cleared)
                return None
            now = str(spec_field(self.spec, name).value)
            return self.app.ask_text(reads(name), now, accept, f"such as {abouts[name].example}")

        columns: list[Column[str]] = [
            Column("", reads, flexible=True),
            Column("", lambda name: name and f"--{name}", style=look.MUTED),
        ]
        await self.app.push_screen(Picker(heading, columns, names, choose))
