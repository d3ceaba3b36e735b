"""What every kind of run is asked with, and how people's values become a spec."""

import shlex
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
import msgspec.inspect

from mpconsole.core.errors import InputError, unknown
from mpconsole.core.files.documents import convert, parse_yaml
from mpconsole.core.files.reading import user_file, user_path
from mpconsole.core.quantities import number, whole_number
from mpconsole.core.runs.secrets import is_secret_name

SPEC_VERSION = 1

Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e9)]


class RunSpec(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    """The base of all specs. A subclass names its kind with `tag=`.

    A field is named as its command-line option is. A stored spec lists every field, so a later
    change of a default does not change an old run. New fields need defaults.
    """

    # Fields that take more spellings than their type does, such as `90%`.
    readers: ClassVar[Mapping[str, Callable[[object, str], object]]] = {}
    # Fields of which at most one is set: giving one in a rerun clears the others.
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = ()

    workdir: str = ""  # relative paths start here; filled in when the run starts
    python: str | None = None
    env: dict[str, str] = {}
    timeout: Seconds = 3600.0
    retries: Annotated[int, msgspec.Meta(ge=0, le=100)] = 1
    reset_command: str | None = None
    reset_timeout: Seconds = 120.0
    devices: str | None = None
    ray: str | None = None

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def interpreter(self) -> str:
        """The Python for the user's own code."""
        return self.program(self.python) if self.python else sys.executable

    def path(self, typed: str | Path) -> Path:
        return user_path(typed, self.workdir)

    def file(self, typed: str | Path) -> Path:
        return user_file(typed, self.workdir)

    def program(self, name: str) -> str:
        """Where a program is, or an error that says it is not."""
        wanted = str(self.path(name)) if "/" in name else name
        if found := shutil.which(wanted, path=self.env.get("PATH")):
            return found
        raise InputError(f"cannot run {name}: no such program, or it is not executable")

    def words(self, command: str) -> list[str]:
        """A command as arguments, split as a shell would, though none ever runs it."""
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
        if self.ray is None:  # else the program is another host's
            self.program(words[0])
        return [str(self.path(words[0])) if words[0].startswith("~") else words[0], *words[1:]]


S = TypeVar("S", bound=RunSpec)


def build_spec(kind: type[S], values: Mapping[str, Any], source: str | Path = "options") -> S:
    """A spec from a file's or a command line's values. `None` leaves a field at its default."""
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    read: dict[str, Any] = {}
    for typed, value in values.items():
        name = field_name(typed)
        if name not in fields:
            raise InputError(f"{source}: {unknown('setting', str(typed), fields)}")
        if name in read:
            raise InputError(f"{source}: {name} is set twice; keep one")
        if value is not None:
            read[name] = _read(kind, fields[name], value)
    return convert(read, kind, source)


def revised(spec: S, changes: Mapping[str, Any]) -> S:
    """The spec with some fields changed. Values may be text, as `rerun --set` gives them."""
    changed = {field_name(name): _unless_blank(value) for name, value in changes.items()}
    values = spec_values(spec)
    if one := _assignment(changed.get("env")):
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
    if spec.python and spec.ray is None:
        spec.program(spec.python)
    if spec.reset_command is not None:
        spec.words(spec.reset_command)
    for name in filter(is_secret_name, spec.env):
        raise InputError(f"--env is saved with the run, so export {name} in your shell instead")


def field_name(typed: object) -> str:
    return str(typed).strip().lower().replace("-", "_")


def _unless_blank(value: object) -> object:
    return None if isinstance(value, str) and value.strip() in ("", "null") else value


def _read(kind: type[RunSpec], field: msgspec.structs.FieldInfo, value: object) -> object:
    if reader := kind.readers.get(field.name):
        return reader(value, field.name)
    if field.name == "env":
        return _variables(value)
    match msgspec.inspect.type_info(field.type):
        case msgspec.inspect.IntType():
            return whole_number(value, field.name)
        case msgspec.inspect.FloatType():
            return number(value, field.name)
        case msgspec.inspect.LiteralType(values=choices) if not _fits(value, field.type):
            if str(value).lower() not in choices:
                raise unknown(field.name, str(value), map(str, choices))
    if field.name == "devices" and isinstance(value, list):
        return ",".join(map(str, value))
    if isinstance(value, int | float) and not _fits(value, field.type):
        return str(value) if _fits(str(value), field.type) else value
    if not isinstance(value, str) or _fits(value, field.type):
        return value
    bracketed = value.rstrip()[:1] + value.rstrip()[-1:] in ("[]", "{}")
    for reading in () if bracketed else (value.lower(), [value]):
        if _fits(reading, field.type):
            return reading
    return parse_yaml(value, field.name)


def _variables(value: object) -> dict[str, str]:
    """A mapping, which may be text: `{A: 1, B: 2}`, or `A=1` as `--env` takes it."""
    if isinstance(value, str):
        value = _assignment(value) or parse_yaml(value, "env")
    if not isinstance(value, dict):
        raise InputError("env takes NAME=VALUE, or a mapping such as {NAME: VALUE}")
    for name, setting in value.items():
        if type(setting) not in (str, int, float):  # YAML has lost how `on` or `~` was spelt
            raise InputError(f"env: put the value of {name} in quotes")
    return {name: str(setting) for name, setting in value.items()}


def _assignment(value: object) -> dict[str, str]:
    """`A=1` as a mapping. Empty for anything else."""
    name, equals, setting = value.partition("=") if isinstance(value, str) else ("", "", "")
    return {name: setting} if equals and name.isidentifier() else {}


def _fits(value: object, kind: Any) -> bool:
    try:
        msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        return False
    return True
