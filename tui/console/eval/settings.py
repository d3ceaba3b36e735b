"""The Settings pane: the eval that the start key would run."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from textual.widget import AwaitMount

from mpconsole.core.runs.settings import About
from mpconsole.core.runs.spec import revised
from mpconsole.core.search.next_runs import for_checkpoint
from mpconsole.core.search.spec import EvalSpec
from mpconsole.tui.completion import paths
from mpconsole.tui.console.dialogs.model import model_picker
from mpconsole.tui.console.widgets.form import Field, Form, heading, spec_field

_ABOUT_MODEL = About("The original to measure against: a Hugging Face name, or a folder.")
_ABOUT_REQUIRE = About(
    "Bounds that it must keep to pass; 0.9x is of the baseline.",
    example="kl<=0.05, top1_mean>=90",
)
_ABOUT_PYTHON = About("The Python that has lm-eval, for the tasks.", "PROGRAM")
_ABOUT_RULES = About("A policy, by its rules or its name.", example="*.mlp.*=LoFi:w=bfp4")
_ABOUT_TEXT = About("Your own text, chats, FASTA or images: a file, a folder, or a hub data set.")
_ABOUT_MORE_TEXT = About("One more corpus, which gets figures of its own.")
# These are for one model, and do not outlive it.
_BOUND_TO_MODEL = ("gguf", "output")
# The form has no row for these until they are set, as by `S` or by the run that it follows.
_SHOWN_IF_SET = ("levels", "kv_cache", "test", "command", "runtime", "hosts", "output")


class EvalForm(Form):
    """The settings that most evals need."""

    def __init__(self, spec: EvalSpec, changed: Callable[[], object]) -> None:
        super().__init__("Settings", lambda name, text: self.change({name: text}))
        self._changed = changed
        self.adopt(spec)

    def adopt(self, spec: EvalSpec) -> None:
        self.spec = spec
        self.set_rows(list(self._fields()))

    def change(self, changes: Mapping[str, object]) -> None:
        spec = revised(self.spec, changes)
        if spec.model != self.spec.model:
            spec = revised(spec, dict.fromkeys(_BOUND_TO_MODEL))
        if spec.checkpoint and not self.spec.checkpoint:
            spec = for_checkpoint(spec)
        self.adopt(spec)
        self._changed()

    def ask_for(self, name: str) -> object:
        """As Enter on that row would."""
        self.go_to(name)
        return self.edit(next(field for field in self.rows if field.name == name))

    def _fields(self) -> Iterator[Field]:
        spec = self.spec
        field = partial(spec_field, spec)
        yield heading("Measure", "checkpoint, config or rules")
        yield Field("model", spec.model_name, edit=self._pick_model, about=_ABOUT_MODEL)
        yield from map(field, ("checkpoint", "config"))
        yield replace(field("rules"), about=_ABOUT_RULES)
        if spec.config or spec.rules or spec.target:
            yield field("target")
        yield from (field(name) for name in _SHOWN_IF_SET if getattr(spec, name))
        if spec.workdir not in ("", str(Path.cwd())):
            yield field("workdir")
        yield heading("Verdict")
        yield Field("require", ", ".join(spec.require), "nothing", about=_ABOUT_REQUIRE)
        yield field("against")
        yield heading("Evidence")
        yield from self._corpus_fields()
        yield field("tasks")
        yield replace(field("python"), about=_ABOUT_PYTHON) if spec.emulated else field("python")
        if spec.tasks:
            yield field("task_options")
        yield from map(field, ("windows", "long_tokens", "memory"))

    def _corpus_fields(self) -> Iterator[Field]:
        """A row for each, and an empty one that adds another."""
        usual, corpora = spec_field(self.spec, "corpus"), self.spec.corpora
        for place, corpus in enumerate([*corpora, ""]):
            field = replace(usual, value=corpus, shown="", about=_ABOUT_TEXT)
            if place:
                name = f"corpus {place + 1}"
                field = replace(field, name=name, hint="add another", about=_ABOUT_MORE_TEXT)
            yield replace(field, edit=partial(self._ask_corpus, field, place))

    def _ask_corpus(self, field: Field, place: int) -> AwaitMount:
        def accept(text: str) -> None:
            corpora = list(self.spec.corpora)
            corpora[place : place + 1] = [text] if text else []
            self.change({"corpus": corpora or None})

        title = f"{field.name}: {field.about.help}"
        return self.app.ask_text(title, str(field.value), accept, "none", complete=paths)

    def _pick_model(self) -> AwaitMount:
        picker = model_picker(
            self.spec.model,
            lambda entry: self.change({"model": entry.model}),
            "type a Hugging Face name, or a folder",
        )
        return self.app.push_screen(picker)
