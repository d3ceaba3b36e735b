"""The precisions that a search chooses among, and what each is expected to cost and to harm."""

from collections.abc import Sequence
from itertools import pairwise

from mpconsole.core.errors import InputError, located, unknown
from mpconsole.core.precision.formats import (
    FIDELITIES,
    GGUF_TYPE,
    PRESETS,
    Precision,
    number_format,
    number_formats,
)
from mpconsole.core.precision.targets import Target

Levels = tuple[Precision, ...]  # highest first

# A nominal card, for estimates alone: a Wormhole n150's DRAM, and its multiplier at one phase.
_BYTES_A_SECOND = 288e9
_FLOPS_A_PHASE = 262e12
_TOKENS_A_STEP = 32

# Of a product of Gaussian matrices, as backends/formats emulates it.
_FIDELITY_ERRORS = {"LoFi": 0.026, "HiFi2": 0.004, "HiFi3": 0.0001, "HiFi4": 0.0}
_BF16_SUMS_ERROR = 0.012


def rank(precision: Precision) -> tuple[float, float, int, bool, float]:
    """Orders precisions, lowest first. Several of llama.cpp's types differ only in their error."""
    weights, activations = map(number_format, precision.dtypes)
    fidelity, accuracy = FIDELITIES.index(precision.fidelity), -weights.error if weights.gguf else 0
    return weights.bits, activations.bits, fidelity, precision.fp32, accuracy


def parse_levels(text: str, target: Target) -> Levels:
    """`bf16,bfp8,bfp4` or `HiFi4,HiFi2,LoFi`: dtypes or whole precisions."""
    typed = [part.strip() for part in text.split(",") if part.strip()]
    with located("--levels"):
        levels = tuple(_level(part, target) for part in typed)
        if target.writes_gguf:  # few people know that IQ4_XS is smaller than Q4_0
            levels = tuple(sorted(set(levels), key=rank, reverse=True))
            if len(levels) < 2:
                raise InputError("give two or more, as in q8_0,q4_0")
            return levels
        if len(levels) < 2:
            raise InputError("give two or more, highest first, as in bf16,bfp8,bfp4")
        for (above, high), (below, low) in pairwise(zip(typed, levels, strict=True)):
            if rank(low) >= rank(high):
                raise InputError(f"{below} is no lower than {above}: list them highest first")
    return levels


def _level(text: str, target: Target) -> Precision:
    if not set(text) & set(":+") and text.lower() not in map(str.lower, (*FIDELITIES, *PRESETS)):
        dtypes = [spelling for entry in number_formats() for spelling in entry.spellings]
        if text.lower() not in dtypes and not GGUF_TYPE.fullmatch(text):
            raise unknown("dtype or fidelity", text, (*dtypes, *FIDELITIES))
        level = _with_dtype(number_format(text).name, target)
    else:
        level = target.with_own_math(asked := Precision.parse(text))
        if level != asked:
            raise InputError(
                f"{target.name} cannot set fidelity, as {text} does: "
                "give dtypes alone, or --target ttnn"
            )
    if misfit := target.format_misfit(level):
        raise InputError(misfit)
    return level


def _with_dtype(dtype: str, target: Target) -> Precision:
    """A bare dtype takes its fidelity and activations from the target's nearest level."""
    bits, high = number_format(dtype).bits, number_format(target.high.weights).bits
    nearest = target.low if bits <= number_format(target.low.weights).bits else target.high
    level = nearest.replace(weights=dtype)
    if nearest.activations == nearest.weights:
        level = level.replace(activations="bf16" if number_format(dtype).weights_only else dtype)
    # Fewer phases would drop the very bits that a wider format is chosen for.
    wider = bits > high and not target.fixed_math
    return level.replace(fidelity="HiFi4", fp32=True) if wider else level


def wider_levels(levels: Levels, target: Target) -> str | None:
    """These levels under bf16, as `--levels` takes them. None if they start there already."""
    top = _with_dtype("bfloat16", target)
    if rank(top)[0] <= rank(levels[0])[0] or target.format_misfit(top):
        return None
    bare = {level: number_format(level.weights).short for level in (top, *levels)}
    return ",".join(
        n if _with_dtype(own.weights, target) == own else own.short for own, n in bare.items()
    )


def level_names(levels: Sequence[Precision]) -> list[str]:
    """As short as tells them apart."""
    for names in (
        [number_format(level.weights).short for level in levels],
        [level.fidelity for level in levels],
    ):
        if len(set(names)) == len(levels):
            return names
    return [level.short for level in levels]


def cache_formats(levels: Levels, target: Target) -> list[str]:
    """The KV cache's own levels: the wider dtypes among `levels`, down to the target's."""
    if target.kv_cache is None:
        return []
    own = number_format(target.kv_cache)
    wider = (level.weights for level in levels if rank(level)[0] > own.bits)
    return [*dict.fromkeys(wider), own.name]


def at_math(precision: Precision, math: Precision | None) -> Precision:
    """Its dtypes, at the fidelity and flags of `math`."""
    return (math or precision).replace(weights=precision.weights, activations=precision.activations)


def work(precision: Precision) -> float:
    """The multiplier's cycles, over those of LoFi on 16-bit activations."""
    phases = FIDELITIES.index(precision.fidelity) + 1
    return phases * number_format(precision.activations).bits / 16 * (1.1 if precision.fp32 else 1)


def seconds(precision: Precision, elements: int) -> float:
    """An estimate of one step's time in a matmul: its weights are read, and then multiplied."""
    read = number_format(precision.weights).bytes_of(elements)
    flops = 2 * _TOKENS_A_STEP * elements * work(precision)
    return read / _BYTES_A_SECOND + flops / _FLOPS_A_PHASE


def noise(precision: Precision) -> float:
    """The variance that it adds to a product, over the product's own. It stands in for scores."""
    errors = [number_format(dtype).error for dtype in precision.dtypes]
    errors += [_FIDELITY_ERRORS[precision.fidelity], 0.0 if precision.fp32 else _BF16_SUMS_ERROR]
    return sum(error**2 for error in errors)
