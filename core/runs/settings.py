"""A spec's settings, each described once, and read from the values that people give.

Options, their help, the console's forms and spec files all follow from these descriptions.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec

from mpconsole.core.errors import InputError, unknown
from mpconsole.core.files.documents import convert, parse_yaml, read_yaml
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.quantities import byte_size, fraction, number, size_in_bytes, whole_number


@dataclass(frozen=True)
class About:
    """Stands in the annotation of each field of a spec."""

    help: str
    metavar: str = ""  # PATH is a path that may not be blank
    unset: str = ""  # what leaving it out means, where the default does not say
    example: str = ""
    read: Callable[[object, str], object] | None = None  # for more spellings than its type has
    never_blank: bool = False
    repeats: bool = False  # whether its flag may, though its default is no list
    option: bool = True  # whether its command has a flag for it


@dataclass(frozen=True)
class Setting:
    name: str
    type: Any
    default: object  # msgspec.NODEFAULT if it is required
    about: About

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def choices(self) -> list[str]:
        literals = [each for each in self._types if isinstance(each, msgspec.inspect.LiteralType)]
        return [str(value) for literal in literals for value in literal.values]

    @property
    def takes_lists(self) -> bool:
        many = msgspec.inspect.CollectionType, msgspec.inspect.DictType
        return self.about.read is comma_separated or any(isinstance(t, many) for t in self._types)

    @property
    def _types(self) -> tuple[msgspec.inspect.Type, ...]:
        info = msgspec.inspect.type_info(self.type)
        return info.types if isinstance(info, msgspec.inspect.UnionType) else (info,)

    def text(self, value: Any) -> str:
        """A value for reading, with its unit. Empty if it is not set."""
        if isinstance(value, bool):
            return "on" if value else "off"
        if isinstance(value, dict):
            return " ".join(f"{name}={item}" for name, item in value.items())
        if value is None or isinstance(value, list | tuple):
            return ", ".join(value or ())
        if self.about.read is size_in_bytes:
            return byte_size(value)
        if self.about.read is fraction:
            return f"{100 * value:.6g} %"
        return typed(value) + " s" * (self.about.metavar == "SECONDS")

    def read(self, value: object) -> object:
        """The value as its type takes it, from text too."""
        if self.about.read:
            return self.about.read(value, self.name)
        match msgspec.inspect.type_info(self.type):
            case msgspec.inspect.IntType():
                return whole_number(value, self.name)
            case msgspec.inspect.FloatType():
                return number(value, self.name)
            case msgspec.inspect.LiteralType() if str(value).lower() not in self.choices:
                raise unknown(self.name, str(value), self.choices)
        if isinstance(value, int | float) and not self._takes(value):
            return str(value) if self._takes(str(value)) else value
        if not isinstance(value, str) or self._takes(value):
            return value
        bracketed = value.rstrip()[:1] + value.rstrip()[-1:] in ("[]", "{}")
        for reading in () if bracketed else (value.lower(), [value]):
            if self._takes(reading):
                return reading
        return parse_yaml(value, self.name)

    def _takes(self, value: object) -> bool:
        try:
            msgspec.convert(value, self.type, strict=False)
        except msgspec.ValidationError:
            return False
        return True


@cache
def settings_of(spec_type: type[msgspec.Struct]) -> dict[str, Setting]:
    settings = {}
    for field in msgspec.structs.fields(spec_type):
        made = field.default_factory is not msgspec.NODEFAULT
        default = field.default_factory() if made else field.default
        notes = getattr(field.type, "__metadata__", ())
        about = next((note for note in notes if isinstance(note, About)), About(""))
        settings[field.name] = Setting(field.name, field.type, default, about)
    return settings


class _Group(msgspec.Struct, forbid_unknown_fields=True):
    title: str
    settings: list[str]
    kinds: list[str] | None = None
    changes_result: bool = True


@cache
def _groups() -> list[_Group]:
    path = CONFIGS / "settings.yaml"
    return convert(read_yaml(path), list[_Group], path)


@cache
def grouped_settings(spec_type: type[msgspec.Struct]) -> dict[str, list[Setting]]:
    """By the titles in configs/settings.yaml."""
    left, groups = dict(settings_of(spec_type)), {}
    for group in _groups():
        if group.kinds is None or spec_type.__struct_config__.tag in group.kinds:
            groups[group.title] = [left.pop(name) for name in group.settings if name in left]
    groups["Other"] = list(left.values())
    return {title: settings for title, settings in groups.items() if settings}


def result_settings(spec_type: type[msgspec.Struct]) -> list[Setting]:
    """Those that can change a run's result, in the order of their groups."""
    idle = {group.title for group in _groups() if not group.changes_result}
    groups = grouped_settings(spec_type).items()
    return [setting for title, group in groups if title not in idle for setting in group]


def typed(value: object) -> str:
    """A single value, as a person would type it."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def comma_separated(value: object, name: str = "") -> str:
    """Text such as `0,1`, which a spec file may give as a list."""
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def variables(value: object, name: str) -> dict[str, str]:
    """A mapping, which may be text: `{A: 1, B: 2}`, or one or more of `A=1` as `--env` takes it."""
    if isinstance(value, str):
        value = assignment(value) or parse_yaml(value, name)
    if isinstance(value, list):
        value = assignments(map(str, value), "env")
    if not isinstance(value, dict):
        raise InputError("env takes NAME=VALUE, or a mapping such as {NAME: VALUE}")
    for variable, setting in value.items():
        if type(setting) not in (str, int, float):  # YAML has lost how `on` or `~` was spelt
            raise InputError(f"env: put the value of {variable} in quotes")
    return {variable: str(setting) for variable, setting in value.items()}


def assignments(pairs: Iterable[str], flag: str) -> dict[str, str]:
    parsed: dict[str, str] = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (name and equals):
            raise InputError(f"{flag} takes NAME=VALUE, not {pair!r}")
        if name in parsed:
            raise InputError(f"{flag} sets {name} twice; keep one")
        parsed[name] = value
    return parsed


def assignment(value: object) -> dict[str, str]:
    """`A=1` as a mapping. Empty for anything else."""
    name, equals, setting = value.partition("=") if isinstance(value, str) else ("", "", "")
    return {name: setting} if equals and name.isidentifier() else {}
