"""What an llm-compressor recipe, or a checkpoint's config.json, asks of any model.

Every field is read, known to change no number, listed as not emulated, or refused by name.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import msgspec

from mpconsole.core.errors import InputError, located, unknown
from mpconsole.core.files.documents import convert
from mpconsole.core.precision.exports.recipe_formats import (
    UNQUANTISED,
    Arguments,
    Dtypes,
    cache_dtype,
    preset_dtypes,
    scheme_dtypes,
    vocabulary,
)
from mpconsole.core.precision.formats import number_format

# Saving a recipe over an earlier one numbers the stages of one name.
_SECTION = re.compile(r"\w*_stage(_\d+)?|(\w*_)?modifiers")
_MODIFIER = re.compile(r"\w+Modifier")
_BESIDE_MODIFIERS = ("args", "metadata", "version", "run_type", "group")
_PLAIN = "QuantizationModifier"
QUANTISATION = "quantization_config"
CONFIG_KEYS = (QUANTISATION, "compression_config")  # the second is compressed-tensors' old name
_MODEL_KEYS = ("model_type", "architectures")
_METHODS = ("compressed-tensors", "compressed_tensors", "sparseml")
_RANGE_OBSERVERS = ("minmax", "static_minmax", "memoryless_minmax")

Names = str | list[str]


@dataclass(frozen=True)
class Scheme:
    name: str  # for messages
    targets: list[str]
    dtypes: Dtypes


@dataclass(frozen=True)
class Quantiser:
    """A modifier that gives formats. Its `ignore` holds for its own schemes alone."""

    name: str
    schemes: list[Scheme]
    ignore: list[str]


@dataclass
class Recipe:
    quantisers: list[Quantiser] = field(default_factory=list)
    kv_cache: str | None = None
    of_checkpoint: bool = False  # whether its names are a checkpoint's, and not transformers'
    # What chooses the values within its formats, where the emulator rounds plainly.
    not_emulated: list[str] = field(default_factory=list)


class _Group(msgspec.Struct, forbid_unknown_fields=True):
    targets: Names
    weights: Arguments | None = None
    input_activations: Arguments | None = None
    output_activations: Arguments | None = None
    format: str | None = None  # how the codes are stored


class _Modifier(msgspec.Struct):
    """The fields by which any modifier gives formats."""

    config_groups: dict[str, Any] | None = None
    scheme: str | dict[str, Any] | None = None
    targets: Names = "Linear"
    ignore: Names | None = None
    kv_cache_scheme: Arguments | None = None
    weight_observer: str | None = None
    input_observer: str | None = None
    output_observer: str | None = None
    observer: str | dict[Literal["weights", "input", "output"], str] | None = None

    def observer_of(self, side: Literal["weights", "input"]) -> str | None:
        """In place of its schemes' own. Early releases took one name, for the weights."""
        by_side = {"weights": self.observer} if isinstance(self.observer, str) else self.observer
        own = self.weight_observer if side == "weights" else self.input_observer
        return by_side.get(side, own) if by_side else own


class _CheckpointConfig(msgspec.Struct, forbid_unknown_fields=True):
    config_groups: dict[str, Any] | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: Arguments | None = None
    sparsity_config: dict[str, Any] | None = None
    moe_sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None
    quant_method: Any = None
    quantization_status: Any = None
    format: Any = None
    global_compression_ratio: Any = None
    version: Any = None


def may_be_recipe(text: str) -> bool:
    """Whether a file is worth parsing to find out."""
    return bool(re.search(r"""(Modifier|_stage|\bconfig_groups)["']?\s*:""", text))


def is_recipe(document: object) -> bool:
    if isinstance(document, list):
        return any(map(is_recipe, document))
    keys = map(str, document) if isinstance(document, dict) else ()
    return _is_checkpoints(document) or any(
        _SECTION.fullmatch(key) or _MODIFIER.fullmatch(key) for key in keys
    )


def parse_recipe(document: Any, path: Path) -> Recipe:
    reader = _Reader()
    with located(path):
        if _is_checkpoints(document):
            reader.read_checkpoint(_quantization_config(document))
        else:
            for name, fields in _modifiers(document):
                reader.read_modifier(name, fields)
        return reader.finished()


def _is_checkpoints(document: object) -> bool:
    telling = (*CONFIG_KEYS, *_MODEL_KEYS, "config_groups", "quant_method")
    return isinstance(document, dict) and any(key in document for key in telling)


def _quantization_config(config: dict[str, Any]) -> dict[str, Any]:
    """From a whole config.json, or given alone."""
    if "config_groups" in config or "quant_method" in config:
        return config
    for holder in (config, config.get("text_config")):
        for key in CONFIG_KEYS:
            if isinstance(holder, dict) and holder.get(key):
                return convert(holder[key], dict[str, Any], key)
    raise InputError("this model's config has no quantization_config, so it gives no formats")


def _modifiers(section: object) -> Iterator[tuple[str, dict[str, Any]]]:
    """In their order, from stages and groups that are mappings or lists."""
    if isinstance(section, list):
        for entry in section:
            yield from _modifiers(entry)
    elif isinstance(section, dict):
        for key, value in section.items():
            if _MODIFIER.fullmatch(name := str(key)):
                yield name, convert(value or {}, dict[str, Any], name)
            elif _SECTION.fullmatch(name):
                with located(name):
                    inner = list(_modifiers(value))
                yield from inner
            elif name not in _BESIDE_MODIFIERS:
                raise InputError(
                    f"{name!r} is not a NAME_stage, a NAME_modifiers or a modifier:"
                    " check its spelling and its indent"
                )
    elif section is not None:
        raise InputError(f"expected modifiers with their fields, got {section!r}")


class _Reader:
    def __init__(self) -> None:
        self._recipe = Recipe()
        self._observers: list[str] = []  # those that choose other scales than the emulator's

    def read_checkpoint(self, fields: dict[str, Any]) -> None:
        if (method := fields.get("quant_method", _METHODS[0])) not in _METHODS:
            raise InputError(f"its quant_method is {method}, and only {_METHODS[0]} is read")
        name = CONFIG_KEYS[0]
        config = convert(fields, _CheckpointConfig, name)
        unapplied = {
            "sparsity_config": _is_sparse(config.sparsity_config),
            "moe_sparsity_config": config.moe_sparsity_config,
            "transform_config": config.transform_config,
        }
        for key, is_given in unapplied.items():
            if is_given:
                raise InputError(f"the emulator cannot apply its {key}")
        self._recipe.of_checkpoint = True
        self._recipe.not_emulated.append("any algorithm that made the checkpoint")
        modifier = _Modifier(
            config.config_groups, ignore=config.ignore, kv_cache_scheme=config.kv_cache_scheme
        )
        with located(name):
            self._read_formats(name, modifier)

    def read_modifier(self, name: str, fields: dict[str, Any]) -> None:
        known = vocabulary()
        for what_it_does, names in known.refused.items():
            if name in names:
                raise InputError(
                    f"{name} {what_it_does}, which the emulator cannot:"
                    " remove it to measure the formats alone"
                )
        if name != _PLAIN and name not in known.algorithms:
            raise unknown("modifier", name, (_PLAIN, *known.algorithms))
        given = {key: value for key, value in fields.items() if value is not None}
        modifier = convert(given, _Modifier, name)
        allowed = {*_Modifier.__struct_fields__, *known.bookkeeping}
        allowed.update(known.algorithms.get(name, ()))
        with located(name):
            if strangers := fields.keys() - allowed:
                raise unknown("field", min(strangers), sorted(allowed))
            self._read_formats(name, modifier)
        if name != _PLAIN:
            self._recipe.not_emulated.append(name)

    def finished(self) -> Recipe:
        """Where no algorithm is left out anyway, an observer must not be either."""
        recipe = self._recipe
        dtypes = {scheme.dtypes for each in recipe.quantisers for scheme in each.schemes}
        if dtypes <= {UNQUANTISED} and not recipe.kv_cache:
            raise InputError("it quantises nothing: give a scheme, or config_groups with weights")
        if self._observers and not recipe.not_emulated:
            raise InputError(
                f"the emulator does not run {self._observers[0]}: to measure scales that are taken"
                " from the largest values, give the observer static_minmax"
            )
        recipe.not_emulated = list(dict.fromkeys(recipe.not_emulated + self._observers))
        return recipe

    def _read_formats(self, name: str, modifier: _Modifier) -> None:
        schemes = list(self._schemes(modifier))
        if cache := modifier.kv_cache_scheme:
            with located("kv_cache_scheme"):
                self._recipe.kv_cache = cache_dtype(cache)
            self._note_observer(cache.observer, "the KV cache")
            # llm-compressor then clears any earlier format of the modifier's targets.
            schemes = schemes or [Scheme("targets", _listed(modifier.targets), UNQUANTISED)]
        if schemes:
            self._recipe.quantisers.append(Quantiser(name, schemes, _listed(modifier.ignore)))

    def _schemes(self, modifier: _Modifier) -> Iterator[Scheme]:
        if modifier.scheme is not None and modifier.config_groups is not None:
            raise InputError("it has both scheme and config_groups: keep one")
        groups: dict[str, Any] = modifier.config_groups or {}
        if isinstance(modifier.scheme, str):
            groups = {modifier.scheme: modifier.targets}
        elif modifier.scheme and "weights" in modifier.scheme:  # as early releases allowed
            groups = {"scheme": {"targets": modifier.targets} | modifier.scheme}
        elif modifier.scheme:
            groups = modifier.scheme
        for name, given in groups.items():
            if isinstance(given, dict):
                group = convert(given, _Group, name)
                with located(name):
                    dtypes = _group_dtypes(group)
            else:
                group, dtypes = convert({"targets": given}, _Group, name), preset_dtypes(name)
            self._note_observers(modifier, group, dtypes)
            yield Scheme(name, _listed(group.targets), dtypes)

    def _note_observers(self, modifier: _Modifier, group: _Group, dtypes: Dtypes) -> None:
        weights, inputs = group.weights or Arguments(), group.input_activations or Arguments()
        if dtypes != UNQUANTISED:
            self._note_observer(modifier.observer_of("weights") or weights.observer, "weights")
        if number_format(dtypes[1]).calibrated:
            observer = modifier.observer_of("input") or inputs.observer
            # A float is as fine under any scale near the range, but an integer's step is the scale.
            if inputs.type == "int" and group.input_activations and observer != "static_minmax":
                self._observers.append(f"the observer {observer or 'minmax'} on activations")
            else:
                self._note_observer(observer, "activations")

    def _note_observer(self, observer: str | None, subject: str) -> None:
        if observer and observer.lower().replace("-", "_") not in _RANGE_OBSERVERS:
            self._observers.append(f"the observer {observer} on {subject}")


def _group_dtypes(group: _Group) -> Dtypes:
    if group.output_activations:
        raise InputError("the emulator cannot quantise output_activations")
    return scheme_dtypes(group.weights, group.input_activations)


def _is_sparse(config: dict[str, Any] | None) -> bool:
    """Early releases wrote one for any checkpoint, counting the weights that rounded to zero."""
    if not config:
        return False
    structure = config.get("sparsity_structure")
    return config.get("format") != "dense" or structure not in (None, "unstructured", "0:0")


def _listed(names: Names | None) -> list[str]:
    return [names] if isinstance(names, str) else names or []
