"""The rounds of settling.py as a Triton kernel, in which each tile goes on until it has settled."""

# Triton reads a kernel's annotations as its argument types, so most arguments can have none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import torch
import triton
import triton.language as tl
from torch import Tensor

_NARROWEST_PRODUCT = 16  # that `tl.dot` takes


def launch(wanted: Tensor, scales: Tensor, upper: Tensor, lower: Tensor, codes: Tensor) -> Tensor:
    """The tiles and their factors are contiguous. `codes` are in order, and 2^n long."""
    tiles, rows, width = wanted.shape
    chosen = torch.empty_like(wanted)
    settle_tile[(tiles,)](
        wanted,
        scales,
        upper,
        lower,
        codes,
        chosen,
        ROWS=rows,
        WIDTH=width,
        PADDED_WIDTH=max(_NARROWEST_PRODUCT, triton.next_power_of_2(width)),
        CODE_BITS=len(codes).bit_length() - 1,
    )
    return chosen


@triton.jit
def _nearest(values, codes, CODE_BITS: tl.constexpr):
    """By bisection, so that it serves every format."""
    place = tl.zeros(values.shape, tl.int32)
    for bit in tl.static_range(CODE_BITS):
        higher = place + (1 << (CODE_BITS - 1 - bit))
        midpoint = (tl.load(codes + higher - 1) + tl.load(codes + higher)) / 2
        place = tl.where(values > midpoint, higher, place)
    return tl.load(codes + place)


@triton.jit
def settle_tile(
    all_wanted,
    all_scales,
    all_upper,
    all_lower,
    codes,
    all_chosen,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    CODE_BITS: tl.constexpr,
):
    tile, rows, columns = tl.program_id(0), tl.arange(0, ROWS), tl.arange(0, PADDED_WIDTH)
    is_inside = columns[None, :] < WIDTH
    places = (tile * ROWS + rows[:, None]) * WIDTH + columns[None, :]
    wanted = tl.load(all_wanted + places, is_inside, 0.0)
    scales = tl.load(all_scales + places, is_inside, 1.0)
    upper = tl.load(all_upper + (tile * ROWS + rows[:, None]) * ROWS + rows[None, :])
    lower_places = (tile * WIDTH + columns[:, None]) * WIDTH + columns[None, :]
    lower = tl.load(all_lower + lower_places, is_inside & (columns[:, None] < WIDTH), 0.0)

    chosen = _nearest(wanted / scales, codes, CODE_BITS) * scales
    rounds_left = ROWS + WIDTH
    while rounds_left > 0:
        before = chosen
        target = chosen + tl.dot(tl.dot(upper, wanted - chosen), lower)
        chosen = _nearest(target / scales, codes, CODE_BITS) * scales
        changes = tl.sum((chosen != before).to(tl.int32))
        rounds_left = tl.where(changes > 0, rounds_left - 1, 0)
    tl.store(all_chosen + places, chosen, is_inside)
