"""Rounding with error feedback along both axes of a matrix.

For the error E = W - Q, the loss is trace(E' A E B), with A and B the two sums of curvature.py.
Factor A = U Da U' and B = L Db L', with U unit upper and L unit lower triangular, and it becomes a
weighted sum of the squares of Z = U' E L. An entry of Z is that entry of E plus feedback from the
entries above it and to its right. So we start at the top right, and round W + feedback: then Z is
the size of a plain rounding's error, while Da and Db are smaller than the diagonals of A and B.
With B diagonal, this is GPTQ.

Nothing here reads a tensor's values on the host, so a GPU never waits within a matrix.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from mpconsole.backends.formats.gguf_grids import GgufGrid
from mpconsole.backends.formats.grids import Grid, spread
from mpconsole.backends.model.curvature import Curvature
from mpconsole.backends.model.settling import settled
from mpconsole.core.measure.protocol import BlockAxis

_TILE = 16  # rows and columns that are rounded in one step
_WIDEST_TILE = 256


class Across:
    """A, factored, with its rows in the order in which they are rounded.

    What matters most is rounded first, while all the rest is still free to make up for it.
    """

    def __init__(self, curvature: Tensor) -> None:
        height = len(curvature)
        places = torch.arange(height, device=curvature.device)
        padded = _padded(curvature, places, height, _TILE)
        order = padded.diagonal().argsort(stable=True, descending=True)
        factor, roots = _unit_factor(padded, order.flip(0), _TILE)
        self.size = len(padded)
        self.places = order.argsort()[:height]  # of the matrix's rows
        self.upper = factor.flip(0, 1, 2)
        self.inside = _unit_diagonal(roots.flip(0, 1, 2)).mT.contiguous()  # U', within each tile


class Along:
    """B, likewise. The rightmost columns are rounded first, and a block's stay together."""

    def __init__(self, curvature: Tensor, grid: Grid | GgufGrid, shard: int = 0) -> None:
        # The scale of a block that fits in a tile is chosen as its turn comes. Any other is fixed.
        has_choice = isinstance(grid, GgufGrid) or len(grid.factors) > 1
        self.in_turn = has_choice and grid.size <= _WIDEST_TILE
        self.tile = grid.size if self.in_turn else _TILE
        self.diagonal = curvature.diagonal().clone()
        span = len(curvature)
        places = torch.arange(span, device=curvature.device)
        if shard:  # a device pads each with zeros
            gap = -shard % grid.size
            places += places // shard * gap
            span += (span - 1) // shard * gap
        padded = _padded(curvature, places, span, self.tile)
        runs = padded.diagonal().view(-1, self.tile if self.in_turn else len(padded))
        by_sum = runs.sum(1).argsort(stable=True)
        order = (by_sum[:, None] * runs.shape[1] + runs[by_sum].argsort(stable=True)).flatten()
        self.lower, roots = _unit_factor(padded, order, self.tile)
        self.size = len(padded)
        self.places = order.argsort()[places]  # of the matrix's columns
        self.block_places = order.argsort()[: span : grid.size]  # of each block's first column
        self.inside = _unit_diagonal(roots)  # L, within each tile
        self.importance = roots.diagonal(0, 1, 2).square()[:, None]


class Slab(NamedTuple):
    """[rows, columns] of weights that are rounded with no feedback from any others."""

    weights: Tensor
    across: Across
    along: Along
    units: Tensor | None = None  # for a `GgufGrid`

    def arranged(self, values: Tensor, filler: float) -> Tensor:
        """One for each weight, in the order of rounding."""
        return self._arranged(values, self.along.places, self.along.size, filler)

    def arranged_units(self) -> Tensor:
        assert self.units is not None
        return self._arranged(self.units, self.tiles, self.along.size // self.along.tile, 1)

    @property
    def tiles(self) -> Tensor:
        """Of each block, in a row that is arranged."""
        return self.along.block_places // self.along.tile

    @property
    def rows(self) -> Tensor:
        return self.across.places[:, None]

    def _arranged(self, values: Tensor, columns: Tensor, width: int, filler: float) -> Tensor:
        shape = self.across.size, width, *values.shape[2:]
        return values.new_full(shape, filler).index_put_((self.rows, columns), values)


def round_slabs(
    matrix: Tensor,
    curvature: Curvature,
    grid: Grid,
    axis: BlockAxis,
    shard: int = 0,
    at_once: int = 1,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each slab of an [outputs, inputs] matrix on the grid, with the scales of its blocks.

    Those run along `axis`. Along the inputs, they restart after each `shard`.
    """
    pairs = list(zip(matrix.split(curvature.slabs), curvature.outputs, strict=True))
    groups = (pairs[group] for group in alike_slabs(curvature.slabs, at_once))
    if axis == "input":
        along = Along(curvature.inputs.estimate(), grid, shard)
        for group in groups:
            slabs = [Slab(rows.float(), Across(own.estimate()), along) for rows, own in group]
            for values, scales in round_with_feedback(slabs, grid):
                yield values, scales[..., 0]
    else:
        across = Across(curvature.inputs.estimate())
        for group in groups:
            slabs = [
                Slab(rows.float().T, across, Along(own.estimate(), grid)) for rows, own in group
            ]
            for values, scales in round_with_feedback(slabs, grid):
                yield values.T, scales[..., 0].T


def alike_slabs(sizes: Sequence[int], most: int) -> Iterator[slice]:
    """Runs of up to `most` slabs of one size, which can take their steps together."""
    first = 0
    for _, run in groupby(sizes):
        stop = first + len(list(run))
        yield from (slice(start, min(start + most, stop)) for start in range(first, stop, most))
        first = stop


@torch.inference_mode()
def round_with_feedback(
    slabs: Sequence[Slab], grid: Grid | GgufGrid
) -> list[tuple[Tensor, Tensor]]:
    """Each of these slabs of one shape on the grid, and the scales of its blocks along the rows.

    The scales are [rows, blocks, 1] or, for a `GgufGrid`, [rows, blocks, 2].
    """
    weights = _stacked([slab.arranged(slab.weights, 0) for slab in slabs])
    if slabs[0].along.in_turn:
        has_units = slabs[0].units is not None
        units = _stacked([slab.arranged_units() for slab in slabs]) if has_units else None
        values, chosen = _sweep(weights, slabs, grid, units=units)
        scales = [own[slab.rows, slab.tiles] for slab, own in zip(slabs, chosen, strict=True)]
    else:
        assert isinstance(grid, Grid)
        scales, fixed = [], []
        for slab in slabs:
            blocks, importance = grid.blocks(slab.weights), grid.blocks(slab.along.diagonal[None])
            scales.append(own := grid.best_scales(blocks, importance))
            fixed.append(slab.arranged(spread(own[..., 0], grid.size, slab.weights.shape[1]), 1))
        values, _ = _sweep(weights, slabs, grid, fixed=_stacked(fixed))
    in_place = [own[slab.rows, slab.along.places] for slab, own in zip(slabs, values, strict=True)]
    return list(zip(in_place, scales, strict=True))


def _stacked(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """A lone one is not copied, since a factor can take gigabytes."""
    return torch.stack(list(tensors), axis) if tensors[1:] else tensors[0].unsqueeze(axis)


def _padded(curvature: Tensor, places: Tensor, span: int, multiple: int) -> Tensor:
    """With its rows and columns at `places`, below `span`. No feedback reaches those in between."""
    if span == len(curvature) and span % multiple == 0:
        return curvature
    identity = torch.eye(span + -span % multiple, device=curvature.device)
    padded = identity.mul_(curvature.diagonal().min())
    return padded.index_put_((places[:, None], places), curvature)


def _sweep(
    weights: Tensor,
    slabs: Sequence[Slab],
    grid: Grid | GgufGrid,
    fixed: Tensor | None = None,
    units: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The values and, unless each element's scale is `fixed`, the scales that were chosen.

    All are [slabs, rows, ...]. Tiles on a diagonal do not feed each other, so each diagonal, of all
    the slabs, is one step.
    """
    count, width = len(slabs), slabs[0].along.tile
    rows, columns = weights.shape[1] // _TILE, weights.shape[2] // width
    upper = _stacked([slab.across.upper for slab in slabs], 1)
    upper_inside = _stacked([slab.across.inside for slab in slabs], 1)
    lower = _stacked([slab.along.lower for slab in slabs], 1)
    lower_inside = _stacked([slab.along.inside for slab in slabs], 1)
    importance = _stacked([slab.along.importance for slab in slabs], 1)

    def tiles(whole: Tensor, offset: int) -> Tensor:
        """[tiles of the diagonal, slabs, rows, columns]"""
        return whole.view(count, rows, _TILE, columns, -1).diagonal(offset, 1, 3).movedim(-1, 0)

    # These two lie so that all that feeds a diagonal's tiles is one batch of matrices.
    errors = weights.new_zeros(columns, count, rows, _TILE, width)  # E
    filtered = weights.new_zeros(rows, count, _TILE, columns, width)  # U' E
    values = torch.empty_like(weights)
    scales = weights.new_empty(count, rows * _TILE, columns, 1 if units is None else 2)
    for offset in range(columns - 1, -rows, -1):
        original, top, left = tiles(weights, offset), max(0, -offset), max(0, offset)
        row, column = slice(top, top + len(original)), slice(left, left + len(original))
        above = errors[column, :, : row.stop].flatten(2, 3)
        from_above = upper[row, :, : row.stop * _TILE].mT @ above
        from_right = filtered[row, :, :, left:].flatten(3) @ lower[column, :, left * width :]
        wanted = from_right.add_(from_above).add_(original)
        inside = upper_inside[row], lower_inside[column]
        if fixed is not None:
            chosen = settled(wanted, tiles(fixed, offset), *inside, grid.elements)
        else:
            own_units = None if units is None else tiles(units, offset)
            best = grid.best_scales(wanted, importance[column], own_units)
            tiles(scales, offset).copy_(best)
            if units is None:
                chosen = settled(wanted, best, *inside, grid.elements)
            else:  # a minimum moves a block's whole grid, which leaves its errors as they are
                steps, minimums = best.split(1, -1)
                chosen = settled(wanted + minimums, steps, *inside, grid.elements).sub_(minimums)
        tiles(values, offset).copy_(chosen)
        error = original - chosen
        errors.diagonal(-offset, 0, 2).movedim(-1, 0).copy_(error)
        filtered.diagonal(offset, 0, 3).movedim(-1, 0).copy_(error.add_(from_above))
    return values, scales


def _unit_diagonal(roots: Tensor) -> Tensor:
    return roots / roots.diagonal(0, 1, 2)[:, None]


def _unit_factor(curvature: Tensor, order: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """L D L' of it in that order, in blocks of `size`.

    Gives L's columns as [blocks, n, size], and the Cholesky factors of D's blocks.
    """
    blocks = len(curvature) // size
    factor, failure = torch.linalg.cholesky_ex(curvature[order[:, None], order])
    torch._assert_async(failure == 0, "a curvature is not positive definite")
    columns = factor.unflatten(1, (blocks, size)).transpose(0, 1)
    roots = columns.unflatten(1, (blocks, size)).diagonal().permute(2, 0, 1).contiguous()
    identity = torch.eye(size, device=roots.device)
    inverses = torch.linalg.solve_triangular(roots, identity, upper=False)
    return (columns @ inverses).contiguous(), roots
