"""What every kind of run is asked with, and how people's values become a spec."""

import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
import msgspec.inspect

from mpconsole.core.devices.executors import Placement
from mpconsole.core.errors import InputError, unknown
from mpconsole.core.files.documents import convert
from mpconsole.core.files.reading import user_file, user_path
from mpconsole.core.runs.settings import (
    About,
    Setting,
    assignment,
    comma_separated,
    settings_of,
    variables,
)

REMOTE_SETTINGS = ("hosts", "launcher", "ray")

# Not a shell's ${python}, nor the {{python}} by which a tuning keeps its braces.
_PYTHON = re.compile(r"(?<![${])\{python\}")

Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e9)]
CheckAfter = Annotated[
    int,
    msgspec.Meta(ge=0),
    About("Check the device after this many like failures in a row; 0 for never.", "N"),
]


class RunSpec(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    """The base of all specs. A subclass names its kind with `tag=`.

    A field with an `About` is an option of the kind's command. A stored spec lists every field,
    so a later change of a default does not change an old run. New fields need defaults.
    """

    # Fields of which at most one is set: giving one in a rerun clears the others.
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = ()
    # The settings that name where a run writes. Any other that names a file is read.
    destinations: ClassVar[tuple[str, ...]] = (
        "output",
        "results",
        "checkpoint",
        "table",
        "output_path",
        "to",
    )

    workdir: Annotated[
        str, About("Relative paths start here.", "FOLDER", "this folder", option=False)
    ] = ""
    python: Annotated[str | None, About("The Python that runs your code.", "PROGRAM", "ours")] = (
        None
    )
    env: Annotated[
        dict[str, str],
        About("A variable for child processes.", "NAME=VALUE", example="A=1", read=variables),
    ] = {}
    timeout: Annotated[Seconds, About("A trial that takes longer has hung.", "SECONDS")] = 3600.0
    retries: Annotated[
        int, msgspec.Meta(ge=0, le=100), About("Further tries of a failed trial.", "N")
    ] = 1
    reset_command: Annotated[
        str | None, About("Resets the card after a crash or a hang.", "COMMAND", "none")
    ] = None
    reset_timeout: Annotated[Seconds, About("The longest that a reset may take.", "SECONDS")] = (
        120.0
    )
    devices: Annotated[
        str | None,
        About("Devices to spread over: 0,1 or all.", "LIST", "this host", read=comma_separated),
    ] = None
    hosts: Annotated[
        str | None,
        About("Run on these hosts, over ssh: a,b or all.", "LIST", read=comma_separated),
    ] = None
    launcher: Annotated[
        str | None, About("Run behind this prefix, such as 'srun --gres gpu:1'.", "COMMAND")
    ] = None
    ray: Annotated[str | None, About("Run on this Ray cluster.", "ADDRESS", "this host only")] = (
        None
    )

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def remote(self) -> bool:
        """Whether jobs run on other hosts, which share no programs or files with this one."""
        return any(getattr(self, name) is not None for name in REMOTE_SETTINGS)

    @property
    def placement(self) -> Placement:
        return Placement(
            self.devices, self.ray, self.hosts, self.launcher, self.python, self.workdir, self.env
        )

    @property
    def interpreter(self) -> str:
        """The Python for the user's own code."""
        return self.program(self.python) if self.python else sys.executable

    def unused(self) -> Iterator[str]:
        """The settings that have no effect, as the others stand."""
        if self.reset_command is None:
            yield "reset_timeout"
        if self.remote:
            yield from ("hosts", "launcher") if self.ray else ("ray",)

    def path(self, typed: str | Path) -> Path:
        return user_path(typed, self.workdir)

    def file(self, typed: str | Path) -> Path:
        return user_file(typed, self.workdir)

    def program(self, name: str) -> str:
        """Where a program is, or an error that says it is not. Another host's is not looked up."""
        wanted = str(self.path(name)) if "/" in name else name
        if self.remote:
            return wanted
        if found := shutil.which(wanted, path=self.env.get("PATH")):
            return found
        raise InputError(f"cannot run {name}: no such program, or it is not executable")

    def words(self, command: str) -> list[str]:
        """A command as arguments, split as a shell would, though none ever runs it.

        `{python}` becomes the `interpreter`. Another host puts its own in place of ours.
        """
        lexer = shlex.shlex(command, posix=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        lexer.whitespace += "\N{NO-BREAK SPACE}"  # as pasted from a wiki or a chat
        try:
            words = list(lexer)
        except ValueError as error:
            raise InputError(f"cannot read the command {command!r}: {error}") from None
        if not words:
            raise InputError("the command is empty")
        if operator := next((word for word in words if word in ("|", "&&", "||", ">", ";")), None):
            raise InputError(f"commands run without a shell: for {operator}, use sh -c '...'")
        if words[0].partition("=")[0].isidentifier() and "=" in words[0]:
            words.insert(0, "env")
        words = [_PYTHON.sub(lambda _: self.interpreter, word) for word in words]
        self.program(words[0])
        return [str(self.path(words[0])) if words[0].startswith("~") else words[0], *words[1:]]


S = TypeVar("S", bound=RunSpec)


def build_spec(kind: type[S], values: Mapping[str, Any], source: str | Path = "options") -> S:
    """A spec from a file's or a command line's values. `None` leaves a field at its default."""
    settings = settings_of(kind)
    read: dict[str, Any] = {}
    for typed, value in values.items():
        name, value = _affirmed(field_name(typed), value, settings)
        if name not in settings:
            raise InputError(f"{source}: {unknown('setting', str(typed), settings)}")
        if name in read:
            raise InputError(f"{source}: {name} is set twice; keep one")
        if value is not None:
            read[name] = settings[name].read(value)
    return convert(read, kind, source)


def revised(spec: S, changes: Mapping[str, Any]) -> S:
    """The spec with some fields changed. Values may be text, as `rerun --set` gives them."""
    settings = settings_of(type(spec))
    changed = dict(_affirmed(field_name(k), _unless_blank(v), settings) for k, v in changes.items())
    values = spec_values(spec)
    if one := assignment(changed.get("env")):
        changed["env"] = spec.env | one
    for names in spec.alternatives:
        if any(changed.get(name) is not None for name in names):
            values |= dict.fromkeys(names)
    return build_spec(type(spec), values | changed)


def spec_values(spec: RunSpec) -> dict[str, Any]:
    values: dict[str, Any] = msgspec.to_builtins(spec)
    del values["kind"]
    return values


def check_common(spec: RunSpec) -> None:
    try:
        msgspec.json.encode(spec)
    except UnicodeEncodeError as error:
        raise InputError(f"{error.object!a} is not valid UTF-8, so a run cannot store it") from None
    if not Path(spec.workdir).is_dir():
        raise InputError(f"the working folder {spec.workdir} does not exist")
    if spec.python:
        spec.program(spec.python)
    if spec.reset_command is not None:
        spec.words(spec.reset_command)


def field_name(typed: object) -> str:
    return str(typed).strip().lower().removeprefix("--").replace("-", "_")


def _affirmed(name: str, value: Any, settings: Mapping[str, Setting]) -> tuple[str, Any]:
    """`no_confirm: true`, spelt as the command's option is, as `confirm: false`."""
    setting = settings.get(name.removeprefix("no_"))
    if name in settings or setting is None or not isinstance(setting.default, bool):
        return name, value
    return setting.name, None if value is None else not convert(setting.read(value), bool, name)


def _unless_blank(value: object) -> object:
    return None if isinstance(value, str) and value.strip() in ("", "null") else value
