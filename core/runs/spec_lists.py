"""A spec file that lists several models or goals: a run for each combination of them."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from mpconsole.core.errors import InputError, located
from mpconsole.core.runs.kind import Kind, kind_named, spec_document
from mpconsole.core.runs.settings import settings_of
from mpconsole.core.runs.spec import RunSpec, build_spec, field_name, revised

MAX_RUNS = 100  # each waits for its device in a process of its own

Values = dict[str, Any]


@dataclass(frozen=True)
class SpecList:
    specs: list[RunSpec]
    listed: bool  # whether the file has a list, if only of one


def read_spec_list(path: Path, changes: Mapping[str, Any]) -> SpecList:
    kind, values = spec_document(path)
    with located(path):
        shared, axes = _axes(kind, values)
    if (count := math.prod(map(len, axes))) > MAX_RUNS:
        raise InputError(f"{path} makes {count:,} runs, and {MAX_RUNS} is the most: split it")
    specs: list[RunSpec] = []
    labels: list[str] = []
    for chosen in product(*axes):
        own = {name: value for each in chosen for name, value in each.items()}
        if len(own) < sum(map(len, chosen)):
            twice = Counter(name for each in chosen for name in each).most_common(1)[0][0]
            raise InputError(f"{path}: two of its lists set {twice}; keep one")
        spec = revised(_spec(kind, shared, own, path), changes)
        if spec not in specs:
            specs.append(spec)
            labels.append(_label(own))
    return SpecList(_set_apart(specs, labels) if specs[1:] else specs, bool(axes))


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
    for number, (spec, label, own) in enumerate(zip(specs, labels, outputs, strict=True), 1):
        folder = label if label and labels.count(label) == 1 else f"{label}-{number}".lstrip("-")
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
