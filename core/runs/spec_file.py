"""Specs as YAML files: a run's own `spec.yaml`, or one that a person wrote."""

from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import read_yaml, to_yaml
from mpconsole.core.files.numbers import whole_number
from mpconsole.core.runs.kind import kind_named
from mpconsole.core.runs.spec import SPEC_VERSION, RunSpec, build_spec, field_name, spec_values


def spec_text(spec: RunSpec) -> str:
    return to_yaml({"version": SPEC_VERSION, "kind": spec.kind, **spec_values(spec)})


def read_spec(path: Path) -> RunSpec:
    document = read_yaml(path)
    if not isinstance(document, dict):
        raise InputError(f"{path}: a spec is a mapping, with `kind` and that kind's settings")
    header = {field_name(key): value for key, value in document.items()}
    if whole_number(header.get("version", 1), f"{path}: version") > SPEC_VERSION:
        raise InputError(f"{path} is from a newer mpconsole: upgrade to open it")
    if "kind" not in header:
        raise InputError(f"{path} does not say its `kind`: search, score, eval, tune or bench")
    kind = kind_named(field_name(header["kind"]))
    values = {k: value for k, value in document.items() if field_name(k) not in ("version", "kind")}
    spec: RunSpec = build_spec(kind.spec_type, values, path)
    return spec
