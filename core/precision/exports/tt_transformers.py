"""tt-transformers' decoder config: a dtype for each tensor group, a fidelity for each operator."""

import json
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


class _OperatorSettings(msgspec.Struct):
    operators: dict[str, list[str]]
    fidelities: dict[str, str]


class _Decoder(msgspec.Struct, forbid_unknown_fields=True):
    precision_cfg: dict[str, str] = {}
    fidelity_cfg: dict[str, str] = {}


class _DecoderConfig(msgspec.Struct):
    decoders: dict[int, _Decoder]


def render(plan: Plan, to: Path, options: ExportOptions) -> list[ExportFile]:
    settings = convert(plan.target.settings, _OperatorSettings, plan.target.name)
    chosen = {(g.layer, g.label): plan.precisions[g.weights[0].name] for g in plan.groups}
    config = _DecoderConfig({layer: _Decoder() for layer in range(plan.inventory.layers)})
    # Nothing is left out, since the library fills gaps from a preset that has BFP4 in it.
    for layer, decoder in config.decoders.items():
        for group, operators in settings.operators.items():
            precision = chosen.get((layer, group), plan.target.high)
            decoder.precision_cfg[group] = number_format(precision.weights).short.upper()
            with located(f"{group} of decoder {layer}"):
                decoder.fidelity_cfg |= dict.fromkeys(operators, _fidelity(precision, settings))
    return [ExportFile(to, json.dumps(msgspec.to_builtins(config), indent=2) + "\n")]


def read(document: object, path: Path, inventory: Inventory, target: Target) -> Plan:
    settings = convert(target.settings, _OperatorSettings, target.name)
    decoders = convert(document, _DecoderConfig, path).decoders
    for layer in decoders.keys() - range(inventory.layers):
        last = inventory.layers - 1
        raise InputError(f"{path}: {inventory.name} has decoders 0 to {last}, not {layer}")
    precisions: dict[str, Precision] = {}
    missing = []
    for group in target.groups(inventory):
        decoder = decoders.get(group.layer or 0, _Decoder())
        dtype = decoder.precision_cfg.get(group.label)
        fidelity = decoder.fidelity_cfg.get(settings.operators[group.label][0])
        if not (dtype and fidelity):
            missing.append(f"{group.label} of decoder {group.layer}")
        with located(f"{path}, decoder {group.layer}"):
            if fidelity and fidelity.upper() not in settings.fidelities:
                raise unknown("fidelity", fidelity, settings.fidelities)
            math = settings.fidelities[fidelity.upper()] if fidelity else target.high
            precision = Precision.parse(math).replace(weights=dtype or target.high.weights)
        precisions |= dict.fromkeys(group.names, precision)
    plan = Plan.all_high(inventory, target).setting(precisions)
    if not missing:
        return plan
    return plan.warning(
        f"{path} leaves {some_of(missing)} incomplete; gaps are read as {target.high.short},"
        " but tt-transformers fills them from its preset, which may be BFP4"
    )


def _fidelity(precision: Precision, settings: _OperatorSettings) -> str:
    math = Precision(precision.fidelity, precision.fp32)
    for name, meaning in settings.fidelities.items():
        if Precision.parse(meaning) == math:
            return name
    known = ", ".join(dict.fromkeys(settings.fidelities.values()))
    raise InputError(f"it has no kernel config for {math.short}, only {known}")
