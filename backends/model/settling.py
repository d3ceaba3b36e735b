"""Tiles on a grid, with the error feedback of feedback.py within each.

A tile is rounded again and again, each time with the feedback from its last errors, until nothing
changes. Each round settles at least one more diagonal, and most settle several.
"""

from functools import cache

import torch
from torch import Tensor

from mpconsole.backends.formats.blocks import Integers, Minifloats
from mpconsole.backends.formats.gguf_grids import Codebook, Consecutive

Elements = Integers | Minifloats | Consecutive | Codebook

_WIDEST_IN_KERNEL = 128  # a wider tile's factor would not fit in a GPU's shared memory
_PROBE_SHAPE = 4, 16, 32
_LEAST_AGREEMENT = 0.9  # the kernel's products have fewer bits, and one flipped tie moves others


def settled(
    wanted: Tensor, scales: Tensor, upper: Tensor, lower: Tensor, elements: Elements
) -> Tensor:
    """Of [..., rows, columns] of tiles, with U' and L within each. `scales` broadcast to them."""
    tiles = wanted, scales.expand_as(wanted), upper, lower
    flat, scales, upper, lower = (each.flatten(0, -3).contiguous() for each in tiles)
    fits_kernel = wanted.is_cuda and wanted.shape[-1] <= _WIDEST_IN_KERNEL
    settle = in_one_launch if fits_kernel and _kernel_works(wanted.device) else in_rounds
    return settle(flat, scales, upper, lower, elements).view_as(wanted)


def in_rounds(
    wanted: Tensor, scales: Tensor, upper: Tensor, lower: Tensor, elements: Elements
) -> Tensor:
    """After each round, the host asks whether anything has changed. A GPU would wait for that."""
    chosen = elements.nearest(wanted / scales).mul_(scales)
    for _ in range(sum(wanted.shape[1:])):
        errors, before = wanted - chosen, chosen
        chosen = elements.nearest(chosen.baddbmm(upper @ errors, lower).div_(scales))
        if torch.equal(chosen.mul_(scales), before):
            break
    return chosen


def in_one_launch(
    wanted: Tensor, scales: Tensor, upper: Tensor, lower: Tensor, elements: Elements
) -> Tensor:
    from mpconsole.backends.model import settling_kernel

    return settling_kernel.launch(wanted, scales, upper, lower, _codes(elements, wanted.device))


@cache
def _codes(elements: Elements, device: torch.device) -> Tensor:
    """All that an element can be, in order, with infinities after them up to a power of two."""
    every_bfloat16 = torch.arange(1 << 16).short().view(torch.bfloat16).float()
    codes = elements.nearest(every_bfloat16[every_bfloat16.isfinite()]).add(0.0).unique()
    padding = (1 << (len(codes) - 1).bit_length()) - len(codes)
    return torch.nn.functional.pad(codes, (0, padding), value=torch.inf).to(device)


@cache
def _kernel_works(device: torch.device) -> bool:
    """Triton needs a C compiler and a card that it supports, which a host may lack."""
    tiles, rows, columns = _PROBE_SHAPE
    generator, elements = torch.Generator().manual_seed(0), Integers(7)

    def factor(size: int) -> Tensor:
        return torch.eye(size) + torch.randn(tiles, size, size, generator=generator).tril(-1) / 8

    wanted = torch.randn(_PROBE_SHAPE, generator=generator)
    probe = wanted, torch.full_like(wanted, 0.5), factor(rows), factor(columns)
    wanted, scales, upper, lower = (each.to(device) for each in probe)
    try:
        got = in_one_launch(wanted, scales, upper, lower, elements).cpu()
    except Exception as error:  # whatever Triton, or the compiler that it calls, raises
        print(f"Rounding without Triton, and so more slowly: {type(error).__name__}: {error}")
        return False
    agreement = (got == in_rounds(*probe, elements=elements)).float().mean().item()
    if agreement < _LEAST_AGREEMENT:
        print(f"Rounding without Triton, whose kernel gets only {agreement:.0%} of a probe right.")
    return agreement >= _LEAST_AGREEMENT
