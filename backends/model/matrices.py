"""A model's matrices: each read as [out, in] however it is stored, cast, and multiplied by us.

A matrix that is held has its values in memory. One that is not reads them a slice at a time, at
each product.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mpconsole.backends.formats.blocks import SHARED_EXPONENT
from mpconsole.backends.formats.casts import Caster
from mpconsole.backends.formats.products import cast_weights, multiply
from mpconsole.backends.model import deferred
from mpconsole.backends.model.deferred import Recipe
from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.core.measure.memory import SLICE_ELEMENTS
from mpconsole.core.measure.protocol import BlockAxis, Setup
from mpconsole.core.precision.formats import Precision, number_format
from mpconsole.core.precision.inventory import Weight

# Told of each matmul: the matrix, the expert (0 if it has none), inputs [tokens, in], outputs
# [tokens, out], and where known those tokens' places in the batch, if they are not all of it.
Tap = Callable[["Matrix", int, Tensor, Tensor, Tensor | None], None]

_EDGE = 128  # slices end where every format's blocks and tiles do
_CACHED_ELEMENTS = 1 << 18  # a cast has many steps, which a CPU takes within its cache


class Cast(NamedTuple):
    """How a device gets a matrix's values."""

    dtype: str
    axis: BlockAxis
    on: Caster
    rounded: RoundedWeights | None = None  # in place of the checkpoint


class Setting(NamedTuple):
    """The default is exact."""

    precision: Precision | None = None
    cast: Cast | None = None
    inputs_on: Caster = "host"


@dataclass
class Wiring:
    """What all the matrices of a model share."""

    device: torch.device
    dtype: torch.dtype = torch.float32  # of their values
    tap: Tap | None = None
    hollow: bool = False  # whether they give made-up products, which read no weights


class Matrix:
    def __init__(self, weight: Weight, recipe: Recipe, wiring: Wiring) -> None:
        self.weight = weight
        self.recipe = recipe
        self.setting = Setting()
        self.scale: Tensor | None = None  # that each output's weights are taken to have had
        self.inputs, self.outputs = weight.sides
        self._wiring = wiring
        self._held: list[Tensor] = []
        self._held_as: object = None

    def setting_for(
        self, precision: Precision, setup: Setup, rounded: RoundedWeights | None = None
    ) -> Setting:
        dtype = precision.weights
        own = rounded if rounded and rounded.format == dtype and self.weight in rounded else None
        cast = Cast(dtype, setup.block_axis, _caster(dtype, setup), own)
        return Setting(precision, cast, _caster(precision.activations, setup))

    @property
    def is_held(self) -> bool:
        return self._held_as == (self.setting.cast, self._wiring.dtype)

    def hold(self) -> None:
        """Casts only if the values have changed."""
        if not self.is_held:
            self.drop()
            cast, dtype = self.setting.cast, self._wiring.dtype
            whole = (self.slices(e, cast, dtype, self.outputs) for e in range(self.weight.experts))
            self._held, self._held_as = [next(one)[1] for one in whole], (cast, dtype)

    def drop(self) -> None:
        self._held, self._held_as = [], None

    def slices(
        self, expert: int, cast: Cast | None, dtype: torch.dtype = torch.float32, rows: int = 0
    ) -> Iterator[tuple[slice, Tensor]]:
        """Runs of one expert's outputs, with their values, which must not be changed."""
        source = self._source(expert, cast.rounded if cast else None)
        largest = _largest_of_each_input(source, cast)
        for part in _runs(self.outputs, rows or self._rows(SLICE_ELEMENTS)):
            stored = source[part].to(self._wiring.device)
            yield part, self._cast(stored, cast, largest, dtype) if cast else stored.to(dtype)

    def as_matrix(self, stored: Tensor) -> Tensor:
        """As [out, in], a tensor in the shape of the parameter, or of one expert of it."""
        if self.weight.convolution:  # channels run fastest, as on a device
            return stored.movedim(1, -1).flatten(1)
        return stored.T if self.weight.layout == "in_out" else stored

    def as_stored(self) -> Tensor:
        """Its values at its setting, in the shape of its 2-D parameter."""
        ((_, values),) = self.slices(0, self.setting.cast, rows=self.outputs)
        return self.as_matrix(values)

    def multiply(
        self,
        inputs: Tensor,
        bias: Tensor | None = None,
        expert: int = 0,
        tokens: Tensor | None = None,
    ) -> Tensor:
        """What the module's own `forward` does, at this matrix's setting."""
        rows, wiring = inputs.reshape(-1, inputs.shape[-1]), self._wiring
        if wiring.hollow:
            outputs = _made_up(rows, self.outputs)
        elif rows.requires_grad and not self.is_held:
            outputs = _ReadAgain.apply(rows, self, expert, wiring.dtype)  # type: ignore[no-untyped-call]
        else:
            (outputs,) = self.products([rows], expert)
        if bias is not None:
            outputs = outputs.add_(bias)
        if wiring.tap:
            wiring.tap(self, expert, rows, outputs, tokens)
        return outputs.view(*inputs.shape[:-1], outputs.shape[-1])

    def products(self, pieces: Sequence[Tensor], expert: int = 0) -> list[Tensor]:
        """Of several inputs, for one reading of the values."""
        precision, cast, on = self.setting
        if self.is_held:
            return [multiply(piece, self._held[expert], precision, on) for piece in pieces]
        dtype = self._wiring.dtype
        products = [piece.new_empty(len(piece), self.outputs, dtype=dtype) for piece in pieces]
        for part, values in self.slices(expert, cast, dtype):
            for piece, product in zip(pieces, products, strict=True):
                product[:, part] = multiply(piece, values, precision, on)
        return products

    def _source(self, expert: int, rounded: RoundedWeights | None) -> Tensor:
        device = self._wiring.device
        if rounded:  # they are cast all the same, as the device will do
            return self.as_matrix(rounded.load(self.weight.name, expert))
        if self.weight.fused:
            stored = deferred.read(deferred.expert_of(self.recipe, expert), device)[0]
        else:
            stored = deferred.read(self.recipe, device)
        source = self.as_matrix(stored)
        return source if self.scale is None else source.to(device) * self.scale[:, None]

    def _cast(
        self, stored: Tensor, cast: Cast, largest: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        values = torch.empty(stored.shape, dtype=dtype, device=stored.device)
        elements = _CACHED_ELEMENTS if stored.is_cpu else SLICE_ELEMENTS
        for part in _runs(len(stored), self._rows(elements)):
            rows = given = stored[part].float()
            if largest is not None:  # in a tile of its own, so that only wider scales see it
                given = torch.cat([pad(rows, (0, 0, 0, -len(rows) % _EDGE)), largest.to(rows)])
            values[part] = cast_weights(given, cast.dtype, cast.axis, cast.on)[: len(rows)]
        return values

    def _rows(self, elements: int) -> int:
        return max(1, elements // self.inputs // _EDGE) * _EDGE


class _ReadAgain(torch.autograd.Function):
    """A product with a matrix that is not held, and so is not kept for the backward pass."""

    @staticmethod
    def forward(context: Any, rows: Tensor, matrix: Matrix, expert: int, dtype: Any) -> Tensor:
        context.reading = matrix, expert, dtype
        return matrix.products([rows], expert)[0]

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        (matrix, expert, dtype), (gradient,) = context.reading, gradients
        total = gradient.new_zeros(len(gradient), matrix.inputs, dtype=torch.float32)
        for part, values in matrix.slices(expert, None, dtype):
            total += gradient[:, part].to(dtype) @ values
        return total, None, None, None


def _runs(total: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]


def _caster(dtype: str, setup: Setup) -> Caster:
    return "device" if dtype in setup.device_casts else "host"


def _largest_of_each_input(source: Tensor, cast: Cast | None) -> Tensor | None:
    """[1, in], for a format with a scale that may span all the outputs, as NVFP4 has."""
    if cast is None or cast.dtype in SHARED_EXPONENT or number_format(cast.dtype).bits >= 16:
        return None
    return torch.maximum(source.amax(0), -source.amin(0))[None]


def _made_up(rows: Tensor, outputs: int) -> Tensor:
    """Bounded, and never the same for other inputs."""
    numbers = torch.arange(outputs, device=rows.device)
    return torch.nn.functional.softsign(rows[:, numbers % rows.shape[1]]) * numbers.cos()
