"""A spec file that lists several models or goals: a run for each combination of them."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import msgspec

from mpconsole.core.errors import InputError, located
from mpconsole.core.files.documents import convert
from mpconsole.core.runs.kind import Kind, kind_named, spec_document
from mpconsole.core.runs.settings import settings_of
from mpconsole.core.runs.spec import RunSpec, build_spec, field_name, revised

MAX_RUNS = 100  # each waits for its device in a process of its own

Values = dict[str, Any]


class StartOptions(msgspec.Struct, frozen=True):
    """The options of every command that starts a run, which are no settings of the run."""

    name: str = ""
    json: bool = False
    detach: bool = False


@dataclass(frozen=True)
class SpecList:
    specs: list[RunSpec]
    names: list[str]  # of their runs; empty for one that has none
    listed: bool  # whether the file has a list, if only of one
    options: StartOptions


def read_spec_list(path: Path, changes: Mapping[str, Any]) -> SpecList:
    kind, values = spec_document(path)
    written, values = split_options(values)
    given, changes = split_options(changes)
    options = convert(written | given, StartOptions, path)
    with located(path):
        shared, axes = _axes(kind, values)
    if (count := math.prod(map(len, axes))) > MAX_RUNS:
        raise InputError(f"{path} makes {count:,} runs, and {MAX_RUNS} is the most: split it")
    specs: list[RunSpec] = []
    labels: list[str] = []
    names: list[str] = []
    for chosen in product(*axes):
        own = {name: value for each in chosen for name, value in each.items()}
        if len(own) < sum(map(len, chosen)):
            twice = Counter(name for each in chosen for name in each).most_common(1)[0][0]
            raise InputError(f"{path}: two of its lists set {twice}; keep one")
        name = str(own.pop("name", None) or options.name)
        spec = revised(_spec(kind, shared, own, path), changes)
        if spec not in specs:
            specs.append(spec)
            labels.append(_label(own))
            names.append(name)
    if len(specs) == 1:
        return SpecList(specs, names, bool(axes), options)
    labels = [
        label if label and labels.count(label) == 1 else f"{label}-{number}".lstrip("-")
        for number, label in enumerate(labels, 1)
    ]
    names = [
        f"{name}-{label}" if name and names.count(name) > 1 else name
        for name, label in zip(names, labels, strict=True)
    ]
    return SpecList(_set_apart(specs, labels), names, True, options)


def split_options(values: Mapping[str, Any]) -> tuple[Values, Values]:
    """Those that are `StartOptions`, and the rest."""
    options, rest = {}, {}
    for typed, value in values.items():
        if (name := field_name(typed)) not in StartOptions.__struct_fields__:
            rest[typed] = value
        elif value is not None:  # YAML takes a name such as 2027-01-02 for a date
            options[name] = str(value) if name == "name" else value
    return options, rest


def _axes(kind: Kind[Any], values: Values) -> tuple[Values, list[list[Values]]]:
    """What all runs share, and the lists: `models`, `goals`, and any in place of one value."""
    spec_type: type = kind.spec_type
    settings, shared, axes = settings_of(spec_type), {}, []
    for typed, value in values.items():
        name = field_name(typed)
        single = name in settings and isinstance(value, list) and not settings[name].takes_lists
        if name in ("models", "goals") and "model" in settings:
            entries = value if isinstance(value, list) else [value] * (value is not None)
            axes.append([_entry(name, entry) for entry in entries])
        elif single:
            axes.append([{name: each} for each in value])
        else:
            shared[typed] = value
            continue
        if not axes[-1]:
            raise InputError(f"{name} lists nothing")
    return shared, axes


def _entry(name: str, entry: object) -> Values:
    if isinstance(entry, dict):
        return {field_name(key): value for key, value in entry.items()}
    if name == "goals":
        raise InputError(f"each of goals is a mapping, such as `fit: 200MB`, not {entry!r}")
    return {"model": entry}


def _spec(kind: Kind[Any], shared: Values, own: Values, path: Path) -> RunSpec:
    """A listed value takes the place of a shared one, and of those that it cannot go with."""
    rivals = (names for names in kind.spec_type.alternatives if own.keys() & set(names))
    replaced = set(own).union(*rivals)
    kept = {name: value for name, value in shared.items() if field_name(name) not in replaced}
    spec: RunSpec = build_spec(kind.spec_type, kept | own, path)
    return spec


def _label(own: Values) -> str:
    """For a folder's name: `fit-200MB`."""
    words = (Path(str(v)).name if name == "model" else f"{name} {v}" for name, v in own.items())
    return re.sub(r"[^\w.]+", "-", " ".join(words)).strip("-.")[:80]


def _set_apart(specs: list[RunSpec], labels: list[str]) -> list[RunSpec]:
    """Runs that would write the same file each get a folder for it."""
    outputs = [_outputs(spec) for spec in specs]
    writers = Counter(path for own in outputs for path in own.values())
    apart = []
    for spec, folder, own in zip(specs, labels, outputs, strict=True):
        shared = {name: path for name, path in own.items() if writers[path] > 1}
        moved = {name: str(path.parent / folder / path.name) for name, path in shared.items()}
        here = f"{spec.path('')}/"
        apart.append(revised(spec, {name: path.removeprefix(here) for name, path in moved.items()}))
    return apart


def _outputs(spec: RunSpec) -> dict[str, Path]:
    try:
        return kind_named(spec.kind).outputs(spec)
    except InputError:  # it is refused when it starts, and the others go on
        return {}
