"""Rounding with error feedback along both axes of a matrix.

For the error E = W - Q, the loss is trace(E' A E B). Factor A = U Da U' and B = L Db L', with U
unit upper and L unit lower triangular, and it becomes a weighted sum of the squares of Z = U' E L.
An entry of Z is that entry of E plus feedback from the entries above it and to its right. So we
start at the top right, and round W + feedback: then Z is the size of a plain rounding's error,
while Da and Db are smaller than the diagonals of A and B. With B diagonal, this is GPTQ.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mpconsole.backends.formats.blocks import SharedExponent

# Half the usual scale clips a block's largest value, and halves the step for all the others.
_SCALE_FACTORS = (1.0, 0.5)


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
