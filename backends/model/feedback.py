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


def _norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float32)
    return norms


def _scaled(rows: Tensor, factors: Tensor) -> Tensor:
    """A token with no input or no gradient counts for nothing."""
    return rows * factors.nan_to_num(nan=0, posinf=0).to(rows.dtype)


def round_slabs(
    slabs: Iterable[Tensor], curvature: Curvature, grid: Grid, axis: BlockAxis, shard: int = 0
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each [outputs, inputs] slab of a matrix on the grid, with the scales of its blocks.

    Those run along `axis`. Along the inputs, they restart after each `shard`.
    """
    inputs = curvature.inputs.estimate()
    for slab, moments in zip(slabs, curvature.outputs, strict=True):
        outputs = moments.estimate()
        if axis == "input":
            yield round_with_feedback(slab, outputs, inputs, grid, shard)
        else:
            values, scales = round_with_feedback(slab.T, inputs, outputs, grid)
            yield values.T, scales.T


@torch.inference_mode()
def round_with_feedback(
    matrix: Tensor, across: Tensor, along: Tensor, grid: Grid, shard: int = 0
) -> tuple[Tensor, Tensor]:
    """The [rows, columns] matrix on the grid, and the scales of its blocks, which run along rows.

    `across` is A, [rows, rows], and `along` is B, [columns, columns]; both are positive definite.
    """
    height, width = matrix.shape
    # The scale of a block that fits in a tile is chosen as its turn comes. Any other is fixed now.
    in_turn = grid.size <= _WIDEST_TILE and len(grid.factors) > 1
    tile, fixed = grid.size if in_turn else _TILE, None
    places = torch.arange(width, device=matrix.device)
    places += places // (shard or width) * (-shard % grid.size)  # a device pads each with zeros
    if not in_turn:
        importance = grid.blocks(along.diagonal()[None])
        fixed = spread(
            _best_scales(grid.blocks(matrix), importance, grid)[..., 0], grid.size, width
        )
    across = _padded(across, torch.arange(height).to(places), _TILE)
    along = _padded(along, places, tile)
    # What matters most is rounded first, while all the rest is still free to make up for it.
    rows = across.diagonal().argsort(stable=True, descending=True)
    runs = along.diagonal().view(-1, tile if in_turn else len(along))
    order = runs.sum(1).argsort(stable=True)
    columns = (order[:, None] * runs.shape[1] + runs[order].argsort(stable=True)).flatten()
    moved = rows.argsort()[:height, None], columns.argsort()[places]

    def arranged(values: Tensor, filler: float) -> Tensor:
        return values.new_full((len(rows), len(columns)), filler).index_put_(moved, values)

    sides = across[rows][:, rows], along[columns][:, columns]
    given = None if fixed is None else arranged(fixed, 1)
    values, scales = _sweep(arranged(matrix, 0), *sides, grid, tile, given)
    return values[moved], scales[moved[0], moved[1][places % grid.size == 0]]


def _padded(curvature: Tensor, places: Tensor, multiple: int) -> Tensor:
    """With its rows and columns at `places`. No feedback reaches those in between."""
    size = int(places[-1]) + 1
    if size == len(curvature) and size % multiple == 0:
        return curvature
    padded = torch.eye(size + -size % multiple).to(curvature) * curvature.diagonal().min()
    return padded.index_put_((places[:, None], places), curvature)


def _sweep(
    matrix: Tensor, across: Tensor, along: Tensor, grid: Grid, width: int, fixed: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Values and their scales. Tiles on a diagonal do not feed each other, so it is one step."""
    rows, columns = len(matrix) // _TILE, matrix.shape[1] // width

    def tiles(whole: Tensor, offset: int) -> Tensor:
        return whole.view(rows, _TILE, columns, width).diagonal(offset, 0, 2).movedim(-1, 0)

    upper, upper_roots = (each.flip(0, 1, 2) for each in _unit_factor(across.flip(0, 1), _TILE))
    lower, lower_roots = _unit_factor(along, width)
    upper_inside, lower_inside = (
        roots / roots.diagonal(0, 1, 2)[:, None] for roots in (upper_roots, lower_roots)
    )
    errors = matrix.new_zeros(columns, rows, _TILE, width)  # E
    filtered = torch.zeros_like(matrix)  # U' E
    values = torch.empty_like(matrix)
    scales = torch.empty_like(matrix) if fixed is None else fixed
    for offset in range(columns - 1, -rows, -1):
        original, top, left = tiles(matrix, offset), max(0, -offset), max(0, offset)
        row, column = slice(top, top + len(original)), slice(left, left + len(original))
        above, right = errors[column, : row.stop].flatten(1, 2), slice(left * width, None)
        from_above = upper[row, : row.stop * _TILE].mT @ above
        from_right = filtered.view(rows, _TILE, -1)[row, :, right] @ lower[column, right]
        wanted = original + from_above + from_right
        if fixed is None:
            importance = lower_roots[column].diagonal(0, 1, 2).square()[:, None]
            tiles(scales, offset).copy_(_best_scales(wanted, importance, grid))
        inside = upper_inside[row].mT.contiguous(), lower_inside[column]
        chosen = _settled(wanted, tiles(scales, offset).contiguous(), *inside, grid)
        tiles(values, offset).copy_(chosen)
        errors.diagonal(-offset).movedim(-1, 0).copy_(original - chosen)
        tiles(filtered, offset).copy_(original - chosen + from_above)
    return values, scales


def _best_scales(blocks: Tensor, importance: Tensor, grid: Grid) -> Tensor:
    """[..., 1] for [..., size]: of those that the grid offers, the ones that lose least."""
    usual = grid.usual(blocks)
    tried = grid.storable(usual[..., None] * usual.new_tensor(grid.factors)[:, None])
    errors = blocks[..., None, :] - grid.elements.nearest(blocks[..., None, :] / tried).mul_(tried)
    losses = errors.square_().mul_(importance[..., None, :]).sum(-1)
    return tried[..., 0].take_along_dim(losses.argmin(-1, keepdim=True), -1)


def _settled(wanted: Tensor, scales: Tensor, upper: Tensor, lower: Tensor, grid: Grid) -> Tensor:
    """Tiles on the grid, with feedback within each. A round settles one more diagonal or so."""
    chosen = grid.elements.nearest(wanted / scales).mul_(scales)
    for _ in range(sum(wanted.shape[1:])):
        errors, before = wanted - chosen, chosen
        chosen = grid.elements.nearest(chosen.baddbmm(upper @ errors, lower).div_(scales))
        if torch.equal(chosen.mul_(scales), before):
            break
    return chosen


def _unit_factor(curvature: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """L D L' in blocks of `size`: L's columns as [blocks, n, size], and D's Cholesky factors."""
    blocks = len(curvature) // size
    columns = torch.linalg.cholesky(curvature).unflatten(1, (blocks, size)).transpose(0, 1)
    roots = columns.unflatten(1, (blocks, size)).diagonal().permute(2, 0, 1).contiguous()
    return (columns @ roots.inverse()).contiguous(), roots
