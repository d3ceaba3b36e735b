"""How much an error in a matrix's weights harms the model's predictions.

A token with input x and output gradient g turns an error E into a divergence of (g' E x)^2 / 2.
Over all tokens, that is close to a multiple of trace(E' G E H), with H a weighted sum of x x' and
G one of g g'.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

_SLAB = 2048  # outputs that are rounded together; the G of a whole vocabulary would not fit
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
        self.slab = max(1, _SLAB // block) * block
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
