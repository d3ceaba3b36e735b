"""A layer plan in the keys of BioNeMo's Hydra configs."""

from pathlib import Path
from typing import Any

import msgspec
import yaml

from mpconsole.core.errors import InputError, located
from mpconsole.core.files.documents import convert
from mpconsole.core.layers.plan import FORMATS, LayerPlan, resolve_layers


class _Format(msgspec.Struct, frozen=True):
    enabled: bool = False
    fp8_recipe: str = ""


class _Config(msgspec.Struct):
    fp8_config: _Format | None = None
    fp4_config: _Format | None = None
    fp8_layers: list[int] | None = None
    fp4_layers: list[int] | None = None


def config_text(plan: LayerPlan, fp8_recipe: str = "") -> str:
    nested: dict[str, Any] = {}
    for key, value in _values(plan, fp8_recipe).items():
        section, dot, name = key.rpartition(".")
        (nested.setdefault(section, {}) if dot else nested)[name] = value
    body = yaml.safe_dump(nested, sort_keys=False, default_flow_style=None, width=1000)
    return f"# @package _global_\n{body}"


def hydra_overrides(plan: LayerPlan, fp8_recipe: str = "") -> list[str]:
    """Arguments for a recipe's training script."""
    return [
        f"{key}={value if isinstance(value, str) else msgspec.json.encode(value).decode()}"
        for key, value in _values(plan, fp8_recipe).items()
    ]


def parse_config(document: object, source: Path, num_layers: int) -> tuple[LayerPlan, str]:
    """The plan and the FP8 recipe of one config file. Its `defaults` list is not followed."""
    config = convert(document, _Config, source)
    if config == _Config():
        raise InputError(f"{source} has none of fp8_config, fp4_config, fp8_layers, fp4_layers")
    fp8, fp4 = config.fp8_config or _Format(), config.fp4_config or _Format()
    with located(source):
        plan = resolve_layers(
            num_layers,
            fp8_enabled=fp8.enabled,
            fp4_enabled=fp4.enabled,
            fp8_layers=config.fp8_layers,
            fp4_layers=config.fp4_layers,
        )
    return plan, fp8.fp8_recipe


def _values(plan: LayerPlan, fp8_recipe: str) -> dict[str, object]:
    values: dict[str, object] = {f"{n}_config.enabled": bool(plan.layers(n)) for n in FORMATS}
    if fp8_recipe:
        values["fp8_config.fp8_recipe"] = fp8_recipe
    # Both lists always: a missing one would take every layer that the other leaves.
    return values | {f"{name}_layers": plan.layers(name) for name in FORMATS}
