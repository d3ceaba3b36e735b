"""The Model, Policy and Device panes: the search that the start key would run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from textual import getters
from textual.app import ComposeResult
from textual.widget import Widget

from mpconsole.core.errors import InputError
from mpconsole.core.measure.models import CatalogEntry, catalog
from mpconsole.core.precision.inventory import presets
from mpconsole.core.precision.levels import level_names, parse_levels, wider_levels
from mpconsole.core.precision.targets import load_target, target_names
from mpconsole.core.quantities import byte_size
from mpconsole.core.runs.settings import settings_of
from mpconsole.core.runs.spec import REMOTE_SETTINGS, revised
from mpconsole.core.search.spec import SearchSpec
from mpconsole.tui.console import look
from mpconsole.tui.console.actions import ActionApp
from mpconsole.tui.console.dialogs.dialog import Picker
from mpconsole.tui.console.widgets.form import Field, Form, spec_field
from mpconsole.tui.console.widgets.table import Column

# Settings that fit one model or one target, and so do not outlive it.
_BOUND_TO = {
    "model": ("pin", "scores", "output", "results", "checkpoint"),
    "modules": ("corpus", "round", "pin", "scores", "output", "results", "checkpoint"),
    "target": ("pin", "scores", "output", "results", "checkpoint"),
}
# Each goal, with the settings that it takes the place of.
_ACCURACIES, _SIZES, _OBJECTIVES = (
    ("relative", "threshold", "require"),
    ("share", "fit"),
    ("maximize", "minimize"),
)
_GOALS = {
    **dict.fromkeys(_ACCURACIES, (*_ACCURACIES, *_SIZES)),
    **dict.fromkeys(_SIZES, (*_ACCURACIES, *_SIZES, *_OBJECTIVES)),
    **dict.fromkeys(_OBJECTIVES, _SIZES),
    "": (*_ACCURACIES, *_SIZES, *_OBJECTIVES),
}
_DEFAULT_GOAL = "Back to the default goal"
_DEVICES = {"": ("test", "command", "figure", "pattern"), "test": (), "command": ()}
_FIDELITIES = "HiFi4,HiFi2,LoFi"
_EMULATOR = "The emulator, on this host's CPU or GPU"
_MODEL_COLUMNS: list[Column[CatalogEntry]] = [
    Column("", lambda entry: entry.model, flexible=True, narrowest=40),
    Column("", lambda entry: entry.bytes or None, byte_size, right=True),
    Column("", lambda entry: "on disk" if entry.cached else "", style=look.GOOD),
    Column("", lambda entry: entry.about, style=look.MUTED, optional=True),
]


@cache
def _formats(target: str, workdir: str, levels: str | None = None) -> str:
    try:
        loaded = load_target(target, workdir)
        chosen = parse_levels(levels, loaded) if levels else (loaded.high, loaded.low)
    except InputError:
        return ""
    return (" → " if len(chosen) == 2 else ",").join(level_names(chosen))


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

    def describe_model(self, spec: SearchSpec, size: str) -> None:
        self._sizes[spec.modules or spec.model] = size
        self._list_fields()

    def change(self, changes: Mapping[str, object]) -> None:
        spec = revised(self.spec, changes)
        if "target" in changes:
            target = load_target(spec.target, spec.workdir)
            if spec.levels and "levels" in changes:
                parse_levels(spec.levels, target)
        for name, dependants in _BOUND_TO.items():
            if getattr(spec, name) != getattr(self.spec, name):
                spec = revised(spec, dict.fromkeys(dependants))
        self.adopt(spec)
        self._changed()

    def change_one(self, name: str, text: str) -> None:
        self.change({name: text})

    def _list_fields(self) -> None:
        spec = self.spec
        self.model.remark = self._sizes.get(spec.modules or spec.model, "")
        self.model.set_rows(
            [
                Field("name", spec.model_name, edit=self.pick_model),
                spec_field(spec, "env_prefix" if spec.modules else "corpus"),
            ]
        )
        self.policy.remark = _formats(spec.target, spec.workdir, spec.levels)
        self.policy.set_rows(
            [
                Field("goal", spec.goal_text.removeprefix("keep "), edit=self.pick_goal),
                replace(spec_field(spec, "levels"), edit=self.pick_levels),
                replace(spec_field(spec, "target"), edit=self.pick_target),
                spec_field(spec, "round"),
                spec_field(spec, "policy"),
                spec_field(spec, "pin"),
                spec_field(spec, "effort"),
                spec_field(spec, "max_trials"),
                spec_field(spec, "strategy"),
                spec_field(spec, "metric"),
                spec_field(spec, "scores"),
                spec_field(spec, "output"),
            ]
        )
        elsewhere = spec.workdir not in ("", str(Path.cwd()))
        told = ("figure",) if spec.modules else ("figure", "env_prefix")
        own_test = ("python", "reset_command", "pattern", "confirm", "trust", "devices_per_trial")
        particular = ("memory", "windows", "products", "protocol") if spec.emulated else own_test
        self.device.set_rows(
            [
                Field("trial", spec.device_name, edit=self.pick_device),
                *(spec_field(spec, name) for name in told if not spec.emulated),
                *([spec_field(spec, "workdir")] if elsewhere else []),
                spec_field(spec, "devices"),
                *(spec_field(spec, name) for name in REMOTE_SETTINGS),
                spec_field(spec, "timeout"),
                spec_field(spec, "retries"),
                *(spec_field(spec, name) for name in particular),
            ]
        )

    async def pick_model(self) -> None:
        def choose(entry: CatalogEntry) -> None:
            if entry.bytes:
                self._sizes.setdefault(entry.model, byte_size(entry.bytes))
            listed = self.spec.path(entry.model).is_file()
            self.change(
                {"modules": entry.model, "target": "ttnn"} if listed else {"model": entry.model}
            )

        def typed(text: str) -> CatalogEntry:
            return CatalogEntry(text, 0, False, "as typed")

        hint = "type a Hugging Face name, a folder, or a file of modules"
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

    async def pick_levels(self) -> None:
        def choose(levels: str) -> None:
            target = self.spec.target
            if levels == _FIDELITIES and load_target(target, self.spec.workdir).fixed_math:
                target = "ttnn"
            self.change({"levels": levels, "target": target})

        own = load_target(self.spec.target, self.spec.workdir)
        wider = wider_levels((own.high, own.low), own)
        columns: list[Column[str]] = [Column("", lambda text: text or "the target's two")]
        choices = ["", *filter(None, [wider]), _FIDELITIES]
        hint = "type dtypes or precisions, highest first"
        await self.app.push_screen(
            Picker("Levels", columns, choices, choose, typed=str, placeholder=hint)
        )

    async def pick_goal(self) -> None:
        await self._pick_then_ask("Goal", _GOALS, _DEFAULT_GOAL)

    async def pick_device(self) -> None:
        await self._pick_then_ask("Where trials run", _DEVICES, _EMULATOR)

    async def _pick_then_ask(
        self, heading: str, clears: Mapping[str, Sequence[str]], plain: str
    ) -> None:
        """One of some settings, each of which `clears` others. No name stands for `plain`."""
        abouts = {name: settings_of(SearchSpec)[name].about for name in clears if name}

        def reads(name: str) -> str:
            return abouts[name].help.removesuffix(".") if name else plain

        def choose(name: str) -> object:
            cleared = dict.fromkeys(clears[name])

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
        await self.app.push_screen(Picker(heading, columns, list(clears), choose))
