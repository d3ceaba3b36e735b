"""A model's matrices: each seen as [experts, out, in] however it is stored, and multiplied by us.

Fused experts run one at a time, so that each has a matmul of its own to round and to tap. That
follows the interface that transformers gives its expert modules, private methods included.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from mpconsole.backends.formats.casts import Caster
from mpconsole.backends.formats.products import cast_weights, multiply
from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.core.measure.protocol import Setup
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
        self.inputs_cast_on: Caster = "host"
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
        """As [experts, out, in], a tensor in the parameter's own shape."""
        if self.weight.convolution:  # channels run fastest, as on a device
            return stored.movedim(1, -1).flatten(1)[None]
        stack = stored if self.weight.fused else stored[None]
        return stack.mT if self.weight.layout == "in_out" else stack

    def as_stored(self, matrices: Tensor) -> Tensor:
        """The reverse of `as_matrices`."""
        if self.weight.convolution:
            return torch.unflatten(matrices[0], 1, (*self.weight.shape[2:], -1)).movedim(-1, 1)
        stack = matrices.mT if self.weight.layout == "in_out" else matrices
        return stack if self.weight.fused else stack[0]

    def scale_outputs(self, scale: Tensor) -> None:
        """Take the checkpoint to have had each output's weights multiplied by its `scale`."""
        self._stored = self.as_stored(self.original() * scale[:, None]).contiguous()
        self.holds = None
        self.restore()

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

    def set_precision(
        self, precision: Precision | None, setup: Setup, rounded: RoundedWeights | None = None
    ) -> None:
        """Casts only if the values change. None goes back to being unrounded."""
        self.precision = precision
        if precision is None:
            self.restore()
            return
        dtype, self.inputs_cast_on = precision.weights, caster(precision.activations, setup)
        source = rounded_source(self, dtype, rounded)
        wanted = (dtype, setup.block_axis, caster(dtype, setup), source and source.folder)
        if self.holds != wanted:
            self.assign(device_values(self, dtype, setup, rounded), wanted)

    def restore(self, dtype: torch.dtype = torch.float32) -> None:
        """Go back to the checkpoint's values. In its own dtype, on a CPU, they take no memory."""
        if self.holds != (ORIGINAL, dtype):
            self._parameter.data = self._stored.to(self._device, dtype)
            self.holds = (ORIGINAL, dtype)

    def multiply(self, inputs: Tensor, bias: Tensor | None = None, expert: int = 0) -> Tensor:
        """What the module's own `forward` does, at this matrix's precision."""
        rows = inputs.reshape(-1, inputs.shape[-1])
        outputs = multiply(rows, self.values[expert], self.precision, self.inputs_cast_on)
        if bias is not None:
            outputs = outputs.add_(bias)
        if self.tap:
            self.tap(self, expert, rows, outputs)
        return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def caster(dtype: str, setup: Setup) -> Caster:
    return "device" if dtype in setup.device_casts else "host"


def device_values(
    matrix: Matrix, dtype: str, setup: Setup, rounded: RoundedWeights | None = None
) -> Tensor:
    """[experts, out, in] as a device would hold them, given the checkpoint or `rounded`."""
    if source := rounded_source(matrix, dtype, rounded):
        # Cast all the same, as the device will: this measures what it would really compute.
        values = matrix.as_matrices(source.load(matrix.weight.name)).to(matrix.values.device)
    else:
        values = matrix.original()
    return cast_weights(values.float(), dtype, setup.block_axis, caster(dtype, setup))


def rounded_source(
    matrix: Matrix, dtype: str, rounded: RoundedWeights | None
) -> RoundedWeights | None:
    if rounded is not None and rounded.format == dtype and matrix.weight.name in rounded:
        return rounded
    return None


Multiply = Callable[[Tensor, Tensor | None, int], Tensor]  # inputs, bias, expert


def expert_projections(module: Any) -> tuple[str, ...]:
    """The names of the module's two 3-D parameters. Empty unless it holds fused experts."""
    if not hasattr(module, "is_transposed"):
        return ()
    return ("gate_up_proj" if _is_gated(module) else "up_proj", "down_proj")


def expert_forward(module: Any, products: Mapping[str, Multiply]) -> Callable[..., Tensor]:
    """A `forward` for the module that does each projection through `products[its name]`."""
    first, second = expert_projections(module)
    activate = module._apply_gate if _is_gated(module) else module.act_fn

    def project(name: str, inputs: Tensor, expert: int) -> Tensor:
        biases = getattr(module, f"{name}_bias", None)
        return products[name](inputs, None if biases is None else biases[expert], expert)

    def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        mixed = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            tokens, ranks = torch.where(top_k_index == expert)
            inner = activate(project(first, hidden_states[tokens], expert))
            outputs = project(second, inner, expert)
            if getattr(module, "has_post_expert_norm", False):
                outputs = module._apply_post_expert_norm(outputs, torch.full_like(tokens, expert))
            weighted = outputs * top_k_weights[tokens, ranks, None]
            mixed.index_add_(0, tokens, weighted.to(mixed.dtype))
        return mixed

    return forward


def _is_gated(module: Any) -> bool:
    return hasattr(module, "gate_up_proj")
