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

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from mpconsole.backends.formats.blocks import SharedExponent
from mpconsole.core.measure.memory import CURVATURE_SLAB
from mpconsole.core.measure.protocol import BlockAxis

_STRIP = 192
# What is added to the diagonal, as a share of it, after as many tokens as the sum has rows.
# Gradients have heavier tails than inputs, so they need more.
_INPUT_SHRINKAGE = 1.5
_OUTPUT_SHRINKAGE = 6.0
_LEAST_SHRINKAGE = 0.01  # covers the error of bfloat16 products
_DAMPING = 0.01  # of a typical diagonal entry, for features that the text left idle
# Half the usual scale clips a block's largest value, and halves the step for all the others.
_SCALE_FACTORS = (1.0, 0.5)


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

    def __init__(self, outputs: int, inputs: int, block: int, device: torch.device | str) -> None:
        self.slab = max(1, CURVATURE_SLAB // block) * block
        sizes = [min(self.slab, outputs - start) for start in range(0, outputs, self.slab)]
        self.inputs = Moments(inputs, _INPUT_SHRINKAGE, device)
        self.outputs = [Moments(size, _OUTPUT_SHRINKAGE, device) for size in sizes]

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
        slabs = _scaled(gradient, 1 / ratio).split(self.slab, 1)
        for moments, slab in zip(self.outputs, slabs, strict=True):
            moments.add(slab)


def _norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float32)
    return norms


def _scaled(rows: Tensor, factors: Tensor) -> Tensor:
    """A token with no input or no gradient counts for nothing."""
    return rows * factors.nan_to_num(nan=0, posinf=0).to(rows.dtype)


def round_slabs(
    slabs: Iterable[Tensor], curvature: Curvature, grid: SharedExponent, axis: BlockAxis
) -> Iterator[Tensor]:
    """Each [outputs, inputs] slab of a matrix on the grid, with its blocks along `axis`."""
    inputs = curvature.inputs.estimate()
    for slab, moments in zip(slabs, curvature.outputs, strict=True):
        outputs = moments.estimate()
        if axis == "input":
            yield round_with_feedback(slab, outputs, inputs, grid)
        else:
            yield round_with_feedback(slab.T, inputs, outputs, grid).T


@torch.inference_mode()
def round_with_feedback(
    matrix: Tensor, across: Tensor, along: Tensor, grid: SharedExponent
) -> Tensor:
    """The [rows, columns] matrix on the grid, whose blocks run along each row.

    `across` is A, [rows, rows], and `along` is B, [columns, columns]; both are positive definite.
    """
    width = matrix.shape[1]
    if spare := -width % grid.size:  # as a device does, with zeros; no feedback reaches them
        matrix = pad(matrix, (0, spare))
        along = torch.block_diag(along, torch.eye(spare).to(along) * along.diagonal().min())
    # What matters most is rounded first, while all the rest is still free to make up for it.
    rows = across.diagonal().argsort(stable=True, descending=True)
    blocks = along.diagonal().view(-1, grid.size).sum(1).argsort(stable=True)
    columns = (blocks[:, None] * grid.size + torch.arange(grid.size).to(blocks)).flatten()
    rounded = _sweep(
        matrix[rows][:, columns], across[rows][:, rows], along[columns][:, columns], grid
    )
    # The cast only repairs the odd MXFP8 block that a finer scale would clip.
    return grid.cast(rounded[rows.argsort()][:, columns.argsort()[:width]])


def _sweep(matrix: Tensor, across: Tensor, along: Tensor, grid: SharedExponent) -> Tensor:
    """Blocks on one diagonal do not feed each other, so each step rounds a whole diagonal."""
    size, rows, blocks = grid.size, len(matrix), matrix.shape[1] // grid.size
    across_factor = _unit_factor(across.flip(0, 1), 1)[0].flip(0, 1).mT  # U', as [rows, 1, rows]
    along_factor, roots = _unit_factor(along, size)  # L, as [blocks, columns, size]
    weights = matrix.view(rows, blocks, size)
    errors = matrix.new_zeros(blocks, rows, size)  # E
    filtered = matrix.new_zeros(rows, 1, blocks * size)  # U' E
    rounded = torch.empty_like(weights)
    factors = matrix.new_tensor(_SCALE_FACTORS)[:, None]
    for offset in range(blocks - 1, -rows, -1):
        original = _diagonal(weights, offset)
        top, left = max(0, -offset), max(0, offset)
        row, block = slice(top, top + len(original)), slice(left, left + len(original))
        above, right = slice(row.stop), slice(left * size, None)
        from_above = across_factor[row, :, above].bmm(errors[block, above])
        from_right = filtered[row, :, right].bmm(along_factor[block, right])
        chosen = _nearest(original + from_above + from_right, roots[block], grid, factors)
        error = original - chosen
        _diagonal(rounded, offset).copy_(chosen)
        _diagonal(errors, -offset).copy_(error)
        _diagonal(filtered.view_as(weights), offset).copy_(error + from_above)
    return rounded.view_as(matrix)


def _diagonal(blocks: Tensor, offset: int) -> Tensor:
    """A view as [length, 1, size] of one diagonal of a matrix of blocks."""
    return blocks.diagonal(offset).T[:, None]


def _nearest(wanted: Tensor, roots: Tensor, grid: SharedExponent, factors: Tensor) -> Tensor:
    """Each of the [blocks, 1, size] on the grid, at the scale that adds least to the loss."""
    candidates = grid.nearest(wanted, grid.scale(wanted) * factors)
    losses = (wanted - candidates).bmm(roots).square_().sum(-1, keepdim=True)
    return candidates.take_along_dim(losses.argmin(1, keepdim=True), 1)


def _unit_factor(curvature: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """L D L' in blocks of `size`: L's columns as [blocks, n, size], and D's Cholesky factors."""
    blocks = len(curvature) // size
    columns = torch.linalg.cholesky(curvature).unflatten(1, (blocks, size)).transpose(0, 1)
    roots = columns.unflatten(1, (blocks, size)).diagonal().permute(2, 0, 1).contiguous()
    return (columns @ roots.inverse()).contiguous(), roots
