"""Kinds of run, as the engine, the commands and the console see them, and their spec files."""

import importlib
import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic

from mpconsole.core.errors import InputError, unknown
from mpconsole.core.files.documents import read_yaml, to_yaml
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.quantities import whole_number
from mpconsole.core.runs.comparison import Comparison, Curves, Quantity
from mpconsole.core.runs.exhibits import Bars, Description, Table
from mpconsole.core.runs.inputs import Input, named_destinations, named_inputs
from mpconsole.core.runs.journal import Ended, Trial
from mpconsole.core.runs.settings import settings_of, typed
from mpconsole.core.runs.spec import RunSpec, S, build_spec, field_name, spec_values
from mpconsole.core.runs.state import RunState
from mpconsole.core.runs.upgrade import FORMAT, upgraded_spec

if TYPE_CHECKING:
    from mpconsole.core.runs.run import Run

# Imported on first use, so that no command pays for the kinds that it does not touch.
_MODULES = {
    "search": "mpconsole.core.search.kind",
    "score": "mpconsole.core.search.scores",
    "eval": "mpconsole.core.search.evaluation",
    "sample": "mpconsole.core.search.sampling",
    "pack": "mpconsole.core.search.packing",
    "tune": "mpconsole.core.autotune.kind",
    "bench": "mpconsole.core.bench.kind",
}
KIND_NAMES = tuple(_MODULES)

# Formats of an export that are for people to read. Every run has the first.
REPORT = "report"
CARD = "card"


class NeedsRerun(InputError):
    """An export that this run cannot give, and a rerun with these changes can."""

    def __init__(self, cause: str, state: RunState, changes: Mapping[str, str]) -> None:
        self.cause, self.changes = cause, changes
        words = ["mpconsole", "rerun", state.id, *option_words("--set", dict(changes))]
        super().__init__(f"{cause}; `{shlex.join(words)}` gives one that fits")


class Kind(ABC, Generic[S]):
    """Each kind's module holds one instance, as `KIND`."""

    spec_type: type[S]

    @abstractmethod
    def check(self, spec: S) -> S:
        """Raise InputError for all that can be known to be wrong before a run exists."""

    def devices(self, spec: S) -> str | None:
        """Those to lock and use. It may block, as vendors' tools do."""
        return spec.devices

    def inputs(self, spec: S) -> list[Input]:
        """What the run reads. Neither it nor an export of it may write there."""
        return named_inputs(spec)

    def destinations(self, spec: S) -> list[Path]:
        """All that the run is known to write, so that a clash with an input stops it at once."""
        return list(dict.fromkeys([*named_destinations(spec), *self.outputs(spec).values()]))

    def outputs(self, spec: S) -> dict[str, Path]:
        """What the run would write, by the settings that can put it elsewhere."""
        return {}

    @abstractmethod
    async def drive(self, spec: S, run: "Run") -> Ended:
        """Do the work. After a resume, `run.state` holds what was already done."""

    @abstractmethod
    def title(self, spec: S) -> str:
        """A few words for a list of runs."""

    @abstractmethod
    def document(self, state: RunState) -> dict[str, Any]:
        """This kind's part of `--json`, at any moment of the run."""

    @abstractmethod
    def summary(self, state: RunState) -> list[str]:
        """The result so far, for a person. The first line also stands in lists of runs."""

    def tables(self, state: RunState) -> list[Table]:
        """The evidence for that result, which is printed below it."""
        return []

    def chart(self, state: RunState) -> Bars | Curves | None:
        """The one picture that says most of the result."""
        return None

    def describe(self, state: RunState) -> Description:
        """What else its report says, at any moment of the run."""
        return Description()

    def files(self, state: RunState) -> dict[str, Path]:
        """The files and folders that hold the result so far, by name, such as `config`.

        They are listed under the summary, and the run keeps a copy of each. A relative path starts
        at the run's working folder. Several of one name go by `table#1`, `table#2` and so on, and
        are listed without the number.
        """
        return {}

    def next_step(self, state: RunState) -> str:
        """What a person would do with a run that is done."""
        return ""

    def outcome(self, state: RunState) -> list[Quantity]:
        """The result so far, as numbers to set beside another run's."""
        return []

    def compare(self, states: Sequence[RunState]) -> Comparison:
        """What these runs chose or measured differently, beyond their `outcome`."""
        return Comparison()

    def trial_line(self, state: RunState, trial: Trial) -> str:
        """A measured trial, for a person who follows the run."""
        return trial.label

    def export_formats(self, state: RunState) -> dict[str, Path]:
        """Each format with the path that it suggests, the default format first.

        The report need be among them only if it has a place of its own.
        """
        return {}

    def check_export(self, state: RunState, to: Path) -> None:
        """Raise InputError if no export of the result may go there, not even the report."""
        return

    def export(self, state: RunState, format: str, to: Path, force: bool) -> list[ExportFile]:
        """What exporting in one of `export_formats` would write. `force` waives a safeguard."""
        raise InputError(f"a {state.kind} run has nothing to export")

    def export_spec(
        self, state: RunState, format: str, to: str, trial: int | None
    ) -> RunSpec | None:
        """The run that writes this format, where that takes a worker. `to` may be empty."""
        return None

    def trial_formats(self, state: RunState, number: int) -> dict[str, Path]:
        """As `export_formats`, for the config of one trial, counted from 1."""
        raise InputError(f"only a search's trials can be exported, and run {state.id} is no search")

    def export_trial(self, state: RunState, number: int, format: str, to: Path) -> list[ExportFile]:
        raise NotImplementedError

    def command(self, spec: S) -> str:
        """The command that repeats a run, from its working folder."""
        words = ["mpconsole", spec.kind]
        for name, setting in settings_of(type(spec)).items():
            if name != "workdir" and getattr(spec, name) != setting.default:
                words += option_words(setting.flag, getattr(spec, name))
        return shlex.join(words)


def kind_named(name: str) -> Kind[Any]:
    if name not in _MODULES:
        raise unknown("kind of run", name, _MODULES)
    kind: Kind[Any] = importlib.import_module(_MODULES[name]).KIND
    return kind


def option_words(flag: str, value: object) -> Iterator[str]:
    if isinstance(value, bool):
        yield flag if value else flag.replace("--", "--no-", 1)
    elif isinstance(value, dict):
        yield from option_words(flag, [f"{name}={item}" for name, item in value.items()])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from option_words(flag, item)
    else:
        yield from (flag, typed(value))


def spec_text(spec: RunSpec) -> str:
    return to_yaml({"version": FORMAT, "kind": spec.kind, **spec_values(spec)})


def read_spec(path: Path) -> RunSpec:
    kind, values = spec_document(path)
    spec: RunSpec = build_spec(kind.spec_type, values, path)
    return spec


def spec_document(path: Path) -> tuple[Kind[Any], dict[str, Any]]:
    """A spec file's kind, and its settings as they are written, but in today's format."""
    document = read_yaml(path)
    if not isinstance(document, dict):
        raise InputError(f"{path}: a spec is a mapping, with `kind` and that kind's settings")
    header = {field_name(key): value for key, value in document.items()}
    version = whole_number(header.get("version", FORMAT), f"{path}: version")
    if version > FORMAT:
        raise InputError(f"{path} is from a newer mpconsole: upgrade to open it")
    if "kind" not in header:
        raise InputError(f"{path} does not say its `kind`: one of {', '.join(KIND_NAMES)}")
    name = field_name(header["kind"])
    kind = kind_named(name)
    set_twice = len(header) < len(document)  # `build_spec` refuses that, if it sees both spellings
    if version < FORMAT and not set_twice:
        document = upgraded_spec(header | {"kind": name})
    values = {k: value for k, value in document.items() if field_name(k) not in ("version", "kind")}
    return kind, values
