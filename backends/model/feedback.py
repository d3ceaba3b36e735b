"""Rounding with error feedback along both axes of a matrix.

A token with input x and output gradient g turns an error E into a divergence of (g' E x)^2 / 2.
Over all tokens, that is close to a multiple of trace(E' G E H), with H a weighted sum of x x' and
G one of g g'.

For the error E = W - Q, the loss is trace(E' A E B). Factor A = U Da U' and B = L Db L', with U
unit upper and L unit lower triangular, and it becomes a weighted sum of the squares of Z = U' E L.
An entry of Z is that entry of E plus feedback from the entries above it and to its right. So we
start at the top right, and round W + feedback: then Z is the size of a plain rounding's error,
while Da and Db are smaller than the diagonals of A and B. With B diagonal, this is GPTQ.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from mpconsole.backends.formats.gguf_grids import GgufGrid
from mpconsole.backends.formats.grids import Grid, spread
from mpconsole.core.measure.protocol import BlockAxis

_STRIP = 192
# What is added to the diagonal, as a share of it, after as many tokens as the sum has rows.
# Gradients have heavier tails than inputs, so they need more.
_INPUT_SHRINKAGE = 1.5
_OUTPUT_SHRINKAGE = 6.0
_LEAST_SHRINKAGE = 0.01  # covers the error of bfloat16 products
_DAMPING = 0.01  # of a typical diagonal entry, for features that the text left idle
_TILE = 16  # rows and columns that are rounded in one step
_WIDEST_TILE = 256


class Moments:
    """A sum of outer products. It is symmetric, so only strips up to the diagonal are kept."""

    def __init__(self, size: int, shrinkage: float, device: torch.device | str) -> None:
        self.strips = [
            torch.zeros(len(rows), rows.stop, device=device)
            for rows in (range(size)[start : start + _STRIP] for start in range(0, size, _STRIP))
        ]
        self._size, self._shrinkage, self._tokens = size, shrinkage, 0

    def add(self, vectors: Tensor) -> None:
        """[tokens, size]"""
        features = vectors.T.contiguous()
        for strip, rows in zip(self.strips, features.split(_STRIP), strict=True):
            strip += rows @ features[: strip.shape[1]].T
        self._tokens += len(vectors)

    def estimate(self) -> Tensor:
        """Positive definite. With no tokens it is the identity, which gives no feedback."""
        total = torch.cat([pad(strip, (0, self._size - strip.shape[1])) for strip in self.strips])
        diagonal, below = total.diagonal(), total.tril(-1)
        if not diagonal.any():
            return torch.eye(self._size, device=total.device)
        # Not the mean: a few features can be thousands of times the size of the rest.
        typical = diagonal[diagonal > 0].median()
        share = _LEAST_SHRINKAGE + self._shrinkage * self._size / self._tokens
        # With few tokens, as a rare expert has, the diagonal itself is not to be trusted.
        damping = (_DAMPING + share**2) * typical
        return (below + below.T + torch.diag(diagonal * (1 + share) + damping)) / typical


class Curvature:
    """H, and G for each slab of outputs, of one matrix. A slab ends where a block does."""

    def __init__(self, slabs: Sequence[int], inputs: int, device: torch.device | str) -> None:
        self.slabs = list(slabs)
        self.inputs = Moments(inputs, _INPUT_SHRINKAGE, device)
        self.outputs = [Moments(size, _OUTPUT_SHRINKAGE, device) for size in slabs]

    @property
    def tensors(self) -> list[Tensor]:
        return [strip for moments in (self.inputs, *self.outputs) for strip in moments.strips]

    def observe(self, inputs: Tensor, gradient: Tensor) -> None:
        """Add [tokens, inputs] and [tokens, outputs].

        A token counts as |x| |g|. Its true share is the square of that, but then a few tokens
        would decide everything, and the result would suit other text less well.
        """
        ratio = (_norms(gradient) / _norms(inputs)).sqrt_()
        self.inputs.add(_scaled(inputs, ratio))
        slabs = _scaled(gradient, 1 / ratio).split(self.slabs, 1)
        for moments, slab in zip(self.outputs, slabs, strict=True):
            moments.add(slab)


class RowCurvature:
    """H alone, for a vocabulary's rows, between which feedback gains next to nothing.

    Its estimate has the size of the true loss, so that those of a row's two uses can be added.
    """

    def __init__(self, inputs: int, device: torch.device | str) -> None:
        self._inputs = Moments(inputs, _INPUT_SHRINKAGE, device)
        self._energy = torch.zeros((), device=device)

    @property
    def tensors(self) -> list[Tensor]:
        return [*self._inputs.strips, self._energy]

    def observe(self, inputs: Tensor, gradient: Tensor) -> None:
        """As in Curvature."""
        of_inputs, of_gradient = _norms(inputs), _norms(gradient)
        self._inputs.add(_scaled(inputs, (of_gradient / of_inputs).sqrt_()))
        self._energy += (of_inputs * of_gradient).square().sum()

    def estimate(self) -> Tensor:
        shape = self._inputs.estimate()
        return shape * (self._energy / shape.diagonal().sum()) if self._energy else shape


def _norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float32)
    return norms


def _scaled(rows: Tensor, factors: Tensor) -> Tensor:
    """A token with no input or no gradient counts for nothing."""
    return rows * factors.nan_to_num(nan=0, posinf=0).to(rows.dtype)


class Across:
    """A, factored, with its rows in the order in which they are rounded.

    What matters most is rounded first, while all the rest is still free to make up for it.
    """

    def __init__(self, curvature: Tensor) -> None:
        height = len(curvature)
        padded = _padded(curvature, torch.arange(height, device=curvature.device), _TILE)
        order = padded.diagonal().argsort(stable=True, descending=True)
        factor, roots = _unit_factor(padded[order][:, order].flip(0, 1), _TILE)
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
        places = torch.arange(len(curvature), device=curvature.device)
        if shard:  # a device pads each with zeros
            places += places // shard * (-shard % grid.size)
        padded = _padded(curvature, places, self.tile)
        runs = padded.diagonal().view(-1, self.tile if self.in_turn else len(padded))
        by_sum = runs.sum(1).argsort(stable=True)
        order = (by_sum[:, None] * runs.shape[1] + runs[by_sum].argsort(stable=True)).flatten()
        self.lower, roots = _unit_factor(padded[order][:, order], self.tile)
        self.size = len(padded)
        self.places = order.argsort()[places]  # of the matrix's columns
        self.block_places = self.places[places % grid.size == 0]  # of each block's first column
        self.inside = _unit_diagonal(roots)  # L, within each tile
        self.importance = roots.diagonal(0, 1, 2).square()[:, None]


def round_slabs(
    slabs: Iterable[Tensor], curvature: Curvature, grid: Grid, axis: BlockAxis, shard: int = 0
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each [outputs, inputs] slab of a matrix on the grid, with the scales of its blocks.

    Those run along `axis`. Along the inputs, they restart after each `shard`.
    """
    pairs = zip(slabs, curvature.outputs, strict=True)
    if axis == "input":
        along = Along(curvature.inputs.estimate(), grid, shard)
        for slab, outputs in pairs:
            values, scales = round_with_feedback(slab, Across(outputs.estimate()), along, grid)
            yield values, scales[..., 0]
    else:
        across = Across(curvature.inputs.estimate())
        for slab, outputs in pairs:
            along = Along(outputs.estimate(), grid)
            values, scales = round_with_feedback(slab.T, across, along, grid)
            yield values.T, scales[..., 0].T


@torch.inference_mode()
def round_with_feedback(
    matrix: Tensor, across: Across, along: Along, grid: Grid | GgufGrid, units: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The [rows, columns] matrix on the grid, and the scales of its blocks, which run along rows.

    The scales are [rows, blocks, 1] or, for a `GgufGrid` with its `units`, [rows, blocks, 2].
    """
    rows, tiles = across.places[:, None], along.block_places // along.tile

    def arranged(values: Tensor, columns: Tensor, width: int, filler: float) -> Tensor:
        shape = across.size, width, *values.shape[2:]
        return values.new_full(shape, filler).index_put_((rows, columns), values)

    weights = arranged(matrix, along.places, along.size, 0)
    if along.in_turn:
        if units is not None:
            units = arranged(units, tiles, along.size // along.tile, 1)
        values, scales = _sweep(weights, across, along, grid, units=units)
        return values[rows, along.places], scales[rows, tiles]
    assert isinstance(grid, Grid)
    scales = grid.best_scales(grid.blocks(matrix), grid.blocks(along.diagonal[None]))
    each = spread(scales[..., 0], grid.size, matrix.shape[1])
    values, _ = _sweep(weights, across, along, grid, arranged(each, along.places, along.size, 1))
    return values[rows, along.places], scales


def _padded(curvature: Tensor, places: Tensor, multiple: int) -> Tensor:
    """With its rows and columns at `places`. No feedback reaches those in between."""
    size = int(places[-1]) + 1
    if size == len(curvature) and size % multiple == 0:
        return curvature
    padded = torch.eye(size + -size % multiple).to(curvature) * curvature.diagonal().min()
    return padded.index_put_((places[:, None], places), curvature)


def _sweep(
    matrix: Tensor,
    across: Across,
    along: Along,
    grid: Grid | GgufGrid,
    fixed: Tensor | None = None,
    units: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The values and, unless each element's scale is `fixed`, the scales that were chosen.

    Tiles on a diagonal do not feed each other, so each diagonal is one step.
    """
    width, upper, lower = along.tile, across.upper, along.lower
    rows, columns = len(matrix) // _TILE, matrix.shape[1] // width

    def tiles(whole: Tensor, offset: int) -> Tensor:
        return whole.view(rows, _TILE, columns, -1).diagonal(offset, 0, 2).movedim(-1, 0)

    errors = matrix.new_zeros(columns, rows, _TILE, width)  # E
    filtered = torch.zeros_like(matrix)  # U' E
    values = torch.empty_like(matrix)
    scales = matrix.new_empty(len(matrix), columns, 1 if units is None else 2)
    for offset in range(columns - 1, -rows, -1):
        original, top, left = tiles(matrix, offset), max(0, -offset), max(0, offset)
        row, column = slice(top, top + len(original)), slice(left, left + len(original))
        above, right = errors[column, : row.stop].flatten(1, 2), slice(left * width, None)
        from_above = upper[row, : row.stop * _TILE].mT @ above
        from_right = filtered.view(rows, _TILE, -1)[row, :, right] @ lower[column, right]
        wanted = original + from_above + from_right
        inside = across.inside[row], along.inside[column]
        if fixed is not None:
            chosen = _settled(wanted, tiles(fixed, offset).contiguous(), *inside, grid)
        else:
            own_units = None if units is None else tiles(units, offset)
            best = grid.best_scales(wanted, along.importance[column], own_units)
            tiles(scales, offset).copy_(best)
            # A minimum moves a block's whole grid, which leaves its errors as they are.
            minimums = 0 if units is None else best[..., 1:]
            steps = best[..., :1].expand_as(wanted).contiguous()
            chosen = _settled(wanted + minimums, steps, *inside, grid).sub_(minimums)
        tiles(values, offset).copy_(chosen)
        errors.diagonal(-offset).movedim(-1, 0).copy_(original - chosen)
        tiles(filtered, offset).copy_(original - chosen + from_above)
    return values, scales


def _settled(
    wanted: Tensor, scales: Tensor, upper: Tensor, lower: Tensor, grid: Grid | GgufGrid
) -> Tensor:
    """Tiles on the grid, with feedback within each. A round settles one more diagonal or so."""
    chosen = grid.elements.nearest(wanted / scales).mul_(scales)
    for _ in range(sum(wanted.shape[1:])):
        errors, before = wanted - chosen, chosen
        chosen = grid.elements.nearest(chosen.baddbmm(upper @ errors, lower).div_(scales))
        if torch.equal(chosen.mul_(scales), before):
            break
    return chosen


def _unit_diagonal(roots: Tensor) -> Tensor:
    return roots / roots.diagonal(0, 1, 2)[:, None]


def _unit_factor(curvature: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """L D L' in blocks of `size`: L's columns as [blocks, n, size], and D's Cholesky factors."""
    blocks = len(curvature) // size
    columns = torch.linalg.cholesky(curvature).unflatten(1, (blocks, size)).transpose(0, 1)
    roots = columns.unflatten(1, (blocks, size)).diagonal().permute(2, 0, 1).contiguous()
    return (columns @ roots.inverse()).contiguous(), roots
