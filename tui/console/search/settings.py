"""The Model, Policy and Device panes: the search that the start key would run."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from textual.app import ComposeResult
from textual.widget import Widget

from mpconsole.core.errors import InputError
from mpconsole.core.measure.models import CatalogEntry, catalog
from mpconsole.core.precision.formats import number_format
from mpconsole.core.precision.inventory import presets
from mpconsole.core.precision.targets import load_target, target_names
from mpconsole.core.quantities import byte_size
from mpconsole.core.runs.spec import revised
from mpconsole.core.search.spec import SearchSpec
from mpconsole.tui.console import look
from mpconsole.tui.console.widgets.columns import Column
from mpconsole.tui.console.widgets.form import Field, Form, spec_field

# Settings that fit one model or one target, and so do not outlive it.
_BOUND_TO = {
    "model": ("pin", "scores", "output", "results", "checkpoint"),
    "target": ("pin", "scores", "output", "results", "checkpoint"),
}
# Each choice: the setting that it asks for, how it reads, and an example.
_GOALS = [
    ("relative", "Keep a share of the baseline's accuracy", "90%"),
    ("threshold", "Keep accuracy at a threshold", "85"),
    ("share", "Lower a share of the weights, and lose least", "50%"),
]
_DEVICES = [
    ("", "The emulator, on this host's CPU or GPU", ""),
    ("test", "Your pytest test, on a real device", "tests/benchmark/test_llms.py::test_llama"),
    ("command", "Any command that prints a TOP1 line", "python measure.py {config}"),
]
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


class Settings(Widget):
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
                spec_field(spec, "corpus", "default text"),
            ]
        )
        self.policy.remark = _formats(spec.target, spec.workdir)
        self.policy.set_rows(
            [
                Field("goal", spec.goal_text.removeprefix("keep "), edit=self.pick_goal),
                replace(spec_field(spec, "target"), edit=self.pick_target),
                spec_field(spec, "round"),
                spec_field(spec, "policy", "none"),
                spec_field(spec, "pin", "nothing"),
                spec_field(spec, "strategy"),
                spec_field(spec, "metric"),
                spec_field(spec, "scores", "on demand"),
                spec_field(spec, "output", "default path"),
            ]
        )
        elsewhere = spec.workdir not in ("", str(Path.cwd()))
        own_code = [spec_field(spec, "python", "ours"), spec_field(spec, "reset_command", "none")]
        self.device.set_rows(
            [
                Field("trial", spec.device_name, edit=self.pick_device),
                *([spec_field(spec, "workdir")] if elsewhere else []),
                spec_field(spec, "devices", "this host"),
                spec_field(spec, "ray", "this host only"),
                spec_field(spec, "timeout"),
                spec_field(spec, "retries"),
                *([spec_field(spec, "windows")] if spec.emulated else own_code),
            ]
        )

    async def pick_model(self) -> None:
        from mpconsole.tui.console.dialogs.picker import Picker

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
        from mpconsole.tui.console.dialogs.picker import Picker

        columns: list[Column[str]] = [
            Column("", str),
            Column("", lambda name: _formats(name, self.spec.workdir), style=look.MUTED),
        ]

        def choose(name: str) -> None:
            self.change({"target": name})

        await self.app.push_screen(Picker("Target", columns, target_names(), choose, typed=str))

    async def pick_goal(self) -> None:
        await self._pick_then_ask("Goal", _GOALS)

    async def pick_device(self) -> None:
        await self._pick_then_ask("Where trials run", _DEVICES)

    async def _pick_then_ask(self, heading: str, choices: list[tuple[str, str, str]]) -> None:
        from mpconsole.tui.console.dialogs.picker import Picker
        from mpconsole.tui.console.dialogs.prompt import Prompt

        def choose(choice: tuple[str, str, str]) -> object:
            name, reads, example = choice
            cleared = {other: None for other, _, _ in choices if other}
            if not name:
                self.change(cleared)
                return None

            def accept(text: str) -> None:
                self.change(cleared | {name: text})

            now = str(spec_field(self.spec, name).value)
            return self.app.push_screen(Prompt(reads, now, accept, f"such as {example}"))

        columns: list[Column[tuple[str, str, str]]] = [
            Column("", lambda choice: choice[1]),
            Column("", lambda choice: choice[0] and f"--{choice[0]}", style=look.MUTED),
        ]
        await self.app.push_screen(Picker(heading, columns, choices, choose))
