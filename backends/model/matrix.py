"""One weight of a loaded model, seen as [experts, out, in] however it is stored."""

from collections.abc import Callable, Hashable
from typing import Literal

import torch
from torch import Tensor, nn

from mpconsole.backends.model import arithmetic
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.inventory import Weight

# Told of each matmul: the matrix, the expert (0 if it has none), inputs [tokens, in] and
# outputs [tokens, out]. For the outputs' gradient, register a hook on them.
Tap = Callable[["Matrix", int, Tensor, Tensor], None]

ORIGINAL: Literal["original"] = "original"


class Matrix:
    """Holds the checkpoint's values, mapped from disk, and the float32 ones that the model uses."""

    def __init__(self, weight: Weight, parameter: nn.Parameter, device: torch.device) -> None:
        self.weight = weight
        self.precision: Precision | None = None  # of its matmuls; None is exact
        self.tap: Tap | None = None
        self.holds: Hashable = None  # names the working values, so that none are made twice
        self._parameter = parameter
        self._stored = parameter.data
        self._device = device

    @property
    def values(self) -> Tensor:
        """The working values, as [experts, out, in]. Change them only through `assign`."""
        return self.as_matrices(self._parameter.data)

    def original(self) -> Tensor:
        """A new float32 copy of the checkpoint's values, as [experts, out, in]."""
        return self.as_matrices(self._stored.to(self._device, torch.float32, copy=True))

    def as_matrices(self, stored: Tensor) -> Tensor:
        """A view as [experts, out, in] of a tensor in the parameter's own shape."""
        stack = stored if self.weight.fused else stored[None]
        return stack.mT if self.weight.layout == "in_out" else stack

    def as_stored(self, matrices: Tensor) -> Tensor:
        """The reverse of `as_matrices`."""
        stack = matrices.mT if self.weight.layout == "in_out" else matrices
        return stack if self.weight.fused else stack[0]

    def assign(self, matrices: Tensor, holds: Hashable = None) -> None:
        """Compute with these [experts, out, in] values from now on."""
        self.holds = object() if holds is None else holds
        values = self.as_stored(matrices)
        working = self._parameter.data
        if working.dtype == torch.float32 and working.data_ptr() != self._stored.data_ptr():
            working.copy_(values)
        else:
            fresh = torch.empty(self.weight.shape, dtype=torch.float32, device=self._device)
            self._parameter.data = fresh.copy_(values)

    def restore(self, dtype: torch.dtype = torch.float32) -> None:
        """Go back to the checkpoint's values. In its own dtype, on a CPU, they take no memory."""
        if self.holds != (ORIGINAL, dtype):
            self._parameter.data = self._stored.to(self._device, dtype)
            self.holds = (ORIGINAL, dtype)

    def multiply(self, inputs: Tensor, bias: Tensor | None = None, expert: int = 0) -> Tensor:
        """What the module's own `forward` does, at this matrix's precision."""
        rows = inputs.reshape(-1, inputs.shape[-1])
        outputs = arithmetic.multiply(rows, self.values[expert], self.precision)
        if bias is not None:
            outputs = outputs.add_(bias)
        if self.tap:
            self.tap(self, expert, rows, outputs)
        return outputs.view(*inputs.shape[:-1], outputs.shape[-1])
