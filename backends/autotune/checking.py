"""Holds a kernel's outputs to what its case expects, a piece at a time so as to fit the card."""

from collections.abc import Iterator, Sequence

import torch

from mpconsole.backends.autotune.kernel import Case, Tensors

_PIECE = 1 << 20  # values


class CheckedCase:
    def __init__(self, case: Case, restored: Sequence[torch.Tensor]) -> None:
        """The kernel reads the `restored` tensors, and then writes over them."""
        self.case = case
        self._pairs = list(zip(_listed(case.output), _listed(case.expected), strict=False))
        if [t.shape for t in _listed(case.output)] != [t.shape for t in _listed(case.expected)]:
            raise ValueError("the Case's output and expected differ in shape")
        if any(_overlap(output, expected) for output, expected in self._pairs):
            raise ValueError("the Case's output and expected are one tensor, so any result matches")
        self._first_values = [
            (piece, piece.to("cpu", copy=True)) for tensor in restored for piece in _pieces(tensor)
        ]
        self._typical = [_typical_size(expected) for _, expected in self._pairs]

    @torch.no_grad()
    def prepare(self) -> None:
        """Poisons the outputs, or a candidate that writes nothing would pass on the last result."""
        for output, expected in self._pairs:
            if output.dtype == torch.bool:
                output.copy_(expected).logical_not_()
            elif output.is_floating_point() or output.is_complex():
                output.fill_(torch.nan)
            else:
                output.fill_(torch.iinfo(output.dtype).max)
        for piece, first in self._first_values:
            piece.copy_(first)

    def mismatch(self) -> str:
        for number, (output, expected) in enumerate(self._pairs):
            wrong = unwritten = 0
            for got, wanted in zip(_pieces(output), _pieces(expected), strict=True):
                differs = ~self._close(got, wanted.to(got.device), self._typical[number])
                if count := int(differs.sum()):
                    wrong += count
                    unwritten += int((_wide(got).isnan() & differs).sum())
            if wrong:
                cause = (
                    f"wrong result: {wrong:,} of {output.numel():,} values differ from PyTorch's"
                )
                if unwritten:
                    cause += f", {unwritten:,} of them unwritten or NaN"
                return f"{cause} (output {number + 1})" if len(self._pairs) > 1 else cause
        return ""

    def _close(self, got: torch.Tensor, expected: torch.Tensor, typical: float) -> torch.Tensor:
        if not (got.is_floating_point() or got.is_complex()):
            return got == expected if got.dtype == expected.dtype else _wide(got) == _wide(expected)
        # Where all values are small, as a softmax's are, a fixed allowance would let zeros pass.
        tolerance, limits = self.case.tolerance, torch.finfo(got.dtype)
        absolute = max(tolerance * min(typical or 1, 1), limits.tiny * limits.eps)
        got = _wide(got)
        return got.isclose(expected.to(got.dtype), tolerance, absolute, equal_nan=True)


def _listed(tensors: Tensors) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.numel() > 0 and (one.device, one.data_ptr()) == (other.device, other.data_ptr())


def _pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Views. Tensors of one shape are cut alike."""
    if tensor.numel() <= _PIECE:
        yield tensor.detach()
        return
    for half in tensor.chunk(2, next(at for at, size in enumerate(tensor.shape) if size > 1)):
        yield from _pieces(half)


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _typical_size(tensor: torch.Tensor) -> float:
    """The mean size of the values that are finite and not zero."""
    total = count = 0.0
    for piece in _pieces(tensor):
        sizes = _wide(piece).abs().nan_to_num(0, 0)
        total, count = total + float(sizes.sum()), count + float(sizes.count_nonzero())
    return total / max(count, 1)
