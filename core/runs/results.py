"""What a run of any kind gives back: its JSON document, its exports, and how it compares."""

import copy
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from mpconsole.core.errors import InputError, unknown
from mpconsole.core.files.documents import convert
from mpconsole.core.files.reading import user_path
from mpconsole.core.files.writing import ExportFile, check_writable
from mpconsole.core.quantities import clock
from mpconsole.core.runs.comparison import Comparison, Line, Quantity, quantity_lines, setting_lines
from mpconsole.core.runs.inputs import check_destinations, named_inputs, stored_inputs
from mpconsole.core.runs.intake import Intake
from mpconsole.core.runs.journal import Ended, Trial
from mpconsole.core.runs.kind import CARD, REPORT, kind_named
from mpconsole.core.runs.outputs import Changed, changed_outputs, keep_outputs
from mpconsole.core.runs.replaced import replaced_notices
from mpconsole.core.runs.report.contents import run_report
from mpconsole.core.runs.report.writing import page_text
from mpconsole.core.runs.secrets import BY_FORM
from mpconsole.core.runs.spec import RunSpec
from mpconsole.core.runs.state import RunState
from mpconsole.core.runs.user_files import replace_file
from mpconsole.core.streams.lines import MAX_LINE_BYTES, last_lines

_LINE_WIDTH = 300
_REPORTED_LINES = 20  # of a failed run's log: enough for the end of a traceback
_REPORT_SUFFIXES = (".md", ".html", ".htm")


def title(state: RunState) -> str:
    kind = kind_named(state.kind)
    return " ".join(BY_FORM.mask(kind.title(state.spec(kind.spec_type))).splitlines())


def caption(state: RunState) -> str:
    return f"run {state.id} {state.folder.name}".strip()


def repeat_command(state: RunState) -> str:
    kind = kind_named(state.kind)
    return kind.command(convert(BY_FORM.mask_data(state.values), kind.spec_type, "its spec"))


def state_at_end(state: RunState, ended: Ended) -> RunState:
    """For the files that tell of a run's end, which are written just before it is on record."""
    ending = copy.copy(state)
    ending.status, ending.reason, ending.updated = ended.status, ended.reason, time.time()
    return ending


def report_text(state: RunState, to: Path) -> str:
    """A page of HTML if the file's name asks for that, or else Markdown."""
    log = failure_lines(state, _REPORTED_LINES)
    return page_text(run_report(state, title(state), log, repeat_command), to)


def failure_lines(state: RunState, count: int) -> list[str]:
    """The end of the log that explains a failed run."""
    log = state.failure_log if state.status == "failed" and not state.bad_input else None
    # Cut only once it is masked: half a secret would not be known.
    lines = last_lines(log, count, MAX_LINE_BYTES) if log else []
    return [state.secrets.mask(line)[:_LINE_WIDTH] for line in lines]


def trial_lines(state: RunState, trial: Trial) -> list[str]:
    """Indented, to stand under the run's title."""
    if not trial.measured:
        return [f"  {trial.label}: {trial.detail}"]
    return [f"  {line}" for line in kind_named(state.kind).trial_line(state, trial).split("\n")]


def summary(state: RunState) -> tuple[list[str], list[str]]:
    """The kind's summary with what the run read and the files that it wrote; and the warnings."""
    kind, changed = kind_named(state.kind), changed_outputs(state)
    copies = {output.path: output.copy or "changed since" for output in changed}
    lines = list(kind.summary(state))
    lines += map(str, Intake.all_of(state))
    for key, path in kind.files(state).items():
        name, _, _number = key.partition("#")
        lines.append(f"{name}: {copies.get(path, path)}")
    return lines, _warnings(state, changed)


def _warnings(state: RunState, changed: list[Changed]) -> list[str]:
    """Those of the journal come first, since whoever followed the run has seen them."""
    replaced = replaced_notices(state.folder)
    return [*state.warnings, *replaced, *(output.warning for output in changed)]


def next_step(state: RunState) -> str:
    """None where its files have changed, as the step would then use another run's."""
    is_current = state.status in ("done", "unmet") and not changed_outputs(state)
    return kind_named(state.kind).next_step(state) if is_current else ""


def outcome(state: RunState) -> list[Quantity]:
    taken = Quantity("time taken", round(state.seconds), clock, heading="time")
    return [*kind_named(state.kind).outcome(state), taken]


def compare(states: Sequence[RunState], own: Comparison | None = None) -> Comparison:
    """Their results, the settings that differ, and then `own`, or else what their kind adds."""
    first = states[0]
    for other in (state for state in states if state.kind != first.kind):
        raise InputError(
            f"run {first.id} is of kind {first.kind}, and {other.id} of {other.kind}: "
            "only runs of one kind compare"
        )
    kind, statuses = kind_named(first.kind), [state.status for state in states]
    own = own or kind.compare(states)
    unfinished = [Line("status", statuses)] if set(statuses) != {"done"} else []
    parts = {
        "results": [*unfinished, *quantity_lines([outcome(state) for state in states])],
        "settings": [],
        **own.parts,
    }
    settings = setting_lines([state.spec(kind.spec_type) for state in states])
    parts["settings"] = [*parts["settings"], *settings]
    curves = own.curves if own.curves and any(own.curves.points) else None
    return Comparison({heading: lines for heading, lines in parts.items() if lines}, curves)


def document(state: RunState) -> dict[str, Any]:
    changed = changed_outputs(state)
    own = BY_FORM.mask_data(kind_named(state.kind).document(state))
    runner = {"pid": state.owner.pid} if state.active and state.owner else {}
    return {
        "run": state.id,
        "kind": state.kind,
        "status": state.status,
        **runner,
        "name": state.folder.name or None,
        "title": title(state),
        "reason": state.reason or None,
        "created": datetime.fromtimestamp(state.created, UTC).isoformat(timespec="seconds"),
        "seconds": round(state.seconds, 2),
        "folder": str(state.folder.path),
        "workdir": state.values["workdir"],
        "command": repeat_command(state),
        **({"outlook": state.outlook} if state.outlook else {}),
        **({"corpus": msgspec.to_builtins(intake)} if (intake := Intake.of(state)) else {}),
        "warnings": _warnings(state, changed),
        **_repointed(own, {output.path: output.copy for output in changed}),
    }


def _repointed(data: Any, copies: dict[Path, str | None]) -> Any:
    if copies and isinstance(data, dict):
        return {name: _repointed(value, copies) for name, value in data.items()}
    if copies and isinstance(data, list):
        return [_repointed(item, copies) for item in data]
    return copies.get(Path(data), data) if copies and isinstance(data, str) else data


def export_formats(state: RunState, trial: int | None = None) -> dict[str, Path]:
    """Of the run's result, or of one trial's config."""
    kind = kind_named(state.kind)
    if trial is not None:
        return kind.trial_formats(state, trial)
    own = kind.export_formats(state)
    formats = {name: path for name, path in own.items() if name not in (REPORT, CARD)}
    formats[REPORT] = Path(state.values["workdir"]) / f"{state.kind}-{state.id}.md"
    return formats | own


def _chosen_format(state: RunState, formats: dict[str, Path], format: str | None, to: str) -> str:
    if not format and REPORT in formats and to.lower().endswith(_REPORT_SUFFIXES):
        return REPORT
    chosen = (format or "").lower()
    if chosen in formats:
        return chosen
    default = next(iter(formats))
    # A script that asks a run for its result must not get a report in its place.
    if default == REPORT and state.status != "done":
        raise InputError(
            f"run {state.id} is {state.status}, with nothing to export but --format {REPORT}"
        )
    if chosen == CARD:
        raise InputError(f"a card describes a checkpoint, and run {state.id} has none")
    if chosen:
        raise unknown("format", chosen, formats)
    return default


def export_spec(
    state: RunState, format: str | None, to: str = "", trial: int | None = None
) -> RunSpec | None:
    """The run that writes a format too large for `plan_export`, if this is one."""
    return kind_named(state.kind).export_spec(state, (format or "").lower(), to, trial)


def plan_export(
    state: RunState,
    format: str | None = None,
    to: str | Path = "",
    *,
    force: bool = False,
    trial: int | None = None,
) -> list[ExportFile]:
    """The files of an export, not yet written.

    `to` is as a person typed it. A folder, or a path that ends in /, gets the suggested file name.
    """
    kind, formats = kind_named(state.kind), export_formats(state, trial)
    chosen = _chosen_format(state, formats, format, str(to))
    suggested = formats[chosen]
    path = user_path(to or suggested)
    if to and (str(to).endswith("/") or path.is_dir()) and suggested.suffix:
        path /= suggested.name
    inputs = stored_inputs(state.folder) or named_inputs(state.spec(kind.spec_type))
    if not path.is_dir():  # first, since an export that extends a file would try to read it
        check_destinations([path], inputs)
    if trial is not None:
        files = kind.export_trial(state, trial, chosen, path)
    else:
        kind.check_export(state, path)
        if chosen == REPORT:
            files = [ExportFile(path, report_text(state, path))]
        else:
            files = kind.export(state, chosen, path, force)
    folders = [file.checkpoint.path for file in files if file.checkpoint]
    check_destinations([*(file.path for file in files), *folders], inputs)
    return files


def export_warnings(state: RunState, files: list[ExportFile]) -> list[str]:
    """All that a person must be told of an export, each thing once."""
    notes = [note for file in files for note in file.notes]
    if state.status not in ("done", "unmet"):
        unfinished = f"run {state.id} is unfinished ({state.status})"
        notes.insert(0, f"{unfinished}: this export holds only what it has measured so far")
    return list(dict.fromkeys(notes))


def write_export(state: RunState, files: list[ExportFile], trial: int | None = None) -> list[str]:
    """Write all files or none. Returns a warning for each file of the user's that they replace."""
    for file in files:
        check_writable(file.path)
    notices = [notice for file in files if file.checkpoint for notice in file.checkpoint.write()]
    for file in files:
        notices += replace_file(state.folder, file.path, file.text)
    if trial is None and not state.active:
        keep_outputs(state, [file.path for file in files])
    return notices
