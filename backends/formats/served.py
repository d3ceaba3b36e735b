"""The casts of a model that vLLM serves, beyond a grid's: of inputs, and of recipes' weights."""

from collections.abc import Callable

import torch
from torch import Tensor

from mpconsole.backends.formats.blocks import E4M3, SMALLEST_NORMAL, by_blocks
from mpconsole.backends.formats.casts import fp8_row
from mpconsole.backends.formats.grids import FP8_TILE, packed_grid
from mpconsole.backends.formats.integers import cast_to_integers, cast_within
from mpconsole.core.precision.formats import IntegerFormat

Range = tuple[float, float]  # the least and the greatest value
RowCast = Callable[[Tensor, slice], Tensor]  # of some rows of a matrix, given their place in it

_HEADROOM = 2.0  # other text will be larger, and clipping costs more than a scale's lowest octave


def with_headroom(calibrated: Range) -> float:
    """The magnitude that NVFP4's fixed scale of such inputs must reach."""
    return _HEADROOM * (_magnitude(calibrated) or 1)


def served_inputs(inputs: Tensor, dtype: str, calibrated: Range) -> Tensor:
    """[tokens, in] as a packed checkpoint's matmul casts it."""
    if integers := IntegerFormat.parse(dtype):
        if integers.scope == "static":
            low, high = torch.tensor(calibrated, device=inputs.device)
            return cast_within(inputs.float(), low, high, integers)
        return cast_to_integers(inputs, integers, scale_dtype=torch.float32)
    width = inputs.shape[1]
    match dtype:
        case "fp8_block":  # tokens share no scale
            return by_blocks(inputs.float(), FP8_TILE, fp8_row)
        case "fp8_tensor":
            grid = packed_grid(dtype, width, inputs.abs().amax().item())
        case "fp8_static":
            grid = packed_grid("fp8_tensor", width, _magnitude(calibrated))
        case _:
            grid = packed_grid(dtype, width, with_headroom(calibrated))
    return grid.cast(inputs).values(grid.size)


def gridless_cast(
    matrix: Tensor, dtype: str, modules: int, merged_largest: Callable[[], float]
) -> RowCast | None:
    """For weights in a format that only a recipe gives. None for one that has a `packed_grid`.

    To llm-compressor, `matrix` is so many `modules`, one below the other.
    """
    integers = IntegerFormat.parse(dtype)
    if integers and integers.scope in ("tensor", "static"):
        low, high = (extreme.bfloat16() for extreme in _extremes(matrix, modules))
        return lambda rows, place: cast_within(
            rows, low[place].to(rows.device), high[place].to(rows.device), integers
        )
    if integers and not integers.symmetric:
        return lambda rows, _: cast_to_integers(rows, integers)
    if dtype in ("fp8_rescaled", "fp8_static"):
        low, high = _extremes(matrix, modules)
        own, merged = torch.maximum(-low, high), low.new_full((), merged_largest())
        return lambda rows, place: _fp8_reaching(_fp8_reaching(rows, own[place]), merged)
    return None


def _extremes(matrix: Tensor, modules: int) -> tuple[Tensor, Tensor]:
    """[rows, 1] each: the least and the greatest value of the module that a row is in."""
    extremes = [torch.stack(part.aminmax()).expand(len(part), 2) for part in matrix.chunk(modules)]
    by_row = torch.cat(extremes).float()
    return by_row[:, :1], by_row[:, 1:]


def _fp8_reaching(values: Tensor, largest: Tensor) -> Tensor:
    scale = (largest.to(values.device) / E4M3.largest).clamp_(min=SMALLEST_NORMAL)
    return E4M3.nearest(values / scale).mul_(scale)


def _magnitude(extremes: Range) -> float:
    return max(map(abs, extremes))
