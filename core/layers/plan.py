"""Which whole layers run in FP8, in FP4 or in BF16. Layers are numbered from 1."""

import re
from collections.abc import Iterable
from typing import Literal

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.units import plural

LayerFormat = Literal["fp8", "fp4"]

FORMATS: tuple[LayerFormat, ...] = ("fp8", "fp4")
DEFAULT_PREFIX = "model.esm.encoder.layers"
MAX_LAYERS = 10_000

_LINEAR_MODULES = "layernorm_qkv|proj|fc1|fc2"
_MATCHES_NOTHING = "(?!)"


class LayerPlan(msgspec.Struct, frozen=True):
    layer_precision: tuple[LayerFormat | None, ...]  # layer 1 first; None is BF16
    warnings: tuple[str, ...] = ()

    def layers(self, wanted: LayerFormat | None) -> list[int]:
        return [n for n, found in enumerate(self.layer_precision, 1) if found == wanted]


def resolve_layers(
    num_layers: int,
    *,
    fp8_enabled: bool = False,
    fp4_enabled: bool = False,
    fp8_layers: Iterable[int] | None = None,
    fp4_layers: Iterable[int] | None = None,
) -> LayerPlan:
    """An enabled format with no list takes the layers that the other's list does not name."""
    if not 1 <= num_layers <= MAX_LAYERS:
        raise InputError(f"the number of layers must be from 1 to {MAX_LAYERS}, not {num_layers}")
    enabled = {"fp8": fp8_enabled, "fp4": fp4_enabled}
    listed = {
        "fp8": _checked(fp8_layers, "fp8", num_layers),
        "fp4": _checked(fp4_layers, "fp4", num_layers),
    }
    if fp8_enabled and fp4_enabled and fp8_layers is None and fp4_layers is None:
        raise InputError("fp8 and fp4 are both enabled with no layers: list those of at least one")
    everything = range(1, num_layers + 1)
    chosen: dict[int, LayerFormat] = {}
    warnings = []
    for name, other in zip(FORMATS, reversed(FORMATS), strict=True):
        if not enabled[name]:
            continue
        layers = listed[name]
        if layers is None:
            claimed = listed[other] or set()
            layers = set(everything) - claimed
            if claimed and not enabled[other]:
                warnings.append(
                    f"{other} is disabled, but its list keeps {name} off layers"
                    f" {layer_ranges(claimed)}: they stay in BF16"
                )
        if overlap := layers & chosen.keys():
            raise InputError(
                f"fp8 and fp4 overlap at {plural('layer', len(overlap))} {layer_ranges(overlap)}:"
                " keep each layer in one list"
            )
        chosen |= dict.fromkeys(layers, name)
    return LayerPlan(tuple(map(chosen.get, everything)), tuple(warnings))


def layer_regex(layers: Iterable[int] | None, prefix: str = DEFAULT_PREFIX) -> str:
    """A pattern for the linear modules of these layers, as nvdlfw_inspect names them."""
    numbers = "|".join(map(str, sorted(set(layers or ()))))
    if not numbers:
        return _MATCHES_NOTHING
    return rf"{re.escape(prefix.rstrip('.'))}\.({numbers})\..*({_LINEAR_MODULES})"


def parse_layers(text: str, name: str) -> list[int]:
    """`1,2,5-8` or `[1, 2]`; empty text or `[]` is no layers."""
    inside = re.sub(r"\s*-\s*", "-", text.strip().removeprefix("[").removesuffix("]"))
    layers: list[int] = []
    for part in inside.replace(",", " ").split():
        span = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", part)
        if not span or int(span[1]) > int(span[2] or span[1]):
            raise InputError(f"{name}: {part!r} is not a layer or a rising range, as in 1,2,5-8")
        layers += range(int(span[1]), int(span[2] or span[1]) + 1)
    return layers


def layer_ranges(layers: Iterable[int]) -> str:
    """The form that `parse_layers` reads: `1-3,7`."""
    spans: list[list[int]] = []
    for layer in sorted(layers):
        if spans and spans[-1][1] == layer - 1:
            spans[-1][1] = layer
        else:
            spans.append([layer, layer])
    return ",".join(f"{first}-{last}" if last > first else str(first) for first, last in spans)


def _checked(layers: Iterable[int] | None, name: str, num_layers: int) -> set[int] | None:
    if layers is None:
        return None
    numbers = list(layers)
    for layer in numbers:
        if isinstance(layer, bool) or layer not in range(1, num_layers + 1):
            raise InputError(
                f"{name} layer {layer!r} is out of range: layers are numbered 1 to {num_layers}"
            )
    return set(map(int, numbers))
