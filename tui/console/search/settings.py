"""The Settings pane: the search that the start key would run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.measure.models import CatalogEntry
from mpconsole.core.precision.gguf import LLAMA_CPP
from mpconsole.core.precision.inventory import presets
from mpconsole.core.precision.levels import level_names, parse_levels, wider_levels
from mpconsole.core.precision.targets import load_target, target_names
from mpconsole.core.quantities import byte_size
from mpconsole.core.runs.settings import About, settings_of
from mpconsole.core.runs.spec import revised
from mpconsole.core.search.spec import BOUND, SearchSpec
from mpconsole.tui.completion import completer_for, paths
from mpconsole.tui.console import look
from mpconsole.tui.console.dialogs.dialog import Picker
from mpconsole.tui.console.dialogs.model import model_picker
from mpconsole.tui.console.widgets.columns import Column
from mpconsole.tui.console.widgets.form import Field, Form, heading, spec_field

# Changing one of these clears the settings that were for its old value.
_BOUND_TO = {
    "model": BOUND,
    "modules": ("corpus", "corpus_field", "round", *BOUND),
    "target": ("runtime", *BOUND),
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
_DEVICES = {
    "": ("test", "command", "runtime", "figure", "pattern"),
    "test": (),
    "command": (),
    "runtime": ("figure", "pattern"),
}
_USUAL = {"runtime": LLAMA_CPP}  # what a prompt opens with, where one answer is nearly always right
_FIDELITIES = "HiFi4,HiFi2,LoFi"
_GGUF_LEVELS = ("q8_0,q6_k,q5_k,q4_k,q3_k,q2_k", "q8_0,q5_0,q4_0", "q8_0,q4_0")
_EMULATOR = "The emulator, on this host's CPU or GPU"
_ABOUT_MODEL = About("The model to lower: a Hugging Face name, a folder, or a file of modules.")
_ABOUT_GOAL = About("The accuracy to keep, a size to fit in, or a speed to seek.")
_ABOUT_DEVICE = About("What measures each config: the emulator, your own test, or llama.cpp.")


@cache
def _formats(target: str, workdir: str, levels: str | None = None) -> str:
    try:
        loaded = load_target(target, workdir)
        chosen = parse_levels(levels, loaded) if levels else (loaded.high, loaded.low)
    except InputError:
        return ""
    if loaded.levels and not levels:
        return f"{loaded.levels[0].short} … {loaded.levels[-1].short}"
    return (" → " if len(chosen) == 2 else ",").join(level_names(chosen))


class SearchForm(Form):
    """The settings that most searches need."""

    def __init__(self, spec: SearchSpec, changed: Callable[[], object]) -> None:
        super().__init__("Settings", lambda name, text: self.change({name: text}))
        self.spec = spec
        self._changed = changed
        self._sizes = {preset.model: byte_size(preset.bytes) for preset in presets()}
        self._list_fields()

    def adopt(self, spec: SearchSpec) -> None:
        self.spec = spec
        self._list_fields()

    def describe_model(self, spec: SearchSpec, size: str) -> None:
        self._sizes[spec.modules or spec.model] = size
        self._list_fields()

    def change(self, changes: Mapping[str, object]) -> None:
        spec = revised(self.spec, changes)
        if changes.get("runtime") and not load_target(spec.target, spec.workdir).writes_gguf:
            spec = revised(spec, {"target": LLAMA_CPP, "levels": None})
        if "target" in changes:
            target = load_target(spec.target, spec.workdir)
            if spec.levels and "levels" in changes:
                parse_levels(spec.levels, target)
        for name, dependants in _BOUND_TO.items():
            if getattr(spec, name) != getattr(self.spec, name):
                spec = revised(spec, dict.fromkeys(set(dependants) - changes.keys()))
        self.adopt(spec)
        self._changed()

    def _list_fields(self) -> None:
        spec, unused = self.spec, set(self.spec.unused())
        if spec.workdir in ("", str(Path.cwd())):
            unused.add("workdir")
        if not (spec.corpus or spec.corpus_field):
            unused.add("corpus_field")

        def fields(*names: str) -> list[Field]:
            return [spec_field(spec, name) for name in names if name not in unused]

        goal = spec.goal_text.removeprefix("keep ")
        self.set_rows(
            [
                heading("Model", self._sizes.get(spec.modules or spec.model, "")),
                Field("name", spec.model_name, edit=self.pick_model, about=_ABOUT_MODEL),
                *fields("gguf", "corpus", "corpus_field"),
                heading("Policy", _formats(spec.target, spec.workdir, spec.levels)),
                Field("goal", goal, edit=self.pick_goal, about=_ABOUT_GOAL),
                replace(spec_field(spec, "levels"), edit=self.pick_levels),
                replace(spec_field(spec, "target"), edit=self.pick_target),
                *fields("round", "policy", "pin", "effort"),
                heading("Device"),
                Field("trial", spec.device_name, edit=self.pick_device, about=_ABOUT_DEVICE),
                *fields("figure", "env_prefix", "workdir", "devices", "hosts"),
                *fields("reset_command" if spec.has_own_test else "memory", "timeout"),
                heading("Search"),
                *fields("max_trials", "strategy", "metric", "confirm", "products", "output"),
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

        hint = "type a Hugging Face name, a folder, or a file of modules"
        await self.app.push_screen(model_picker(self.spec.modules or self.spec.model, choose, hint))

    async def pick_target(self) -> None:
        columns: list[Column[str]] = [
            Column("", str),
            Column("", lambda name: _formats(name, self.spec.workdir), style=look.MUTED),
        ]

        def choose(name: str) -> None:
            self.change({"target": name})

        await self.app.push_screen(
            Picker(
                "Target",
                columns,
                target_names(),
                choose,
                typed=str,
                current=self.spec.target,
                complete=paths,
            )
        )

    async def pick_levels(self) -> None:
        def choose(levels: str) -> None:
            target = self.spec.target
            if levels == _FIDELITIES and load_target(target, self.spec.workdir).fixed_math:
                target = "ttnn"
            self.change({"levels": levels, "target": target})

        own = load_target(self.spec.target, self.spec.workdir)
        wider = wider_levels((own.high, own.low), own)
        columns: list[Column[str]] = [Column("", lambda text: text or "the target's own")]
        choices = ["", *filter(None, [wider]), _FIDELITIES]
        if own.writes_gguf:
            choices = ["", *_GGUF_LEVELS]
        hint = "type dtypes or precisions, highest first"
        await self.app.push_screen(
            Picker(
                "Levels",
                columns,
                choices,
                choose,
                typed=str,
                placeholder=hint,
                current=self.spec.levels or "",
            )
        )

    async def pick_goal(self) -> None:
        await self._pick_then_ask("Goal", _GOALS, _DEFAULT_GOAL)

    async def pick_device(self) -> None:
        await self._pick_then_ask("Where trials run", _DEVICES, _EMULATOR)

    async def _pick_then_ask(
        self, title: str, clears: Mapping[str, Sequence[str]], plain: str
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
            now = str(spec_field(self.spec, name).value) or _USUAL.get(name, "")
            hint, completer = f"such as {abouts[name].example}", completer_for(abouts[name].metavar)
            return self.app.ask_text(reads(name), now, accept, hint, complete=completer)

        columns: list[Column[str]] = [
            Column("", reads, flexible=True),
            Column("", lambda name: name and f"--{name}", style=look.MUTED),
        ]
        current = next((name for name in abouts if getattr(self.spec, name) not in (None, ())), "")
        await self.app.push_screen(Picker(title, columns, list(clears), choose, current=current))
