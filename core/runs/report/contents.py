"""What a run's report says, and in which order."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.quantities import plural
from mpconsole.core.runs.exhibits import (
    Block,
    Code,
    Description,
    Items,
    Line,
    Paragraph,
    Section,
    Table,
    Verbatim,
)
from mpconsole.core.runs.folder import find_folder
from mpconsole.core.runs.host import HOST, Host
from mpconsole.core.runs.intake import Intake
from mpconsole.core.runs.kind import REPORT, kind_named
from mpconsole.core.runs.outputs import changed_outputs
from mpconsole.core.runs.report.page import Page
from mpconsole.core.runs.secrets import MASK, Secrets, stored_settings
from mpconsole.core.runs.settings import result_settings
from mpconsole.core.runs.spec import RunSpec
from mpconsole.core.runs.state import RunState

# Any other first word may be the name of a user's figure or kernel, which must keep its case.
_OPENERS = {"a", "close", "it", "its", "no", "on", "that", "the", "trial", "weights"}
_STOPPED = "This run was stopped before its end, so it has no verdict."
_ENDINGS = {
    "queued": "This run is still waiting, so it has no verdict yet.",
    "running": "This run is still going, so it has no verdict yet.",
    "cancelled": _STOPPED,
    "interrupted": _STOPPED,
    "failed": "This run failed.",
    "unmet": "Not good enough: what was asked is not met.",
}


def run_report(
    state: RunState, title: str, log: list[str], command: Callable[[RunState], str]
) -> Page:
    """`log` explains a failure, and `command` gives what repeats a run in its working folder."""
    kind = kind_named(state.kind)
    own, summary, mask = kind.describe(state), kind.summary(state), secrets_mask(state)
    files, changes = _files(state)
    result = [*map(sentence, summary if own.shows_summary else ()), *own.result, *files]
    started = datetime.fromtimestamp(state.created, UTC).strftime("%Y-%m-%d %H:%M UTC")
    name = f" ({state.folder.name})" if state.folder.name else ""
    parts: list[Section | Table] = [
        Section("Result", [Items(result)]),
        Section("The end of its log", [Verbatim("\n".join(log))]),
        *kind.tables(state),
        Section("Warnings", [Items([*state.warnings, *changes])]),
        *own.details,
        Section("How it was measured", [Items(own.setting)]),
        _settings(state),
        Section("Versions", [Items([*own.versions, *_versions(state)])]),
        Section("What it read", [Items([*_text_read(state), *own.inputs])]),
        Section(
            "To repeat it",
            [
                Paragraph(f"This is mpconsole's run {state.id}{name}, of {started}."),
                *_repetition(state, own, lambda run: secrets_mask(run)(_anywhere(run, command))),
            ],
        ),
    ]
    opening = [Paragraph(_verdict(state, own.verdict, summary))]
    return Page(f"{state.kind.capitalize()}: {title}", opening, kind.chart(state), parts, mask)


def secrets_mask(state: RunState) -> Callable[[str], str]:
    """For a file that is shared, so it spares no secret."""
    return Secrets.of(stored_settings(state.folder.path)).mask


def sentence(line: str) -> str:
    """A line of a command's output, with a capital."""
    return line[0].upper() + line[1:] if line.partition(" ")[0] in _OPENERS else line


def _verdict(state: RunState, own: str, summary: list[str]) -> str:
    if state.status == "done" and own:
        return own
    if state.status == "done":
        return f"This run finished: {summary[0]}." if summary else "This run finished."
    said = [_ENDINGS[state.status]]
    if state.reason:
        said.append(f"{sentence(state.reason.removesuffix('.'))}.")
    if state.status == "unmet":
        said.append(own)
    elif state.trials:
        said.append("What follows is only what it had measured by then.")
    return " ".join(filter(None, said))


def _text_read(state: RunState) -> Iterator[Line]:
    for intake in Intake.all_of(state):
        yield f"Corpus: {intake}"
        if intake.digest:
            yield "The digest of the windows taken from it: ", Code(intake.digest)


def _files(state: RunState) -> tuple[list[Line], list[str]]:
    """Where its files are now, and a warning for each that has changed. The report is not one."""
    changed = {output.path: output for output in changed_outputs(state)}
    lines: list[Line] = []
    warnings = []
    for key, path in kind_named(state.kind).files(state).items():
        if key == REPORT:
            continue
        place: str | None = str(path)
        if path in changed:
            warnings.append(changed[path].warning)
            place = changed[path].copy
        if place:
            lines.append((f"{key.partition('#')[0].capitalize()}: ", Code(place)))
    return lines, warnings


def _settings(state: RunState) -> Table:
    """Defaults too, which a later release may change, but not those that all kinds share."""
    spec, rows = state.spec(kind_named(state.kind).spec_type), []
    # A run of an earlier release did not have the settings that came later.
    used = state.values.keys() - {*spec.unused(), "workdir"}
    for setting in result_settings(type(spec)):
        value = getattr(spec, setting.name)
        is_common = setting.name in RunSpec.__struct_fields__
        is_given = setting.default is msgspec.NODEFAULT or value != setting.default
        if setting.name in used and (is_given or (value and not is_common)):
            name = setting.flag if setting.about.option else setting.name
            meaning = setting.about.help.replace("`", "")
            rows.append((Code(name), Code(setting.text(value)), meaning))
    return Table("Settings", ("setting", "value", "meaning"), rows)


def _versions(state: RunState) -> Iterator[Line]:
    spec = state.spec(kind_named(state.kind).spec_type)
    if packages := [f"{name} {version}" for name, version in sorted(state.toolchain.items())]:
        yield f"Packages: {', '.join(packages)}"
    if host := state.fact(HOST, Host):
        other = (", and ", Code(spec.python), " for the user's own code") if spec.python else ()
        yield f"Python: {host.python}", *other
        role = "The host that sent out the work" if spec.remote else "Host"
        yield f"{role}: {host.processor}, {host.cores} {plural('core', host.cores)}, {host.system}"
    else:
        yield "Python and the host were not recorded"
    if models := list(dict.fromkeys(job.hardware for job in state.jobs.values() if job.hardware)):
        yield f"Devices: {', '.join(models)}"


def _anywhere(state: RunState, command: Callable[[RunState], str]) -> str:
    """Relative paths, default outputs and the user's own scripts all start at its folder."""
    return f"cd {shlex.quote(state.values['workdir'])} && {command(state)}"


def _repetition(
    state: RunState, own: Description, command: Callable[[RunState], str]
) -> Iterator[Block]:
    commands = [command(state)]
    yield Verbatim(commands[0])
    if own.source:
        with suppress(InputError, OSError):  # it has been deleted
            commands.append(command(RunState.load(find_folder(own.source))))
            yield Paragraph(
                f"That starts from run {own.source}. Where there is no such run, make it first "
                f"with the command below, and then write `last` in place of {own.source}."
            )
            yield Verbatim(commands[1])
    if any(MASK in each for each in commands):
        yield Paragraph(("Put your own secret in the place of each ", Code(MASK), "."))
