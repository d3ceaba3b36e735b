"""How an error in a matrix's weights turns into divergence, learnt from inputs and gradients.

A token with input x and output gradient g turns an error E into a divergence of (g' E x)^2 / 2.
Over all tokens, that is close to a multiple of trace(E' G E H), with H a weighted sum of x x' and
G one of g g'.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_STRIP = 192
# What is added to the diagonal, as a share of it, after as many tokens as the sum has rows.
# Gradients have heavier tails than inputs, so they need more.
_INPUT_SHRINKAGE = 1.5
_OUTPUT_SHRINKAGE = 6.0
_LEAST_SHRINKAGE = 0.01  # covers the error of bfloat16 products
_DAMPING = 0.01  # of a typical diagonal entry, for features that the text left idle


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
        for strip, columns in zip(self.strips, vectors.split(_STRIP, 1), strict=True):
            strip += columns.T @ vectors[:, : strip.shape[1]]
        self._tokens += len(vectors)

    def estimate(self) -> Tensor:
        """Positive definite. With no tokens it is the identity, which gives no feedback."""
        device = self.strips[0].device
        if not self._tokens:
            return torch.eye(self._size, device=device)
        total = torch.empty(self._size, self._size, device=device)
        for strip in self.strips:
            rows = slice(strip.shape[1] - len(strip), strip.shape[1])
            total[: rows.stop, rows] = strip.T
            total[rows, : rows.stop] = strip
        diagonal = total.diagonal()
        # Not the mean: a few features can be thousands of times the size of the rest.
        typical = diagonal.where(diagonal > 0, torch.nan).nanmedian(0).values.nan_to_num(1)
        share = _LEAST_SHRINKAGE + self._shrinkage * self._size / self._tokens
        # With few tokens, as a rare expert has, the diagonal itself is not to be trusted.
        diagonal.mul_(1 + share).add_((_DAMPING + share**2) * typical)
        return total.div_(typical)

    def total(self) -> Tensor:
        """Of the diagonal, which is finite only if every vector was."""
        return torch.stack([strip[:, -len(strip) :].trace() for strip in self.strips]).sum()


class Curvature:
    """H, and G for each slab of outputs, of one matrix. A slab ends where a block does."""

    def __init__(self, slabs: Sequence[int], inputs: int, device: torch.device | str) -> None:
        self.slabs = list(slabs)
        self.inputs = Moments(inputs, _INPUT_SHRINKAGE, device)
        self.outputs = [Moments(size, _OUTPUT_SHRINKAGE, device) for size in slabs]

    def is_finite(self) -> bool:
        totals = [moments.total() for moments in (self.inputs, *self.outputs)]
        return bool(torch.stack(totals).isfinite().all())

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

    def is_finite(self) -> bool:
        return bool((self._inputs.total() + self._energy).isfinite())

    def observe(self, inputs: Tensor, gradient: Tensor) -> None:
        """As in Curvature."""
        of_inputs, of_gradient = _norms(inputs), _norms(gradient)
        self._inputs.add(_scaled(inputs, (of_gradient / of_inputs).sqrt_()))
        self._energy += (of_inputs * of_gradient).square().sum()

    def estimate(self) -> Tensor:
        shape = self._inputs.estimate()
        return shape * (self._energy / shape.trace()).where(self._energy > 0, 1)


def _norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return norms.float()


def _scaled(rows: Tensor, factors: Tensor) -> Tensor:
    """A token with no input or no gradient counts for nothing."""
    return rows * factors.nan_to_num(nan=0, posinf=0).to(rows.dtype)
