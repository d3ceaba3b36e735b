"""tt-transformers' decoder config: a dtype for each tensor group, a fidelity for each operator."""

import json
from collections.abc import Iterator
from pathlib import Path

import msgspec

from mpconsole.core.errors import InputError, located, unknown
from mpconsole.core.files.documents import convert
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.precision.exports.options import ExportOptions
from mpconsole.core.precision.formats import Precision, number_format
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.precision.plan import Plan, some_of
from mpconsole.core.precision.targets import Target

_KV_CACHE = "KV_CACHE"
_ACTIVATION = "ACTIVATION"
_IF_MISSING = "BFP8"


class _Decoder(msgspec.Struct, forbid_unknown_fields=True):
    precision_cfg: dict[str, str] | None = None
    fidelity_cfg: dict[str, str] | None = None


class _DecoderConfig(msgspec.Struct):
    decoders: dict[int, _Decoder]


class _OperatorSettings(msgspec.Struct):
    operators: dict[str, list[str]]
    fidelities: dict[str, str]
    default_fidelities: dict[str, str] = {}
    preset: _Decoder = msgspec.field(default_factory=_Decoder)


def render(plan: Plan, to: Path, options: ExportOptions) -> list[ExportFile]:
    settings = convert(plan.target.settings, _OperatorSettings, plan.target.name)
    chosen = {(g.layer, g.label): plan.precisions[g.weights[0].name] for g in plan.groups}
    decoders = {}
    # Nothing is left out, since the library fills a missing section from a preset with BFP4 in it.
    for layer in range(plan.inventory.layers):
        dtypes: dict[str, str] = {}
        fidelities: dict[str, str] = {}
        for group, operators in settings.operators.items():
            precision = chosen.get((layer, group), plan.target.high)
            dtypes[group] = _spelling(precision.weights)
            with located(f"{group} of decoder {layer}"):
                fidelities |= dict.fromkeys(operators, _fidelity(precision, settings))
        dtypes[_KV_CACHE] = _spelling(plan.target.kv_cache or _IF_MISSING)
        decoders[layer] = _Decoder(dtypes, fidelities)
    text = json.dumps(msgspec.to_builtins(_DecoderConfig(decoders)), indent=2) + "\n"
    return [ExportFile(to, text, tuple(_notes(plan, settings)))]


def _notes(plan: Plan, settings: _OperatorSettings) -> Iterator[str]:
    if all(_fidelity(plan.precisions[w.name], settings) == "HIFI4" for w in plan.weights):
        yield "every fidelity is HIFI4, the slowest, and its fp32 sums may not fit an MLP in L1"
    if experts := [weight.module for weight in plan.lowered if weight.expert]:
        yield f"tt-transformers keeps routed experts in BFP8, and will not lower {some_of(experts)}"


def read(document: object, path: Path, inventory: Inventory, target: Target) -> Plan:
    """Gaps are filled as the library fills them."""
    settings = convert(target.settings, _OperatorSettings, target.name)
    given = convert(document, _DecoderConfig, path).decoders
    for layer in given.keys() - range(inventory.layers):
        last = inventory.layers - 1
        raise InputError(f"{path}: {inventory.name} has decoders 0 to {last}, not {layer}")
    decoders = [given.get(layer, _Decoder()) for layer in range(inventory.layers)]
    dtypes = [_section(d.precision_cfg, settings.preset.precision_cfg) for d in decoders]
    fidelities = [_section(d.fidelity_cfg, settings.preset.fidelity_cfg) for d in decoders]
    for layer, section in enumerate(dtypes):
        _check_activations(section, f"{path}, decoder {layer}")
    with located(f"{path}, {_KV_CACHE}"):
        caches = {number_format(section.get(_KV_CACHE, _IF_MISSING)) for section in dtypes}
    cache = min(caches, key=lambda dtype: dtype.bits).short
    plan = Plan.all_high(inventory, msgspec.structs.replace(target, kv_cache=cache))
    precisions: dict[str, Precision] = {}
    for group in plan.groups:
        layer = group.layer or 0
        fidelity = fidelities[layer].get(
            settings.operators[group.label][0], settings.default_fidelities.get(group.label)
        )
        with located(f"{path}, decoder {layer}"):
            if fidelity and fidelity.upper() not in settings.fidelities:
                raise unknown("fidelity", fidelity, settings.fidelities)
            math = Precision.parse(
                settings.fidelities[fidelity.upper()] if fidelity else target.high
            )
            precision = math.replace(weights=dtypes[layer].get(group.label, _IF_MISSING))
        precisions |= dict.fromkeys(group.names, precision)
    plan = plan.setting(precisions).warning(*_gaps(decoders, path), *_ignored(given, plan, path))
    if len(caches) > 1:
        return plan.warning(f"{path} has several {_KV_CACHE} formats: all are read as {cache}")
    return plan


def _check_activations(dtypes: dict[str, str], place: str) -> None:
    """A plan has no room for that key, so neither a figure nor an export would show it."""
    asked = dtypes.get(_ACTIVATION, "BF16")
    if asked.upper() != "BF16":
        raise InputError(
            f"{place}: {_ACTIVATION} is {asked}, but only BF16 activations can be measured for "
            "tt-transformers: leave the key out"
        )


def _section(given: dict[str, str] | None, preset: dict[str, str] | None) -> dict[str, str]:
    return (preset or {}) if given is None else given


def _gaps(decoders: list[_Decoder], path: Path) -> Iterator[str]:
    gaps = [
        f"{section} of decoder {layer}"
        for layer, decoder in enumerate(decoders)
        for section in decoder.__struct_fields__
        if getattr(decoder, section) is None
    ]
    if gaps:
        yield (
            f"{path} lacks {some_of(gaps)}: tt-transformers fills them from its preset, which has"
            " FF1_FF3 in BFP4 at LOFI, and so they are read"
        )


def _ignored(decoders: dict[int, _Decoder], plan: Plan, path: Path) -> Iterator[str]:
    """Keys that ask for a format and set none, as FF1_FF3 does in a layer of routed experts."""
    used = {(group.layer, group.label) for group in plan.groups}
    ignored = [
        f"{key} of decoder {layer}"
        for layer, decoder in decoders.items()
        for key, dtype in (decoder.precision_cfg or {}).items()
        if key.startswith("FF") and (layer, key) not in used and dtype.upper() != _IF_MISSING
    ]
    if ignored:
        yield f"{path}: tt-transformers ignores {some_of(ignored)}, as routed experts stay in BFP8"


def _spelling(dtype: str) -> str:
    return number_format(dtype).short.upper()


def _fidelity(precision: Precision, settings: _OperatorSettings) -> str:
    math = Precision(precision.fidelity, precision.fp32)
    for name, meaning in settings.fidelities.items():
        if Precision.parse(meaning).replace(l1acc=False) == math:
            return name
    known = ", ".join(dict.fromkeys(settings.fidelities.values()))
    raise InputError(f"it has no kernel config for {math.short}, only {known}")
