"""A model's matrices: each read as [out, in] however it is stored, cast, and multiplied by us.

A matrix that is held has its values in memory. One that is not reads them a slice at a time, at
each product.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mpconsole.backends.formats import gguf_blocks, statistical
from mpconsole.backends.formats.blocks import SHARED_EXPONENT
from mpconsole.backends.formats.casts import Caster, nvfp4_tiles
from mpconsole.backends.formats.grids import Grid, Quantised, packed_grid, spans_matrix
from mpconsole.backends.formats.products import cast_weights, has_bfloat16, multiply, rounds_inputs
from mpconsole.backends.formats.served import Range, gridless_cast, served_inputs, with_headroom
from mpconsole.backends.model import deferred
from mpconsole.backends.model.deferred import Recipe
from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.backends.model.seeds import matrix_seed, row_seeds, sign_seeds
from mpconsole.backends.model.shards import Stored
from mpconsole.core.measure.memory import SLICE_ELEMENTS
from mpconsole.core.measure.protocol import BlockAxis, Setup
from mpconsole.core.precision.formats import Precision, number_format
from mpconsole.core.precision.inventory import Weight

# Told of each matmul: the matrix, the expert (0 if it has none), inputs [tokens, in], outputs
# [tokens, out] before any bias, and where known those tokens' places in the batch, if they are not
# all of it.
Tap = Callable[["Matrix", int, Tensor, Tensor, Tensor | None], None]
# From a matmul's inputs, [tokens, in], and its expert, to what a checkpoint's runtime multiplies.
InputCast = Callable[[Tensor, int], Tensor]

_EDGE = 128  # slices end where every format's blocks and tiles do
_CACHED_ELEMENTS = 1 << 18  # a cast has many steps, which a CPU takes within its cache
_CACHED_SLICE, _FEW_TOKENS = 1 << 21, 256


@dataclass(frozen=True, eq=False)
class Substitute:
    """A given checkpoint's parameter, in place of the model's own."""

    origin: str  # tells that checkpoint from any other, in a cache's keys
    values: Any = field(repr=False)  # `Deferred`, if it is a matrix
    input_cast: InputCast | None = field(default=None, repr=False)


class Cast(NamedTuple):
    """How a device gets a matrix's values."""

    dtype: str
    axis: BlockAxis
    on: Caster
    rounded: RoundedWeights | None = None  # in place of the checkpoint
    packed: bool = False  # as codes and scales, which no device casts again
    shard: int = 0  # along the axis, if blocks restart before the matrix ends
    tiled: bool = False  # as NVFP4 with a scale for each square tile
    encoded: str = ""  # in one of llama.cpp's types: the name under which `rounded` has its bytes
    given: Substitute | None = None  # which is taken as it is

    def load_encoded(self, expert: int) -> Tensor:
        assert self.rounded
        return self.rounded.load(self.encoded, expert)


class Setting(NamedTuple):
    """The default is exact."""

    precision: Precision | None = None
    cast: Cast | None = None
    inputs_on: Caster = "host"
    input_range: Range = (0.0, 0.0)  # in calibration, where a fixed scale needs that
    input_block: int = 0  # for llama.cpp: so many inputs share a scale as they are cast to 8 bits

    @property
    def largest_input(self) -> float:
        """That NVFP4's fixed scale must reach."""
        return with_headroom(self.input_range)


@dataclass
class Wiring:
    """What all the matrices of a model share."""

    device: torch.device
    dtype: torch.dtype = torch.float32  # of their values
    tap: Tap | None = None
    hollow: bool = False  # whether they give made-up products, which read no weights
    seeds: Tensor | None = None  # the `token_seeds` of the batch that is running

    @property
    def halved(self) -> torch.dtype:
        """The quickest, for work whose last digits do not matter."""
        return torch.bfloat16 if has_bfloat16(self.device) else torch.float32


class Matrix:
    def __init__(self, weight: Weight, recipe: Recipe, wiring: Wiring) -> None:
        self.weight = weight
        self.recipe = recipe
        self.setting = Setting()
        self.scale: Tensor | None = None  # that each output's weights are taken to have had
        self.inputs, self.outputs = weight.sides
        self.merged = [self]  # those that vLLM makes one matrix of
        self.is_shared = False  # by several layers
        self._largest: dict[int, float] = {}
        self._wiring = wiring
        self._held: list[Tensor] = []
        self._held_as: object = None
        self._held_lengths: dict[int, Tensor] = {}  # `row_lengths`, by expert

    def setting_for(
        self, precision: Precision, setup: Setup, rounded: RoundedWeights | None = None
    ) -> Setting:
        dtype = precision.weights
        own = rounded if rounded and rounded.format == dtype and self.weight in rounded else None
        packed = setup.packed and number_format(dtype).bits < 16
        shard = 0 if packed else self.weight.shard(setup.block_axis, setup.shards)
        tiled = setup.nvfp4_tiles and dtype == "nvfp4"
        cast = Cast(dtype, setup.block_axis, _caster(dtype, setup), own, packed, shard, tiled)
        return Setting(precision, cast, _caster(precision.activations, setup))

    @property
    def dtype(self) -> torch.dtype:
        """Of its values at its setting."""
        precision, cast = self.setting[:2]
        if precision and cast and statistical.has_noise(precision) and not cast.packed:
            return statistical.operand_dtype(precision, self._wiring.device)
        return self._wiring.dtype

    @property
    def is_held(self) -> bool:
        return self._held_as == (self.setting.cast, self.dtype)

    def hold(self) -> None:
        """Casts only if the values have changed."""
        if not self.is_held:
            self.drop()
            cast, dtype = self.setting.cast, self.dtype
            whole = (self.slices(e, cast, dtype, self.outputs) for e in range(self.weight.experts))
            self._held, self._held_as = [next(one)[1] for one in whole], (cast, dtype)

    def drop(self) -> None:
        self._held, self._held_as, self._held_lengths = [], None, {}

    def slices(
        self, expert: int, cast: Cast | None, dtype: torch.dtype = torch.float32, rows: int = 0
    ) -> Iterator[tuple[slice, Tensor]]:
        """Runs of one expert's outputs, with their values, which must not be changed."""
        step = rows or self._rows(SLICE_ELEMENTS)
        if cast and cast.encoded:
            encoded, device = cast.load_encoded(expert), self._wiring.device
            for part in runs(slice(0, self.outputs), step):
                yield part, gguf_blocks.decode(encoded[part], cast.dtype).to(device, dtype)
            return
        if cast and cast.given:
            rows_of = self._row_reader(cast.given.values.recipe, expert)
            for part in runs(slice(0, self.outputs), step):
                yield part, rows_of(part).to(self._wiring.device, dtype)
            return
        source = self.source(expert, cast.rounded if cast else None)
        cast_rows = self._row_cast(source, expert, cast) if cast else None
        elements = _CACHED_ELEMENTS if self._wiring.device.type == "cpu" else SLICE_ELEMENTS
        edge = cast.shard if cast and cast.axis == "output" else 0
        for part in runs(slice(0, self.outputs), step, edge if step < self.outputs else 0):
            stored = source[part].to(self._wiring.device)
            if cast_rows is None:
                yield part, stored.to(dtype)
                continue
            values = torch.empty(stored.shape, dtype=dtype, device=stored.device)
            for some in runs(part, self._rows(elements), edge):
                within = slice(some.start - part.start, some.stop - part.start)
                values[within] = cast_rows(stored[within].float(), some)
            yield part, values

    def grid(self, dtype: str, expert: int) -> Grid:
        """In a packed checkpoint."""
        return packed_grid(dtype, self.inputs, self.largest(expert) if spans_matrix(dtype) else 0)

    def largest(self, expert: int) -> float:
        """Of the magnitudes in it, and in those that are merged with it."""
        if expert not in self._largest:
            extremes = (torch.aminmax(part.source(expert)) for part in self.merged)
            self._largest[expert] = max(max(-low, high).item() for low, high in extremes)
        return self._largest[expert]

    def scales(self, expert: int, cast: Cast) -> Tensor:
        """[outputs, blocks], of a packed cast."""
        if cast.rounded:
            return cast.rounded.scales(self.weight.name, expert)
        grid = self.grid(cast.dtype, expert)
        return torch.cat([grid.cast(rows).scales.cpu() for _, rows in self.slices(expert, None)])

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
        elif rows.requires_grad and (self.setting.cast or not self.is_held):
            seeds = self._seeds(rows, tokens)
            outputs = _StraightThrough.apply(rows, self, expert, seeds)  # type: ignore[no-untyped-call]
        elif wiring.dtype == torch.bfloat16 and not torch.is_autocast_enabled(rows.device.type):
            outputs = self.products([rows.bfloat16()], expert)[0].to(rows.dtype)
        else:
            (outputs,) = self.products([rows], expert, self._seeds(rows, tokens))
        if wiring.tap:
            wiring.tap(self, expert, rows, outputs, tokens)
        if bias is not None:
            outputs = outputs.add_(bias)
        return outputs.view(*inputs.shape[:-1], outputs.shape[-1])

    def products(
        self, pieces: Sequence[Tensor], expert: int = 0, seeds: Sequence[Tensor] | None = None
    ) -> list[Tensor]:
        """Of several inputs, for one reading of the values. `seeds` are those of their rows."""
        precision, cast, on, input_range, input_block = self.setting
        if precision and cast and cast.packed and rounds_inputs(precision):
            pieces = [served_inputs(piece, precision.activations, input_range) for piece in pieces]
            precision = precision.replace(activations="float32")
        elif cast and cast.given and cast.given.input_cast:
            pieces = [cast.given.input_cast(piece, expert) for piece in pieces]
        elif input_block:
            pieces = [gguf_blocks.cast_inputs(piece, input_block) for piece in pieces]

        def each_product(values: Tensor, first_output: int) -> Iterator[Tensor]:
            if precision is None or not statistical.has_noise(precision):
                return (multiply(piece, values, precision, on) for piece in pieces)
            lengths = self._row_lengths(expert, values)
            offset = matrix_seed(self.weight.name, expert) + first_output
            return (
                statistical.multiply(piece, values, precision, on, own + offset, lengths)
                for piece, own in zip(pieces, seeds or map(sign_seeds, pieces), strict=True)
            )

        if self.is_held:
            return list(each_product(self._held[expert], 0))
        dtype = self._wiring.dtype
        products = [piece.new_empty(len(piece), self.outputs, dtype=dtype) for piece in pieces]
        for part, values in self.slices(expert, cast, self.dtype, self._rows_for(pieces)):
            for whole, product in zip(products, each_product(values, part.start), strict=True):
                whole[:, part] = product
        return products

    def transposed_product(self, gradient: Tensor, expert: int) -> Tensor:
        """From [tokens, out] to [tokens, in], by its values at its setting."""
        dtype = self._wiring.halved
        if self.is_held:
            return (gradient.to(dtype) @ self._held[expert].to(dtype)).float()
        total = gradient.new_zeros(len(gradient), self.inputs, dtype=torch.float32)
        for part, values in self.slices(expert, self.setting.cast, dtype):
            total += gradient[:, part].to(dtype) @ values
        return total

    def source(self, expert: int, rounded: RoundedWeights | None = None) -> Tensor:
        """[out, in] as stored, and so perhaps on disk."""
        if rounded:
            return self.as_matrix(rounded.load(self.weight.name, expert))
        source = self._read(self.recipe, expert)
        return (
            source if self.scale is None else source.to(self._wiring.device) * self.scale[:, None]
        )

    def unrounded(self) -> "Matrix":
        """The same matrix, exact and in float32, whatever the model is doing."""
        twin = copy(self)
        twin.drop()
        twin.setting, twin._wiring = Setting(), Wiring(self._wiring.device)
        return twin

    def _read(self, recipe: Recipe, expert: int) -> Tensor:
        device = self._wiring.device
        if self.weight.fused:
            return self.as_matrix(deferred.read(deferred.expert_of(recipe, expert), device)[0])
        return self.as_matrix(deferred.read(recipe, device))

    def _row_reader(self, recipe: Recipe, expert: int) -> Callable[[slice], Tensor]:
        """Where it can, it decodes only the rows that it is asked for. A head is large."""
        if isinstance(recipe, Stored) and self.weight.layout == "out_in" and not self.weight.fused:
            return partial(recipe.read_rows, device=self._wiring.device)
        return self._read(recipe, expert).__getitem__

    def _seeds(self, rows: Tensor, tokens: Tensor | None) -> list[Tensor] | None:
        """None if they are not needed, or if the rows' places in the batch would not do."""
        is_unplaced = self.weight.expert and tokens is None
        # By their places, the rows of a shared matrix would get the same noise in every layer.
        if is_unplaced or self.is_shared or not statistical.has_noise(self.setting.precision):
            return None
        return [row_seeds(rows, self._wiring.seeds, tokens)]

    def _row_lengths(self, expert: int, values: Tensor) -> Tensor:
        """Of the values of a product, which are the whole matrix if it is held."""
        if not self.is_held:
            return statistical.row_lengths(values)
        if expert not in self._held_lengths:
            self._held_lengths[expert] = statistical.row_lengths(values)
        return self._held_lengths[expert]

    def _row_cast(
        self, source: Tensor, expert: int, cast: Cast
    ) -> Callable[[Tensor, slice], Tensor]:
        """For some rows of `source`, given with their place in it."""
        if cast.packed and cast.rounded:
            scales = cast.rounded.scales(self.weight.name, expert).to(self._wiring.device)
            size = packed_grid(cast.dtype, self.inputs).size
            return lambda codes, place: Quantised(codes, scales[place]).values(size)
        if cast.packed:
            modules = 2 if self.weight.fused and self.weight.role == "gate_up" else 1
            if gridless := gridless_cast(source, cast.dtype, modules, lambda: self.largest(expert)):
                return gridless
            grid = self.grid(cast.dtype, expert)
            return lambda rows, _: grid.cast(rows).values(grid.size)
        largest = _largest_of_each_input(source, cast)
        width = cast.shard if cast.axis == "input" and largest is None else 0

        def cast_rows(rows: Tensor, _: slice) -> Tensor:  # rounded ones too, as the device will
            given = rows
            if largest is not None:  # in a tile of its own, so that only wider scales see it
                given = torch.cat([pad(rows, (0, 0, 0, -len(rows) % _EDGE)), largest.to(rows)])
            if cast.tiled:
                return nvfp4_tiles(given)[: len(rows)]
            shards = given.split(width or self.inputs, 1)
            values = [cast_weights(shard, cast.dtype, cast.axis, cast.on) for shard in shards]
            return (torch.cat(values, 1) if width else values[0])[: len(rows)]

        return cast_rows

    def _rows_for(self, pieces: Sequence[Tensor]) -> int:
        """Of a slice. For a few tokens, a CPU reads no more than stays in its cache until used."""
        is_light = self._wiring.device.type == "cpu" and sum(map(len, pieces)) <= _FEW_TOKENS
        return self._rows(_CACHED_SLICE if is_light else SLICE_ELEMENTS)

    def _rows(self, elements: int) -> int:
        return max(1, elements // self.inputs // _EDGE) * _EDGE


class _StraightThrough(torch.autograd.Function):
    """A product whose gradient ignores any cast of its inputs. It keeps no values for that."""

    @staticmethod
    def forward(context: Any, rows: Tensor, matrix: Matrix, expert: int, seeds: Any) -> Tensor:
        context.reading = matrix, expert
        return matrix.products([rows.detach()], expert, seeds)[0]

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        (matrix, expert), (gradient,) = context.reading, gradients
        return matrix.transposed_product(gradient, expert), None, None, None


def runs(whole: slice, step: int, shard: int = 0) -> list[slice]:
    """Of at most `step`, and none across the edge of a shard, of which `whole` starts one."""
    parts = runs(whole, shard) if shard else [whole]
    return [
        slice(start, min(start + step, part.stop))
        for part in parts
        for start in range(part.start, part.stop, step)
    ]


def _caster(dtype: str, setup: Setup) -> Caster:
    return "device" if dtype in setup.device_casts else "host"


def _largest_of_each_input(source: Tensor, cast: Cast) -> Tensor | None:
    """[1, in], for a format with a scale that may span all the outputs, as NVFP4 has."""
    if cast.dtype in SHARED_EXPONENT or number_format(cast.dtype).bits >= 16:
        return None
    return torch.maximum(source.amax(0), -source.amin(0))[None]


def _made_up(rows: Tensor, outputs: int) -> Tensor:
    """Bounded, and never the same for other inputs."""
    numbers = torch.arange(outputs, device=rows.device)
    return torch.nn.functional.softsign(rows[:, numbers % rows.shape[1]]) * numbers.cos()
