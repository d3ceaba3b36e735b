"""Rounding with error feedback along both axes of a matrix.

For the error E = W - Q, the loss is trace(E' A E B). Factor A = La Da La' and B = Lb Db Lb', with
La and Lb unit lower triangular, and it becomes a weighted sum of the squares of Z = La' E Lb. An
entry of Z is that entry of E plus feedback from the entries below it and to its right. So we start
at the last corner, and round W + feedback: then Z is no larger than the error of plain rounding,
while Da and Db are far smaller than A and B. With B diagonal, this is GPTQ.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from mpconsole.backends.formats.blocks import SharedExponent

# Half the usual scale clips a block's largest value, and halves the step for all the others.
_SCALE_FACTORS = (1.0, 0.5)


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
    # What matters most goes last, so it is rounded first, with all the rest still free to make up.
    rows = across.diagonal().argsort(stable=True)
    blocks = along.diagonal().view(-1, grid.size).sum(1).argsort(stable=True)
    columns = (blocks[:, None] * grid.size + torch.arange(grid.size).to(blocks)).flatten()
    rounded = _sweep(
        matrix[rows][:, columns], across[rows][:, rows], along[columns][:, columns], grid
    )
    # The cast only repairs the odd MXFP8 block that a finer scale would clip.
    return grid.cast(rounded[rows.argsort()][:, columns.argsort()[:width]])


def _sweep(matrix: Tensor, across: Tensor, along: Tensor, grid: SharedExponent) -> Tensor:
    """Blocks on one antidiagonal do not feed each other, so each step rounds a whole one."""
    size, rows, blocks = grid.size, len(matrix), matrix.shape[1] // grid.size
    across_factor, _ = _unit_factor(across, 1)
    along_factor, block_roots = _unit_factor(along, size)
    weights = matrix.view(rows, blocks, 1, size)
    rounded = torch.empty_like(weights)
    errors = matrix.new_zeros(blocks, rows, size)  # E, with each column of blocks together
    filtered = torch.zeros_like(weights)  # La' E
    indices = torch.arange(blocks, device=matrix.device)
    factors = matrix.new_tensor(_SCALE_FACTORS)[:, None]
    for diagonal in reversed(range(rows + blocks - 1)):
        first, stop = max(0, diagonal - rows + 1), min(blocks, diagonal + 1)
        block, top, left = indices[first:stop], diagonal - stop + 1, first * size
        row = diagonal - block
        from_below = across_factor.mT[row, :, top:] @ errors[first:stop, top:]
        from_right = filtered.view(rows, 1, -1)[row, :, left:] @ along_factor[first:stop, left:]
        original = weights[row, block]
        chosen = _nearest(
            original + from_below + from_right, block_roots[first:stop], grid, factors
        )
        error = original - chosen
        rounded[row, block] = chosen
        errors[block, row] = error[:, 0]
        filtered[row, block] = error + from_below
    return rounded.view_as(matrix)


def _nearest(wanted: Tensor, roots: Tensor, grid: SharedExponent, factors: Tensor) -> Tensor:
    """Each of the [blocks, 1, size] on the grid, at the scale that adds least to the loss."""
    candidates = grid.nearest(wanted, grid.scale(wanted) * factors)
    losses = ((wanted - candidates) @ roots).square_().sum(-1, keepdim=True)
    return candidates.take_along_dim(losses.argmin(1, keepdim=True), 1)


def _unit_factor(curvature: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """L D L' in blocks of `size`: L's columns as [blocks, n, size], and D's Cholesky factors."""
    blocks = len(curvature) // size
    columns = torch.linalg.cholesky(curvature).unflatten(1, (blocks, size)).transpose(0, 1)
    roots = columns.unflatten(1, (blocks, size)).diagonal().permute(2, 0, 1).contiguous()
    return (columns @ roots.inverse()).contiguous(), roots
