"""`--against`: the earlier run that a run is held to, its *yardstick*, and how it fared beside it.

A run gets a copy of its yardstick's journal as it starts. So a resume is held to the same one,
whatever has been run or deleted since.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, Literal, get_args

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import user_path
from mpconsole.core.runs.exhibits import Table
from mpconsole.core.runs.folder import RunFolder, all_folders, find_folder
from mpconsole.core.runs.kind import read_spec
from mpconsole.core.runs.secrets import BY_FORM
from mpconsole.core.runs.settings import settings_of
from mpconsole.core.runs.spec import RunSpec, spec_values
from mpconsole.core.runs.state import RunState

if TYPE_CHECKING:
    from mpconsole.core.runs.run import Run

PREVIOUS = "previous"

_FACT = "against"
_MOST_NAMED = 3  # of the things that got worse, in a run's one-line reason
_MOST_PRINTED = 12  # rows, which come gravest first

# Settings that change no figure, beside those that say where a run writes.
_INCIDENTAL = frozenset(
    {"against", "tolerance", "blame", "memory", "linger", "workdir"}
    | {"timeout", "retries", "check_after", "reset_command", "reset_timeout"}
)

# What a nightly's paths gain anew each night. Other numbers, as in w4a16 or Q5_0, tell
# checkpoints apart, and so they count.
_STAMP = re.compile(
    r"""
      (?<![\da-z]) (?=[a-f]*\d) (?=\d*[a-f]) [\da-f]{7,64} (?![\da-z])    # a commit
    | (?<!\d) 20\d\d [-_./]? (0[1-9]|1[0-2]) [-_./]? (0[1-9]|[12]\d|3[01])  # a date,
      ([-_.T ]? \d\d [-_.:]? \d\d ([-_.:]? \d\d)? Z?)? (?!\d)               # with any time
    | (?<!\d) [12]\d{9} (?!\d)                                            # a Unix time
    | (?<![a-z]) (build|job|run|nightly|step|epoch|checkpoint|ckpt) s? [-_/]? \d+ (?![\da-z])
    """,
    re.VERBOSE | re.IGNORECASE,
)

Verdict = Literal["worse", "unclear", "not compared", "better", "within noise", "same"]
_GRAVEST_FIRST: tuple[Verdict, ...] = get_args(Verdict)


class Change(msgspec.Struct, frozen=True, kw_only=True):
    """What became of one figure, or of one benchmark's case. A stored format."""

    name: str
    verdict: Verdict
    before: float | None = None
    now: float | None = None
    change_percent: float | None = None
    interval_percent: tuple[float, float] | None = None  # in which the true change may lie
    note: str = ""  # what it rests on, or why there is no change to give

    # The same, for people.
    label: str
    before_text: str
    now_text: str
    change_text: str = ""
    interval_text: str = ""

    def __str__(self) -> str:
        size = self.change_text or self.note
        return f"{self.label} went from {self.before_text} to {self.now_text} ({size})"

    def cells(self) -> tuple[str, ...]:
        verdict = self.verdict.upper() if self.verdict == "worse" else self.verdict
        what = f"{self.label}: {self.note}" if self.note else self.label
        texts = self.change_text, self.interval_text, self.before_text, self.now_text
        return verdict, *texts, what

    def document(self) -> dict[str, Any]:
        names = ("name", "verdict", "before", "now", "change_percent", "interval_percent")
        return {name: getattr(self, name) for name in names} | {"note": self.note or None}


class Judgement(msgspec.Struct, frozen=True, kw_only=True):
    """A stored format."""

    run: str | None  # the yardstick's id; None on a first night
    changes: tuple[Change, ...] = ()  # the gravest first
    basis: str = ""  # what all of them rest on

    @staticmethod
    def of(state: RunState) -> "Judgement | None":
        return state.fact(_FACT, Judgement)

    @property
    def worse(self) -> list[Change]:
        return [change for change in self.changes if change.verdict == "worse"]


# Before a run exists


def find_yardstick(spec: RunSpec) -> RunState | None:
    """None if the spec asks for none, or for a previous run that there has not been."""
    reference: str | None = getattr(spec, "against", None)
    if reference is None:
        return None
    if not reference.strip():  # a script's unset variable must not turn the gate off
        raise InputError(f"--against is empty: give a run, or {PREVIOUS}")
    if reference == PREVIOUS:
        return next((state for state, differing in _good_runs(spec) if not differing), None)
    try:
        state = _named_run(reference)
    except InputError as error:
        raise InputError(f"--against: {error}") from None
    with refusing(spec, state):
        if state.kind != spec.kind:
            raise InputError(f"is of kind {state.kind}, and not {spec.kind}")
        if state.active:
            raise InputError(f"is still {state.status}, so it has no result yet")
    return state


@contextmanager
def refusing(spec: RunSpec, yardstick: RunState) -> Iterator[None]:
    """Completes an `InputError` from the block, whose sentence has the yardstick for a subject."""
    try:
        yield
    except InputError as error:
        said = f"--against: run {yardstick.id} {error}"
        if getattr(spec, "against", None) == PREVIOUS:
            said += ". To start anew, run once without --against"
        raise InputError(said) from None


def keep_yardstick(folder: RunFolder, yardstick: RunState) -> None:
    """The files at the top of a run's folder are all that its state is read from."""
    copy = folder.yardsticks / yardstick.id
    copy.mkdir(parents=True)
    source = yardstick.folder
    for path in source.path.iterdir():
        if path.is_file() and path not in (source.runner_log, source.reserve):
            shutil.copy(path, copy)


def without_stamps(text: str) -> str:
    """With one mark in place of each date, commit and build number."""
    return _STAMP.sub("*", text)


def _named_run(reference: str) -> RunState:
    """A nightly may give each run one name. That then means the last good one, if there is any."""
    found = find_folder(reference)
    if reference not in (found.id, "last"):
        namesakes = (folder for folder in all_folders() if folder.name == reference)
        for state in _readable(namesakes):
            if state.status == "done":
                return state
    return RunState.load(found)


def _good_runs(spec: RunSpec) -> Iterator[tuple[RunState, list[str]]]:
    """Those of its kind, newest first, each with the settings in which it differs."""
    for state in _readable(all_folders()):
        if state.kind == spec.kind and state.status == "done":
            with suppress(InputError):
                yield state, differing_settings(spec, read_spec(state.folder.spec))


def _readable(folders: Iterable[RunFolder]) -> Iterator[RunState]:
    for folder in folders:
        with suppress(InputError, OSError):
            yield RunState.load(folder)


def differing_settings(spec: RunSpec, earlier: RunSpec) -> list[str]:
    """The flags of those that make `earlier` a run of another spec."""
    # A folder that is gone was most likely a CI job's, and this one has taken its place.
    earlier_folder = earlier.workdir if os.path.isdir(earlier.workdir) else spec.workdir  # noqa: PTH112
    ours, theirs = (BY_FORM.mask_carriers(spec_values(each)) for each in (spec, earlier))
    idle = {*_INCIDENTAL, *spec.destinations, *(set(spec.unused()) & set(earlier.unused()))}
    differing = []
    for name, setting in settings_of(type(spec)).items():
        if name in idle:
            continue
        now, before = _words(ours[name]), _words(theirs[name])
        if now is None or before is None:
            is_alike = ours[name] == theirs[name]
        elif any(os.path.exists(spec.path(word)) for word in now):  # noqa: PTH110
            paths = [str(user_path(word, earlier_folder)) for word in before]
            is_alike = _are_alike([str(spec.path(word)) for word in now], paths)
        else:
            is_alike = _are_alike(now, before)
        if not is_alike:
            differing.append(setting.flag)
    has_own_test = ours.get("test") or ours.get("command")  # whose words we cannot resolve
    if has_own_test and not _are_alike([spec.workdir], [earlier_folder]):
        differing.append("its folder")
    return differing


def _words(value: object) -> list[str] | None:
    """None for a value that is no text, such as a number."""
    if isinstance(value, dict):
        return sorted(f"{name}={item}" for name, item in value.items())
    if isinstance(value, list | tuple):
        return list(map(str, value))
    return [value] if isinstance(value, str) else None


def _are_alike(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    return list(map(without_stamps, ours)) == list(map(without_stamps, theirs))


# As it ends


def kept_yardstick(state: RunState) -> RunState | None:
    """As it was when the run started."""
    copy = next(state.folder.yardsticks.glob("*"), None)
    return RunState.load(RunFolder(copy)) if copy else None


def note_changes(run: "Run", yardstick: RunState, changes: Sequence[Change], basis: str) -> None:
    if all(change.verdict == "not compared" for change in changes):
        raise InputError(f"--against: this run and run {yardstick.id} have nothing to compare")
    ordered = sorted(changes, key=lambda change: _GRAVEST_FIRST.index(change.verdict))
    run.note(_FACT, Judgement(run=yardstick.id, changes=tuple(ordered), basis=basis))


def note_first_night(run: "Run", spec: RunSpec) -> None:
    """Names a near miss, since a spec that changes every night would pass every night."""
    said = "--against: there was no good run of this spec yet, so nothing is compared this time"
    for state, differing in _good_runs(spec):
        if len(differing) == 1:
            said += f" (run {state.id} differs in {differing[0]})"
            break
    run.warn(said)
    run.note(_FACT, Judgement(run=None))


def against_reasons(state: RunState) -> list[str]:
    """Why the run is `unmet`, if it is."""
    judgement = Judgement.of(state)
    if not (judgement and (worse := judgement.worse)):
        return []
    named = list(map(str, worse[:_MOST_NAMED]))
    if len(worse) > _MOST_NAMED:
        named.append(f"and {len(worse) - _MOST_NAMED:,} more")
    return [f"worse than run {judgement.run}: {', '.join(named)}"]


def against_tables(state: RunState) -> list[Table]:
    judgement = Judgement.of(state)
    if not (judgement and judgement.run):
        return []
    answer = "Worse" if judgement.worse else "No worse"
    title = ", ".join(filter(None, (f"{answer} than run {judgement.run}", judgement.basis)))
    headings = ("verdict", "change", "between", "before", "now", "of")
    note = "The true change may lie anywhere between the two bounds. Only WORSE fails the run."
    rows = [change.cells() for change in judgement.changes]
    return [Table(title, headings, rows, note, _MOST_PRINTED)]


def against_document(state: RunState) -> dict[str, Any]:
    if (judgement := Judgement.of(state)) is None:
        return {"against": None}
    figures = [change.document() for change in judgement.changes]
    return {"against": {"run": judgement.run, "passed": not judgement.worse, "figures": figures}}
