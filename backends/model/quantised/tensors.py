"""A matrix that is stored as codes and scales, and decoded each time that it is read.

The makers' own decoders take a whole matrix through several wider copies, and must be installed.
These take a band of rows at a time, and the tests hold them to compressed-tensors' values.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from mpconsole.backends.formats.blocks import E4M3
from mpconsole.backends.model.quantised.config import Tile
from mpconsole.backends.model.shards import Stored

Device = torch.device | str

WORD_BITS = 32  # of the integers that codes are packed into

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_PAIRS = torch.cartesian_prod(_E2M1, _E2M1).flip(1)  # for each byte, its low half first
_E8M0_BIAS = 127
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # in a word, of each of eight outputs in turn
_BAND_ELEMENTS = 1 << 19  # in float32 at once, which a CPU keeps within its cache


@dataclass(frozen=True, kw_only=True)
class Dequantised(Stored):
    format: str  # by our name for it, if we have one
    codes: Stored
    scales: Stored

    @property
    def on_disk(self) -> tuple[Stored, ...]:
        return tuple(self._parts().values())

    def expert(self, index: int) -> Stored:
        own: dict[str, Any] = {
            name: part.expert(index)
            for name, part in self._parts().items()
            if len(part.shape) > 2 and part.shape[0] > 1
        }
        return replace(self, shape=(1, *self.shape[1:]), first=index, **own)

    def _parts(self) -> dict[str, Stored]:
        every = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: part for name, part in every.items() if isinstance(part, Stored)}

    def _scales(self, device: Device) -> Tensor:
        scales = self.scales.read().to(device)
        if scales.dtype == torch.uint8:
            return (scales.float() - _E8M0_BIAS).exp2()
        return scales.float()


@dataclass(frozen=True, kw_only=True)
class Mxfp4Experts(Dequantised):
    """gpt-oss's: [experts, out, blocks, 16 bytes], which stand for [experts, in, out]."""

    def read(self, device: Device = "cpu") -> Tensor:
        codes, pairs = self.codes.read().to(device), _PAIRS.to(device, self.torch_dtype)
        values = torch.embedding(pairs, codes.int()).flatten(-2)
        return values.mul_(self._scales(device)[..., None]).flatten(-2).mT


@dataclass(frozen=True, kw_only=True)
class Scaled(Dequantised):
    """(code - zero point) x scale, with a scale for each tile, which may be a row or all of it.

    The last tiles may be ragged. Here each code is an element of its own: FP8 or a byte.
    """

    tile: Tile
    zero_points: Stored | None = None
    groups: Stored | None = None  # each input's own tile, if the inputs were reordered
    multiplier: Stored | None = None  # of all the scales
    divisor: Stored | None = None
    smoothing: Stored | None = None  # what the runtime multiplies each input by, before all else
    rescaled_to: float | None = None  # the one scale under which FP8 values are cast again
    is_transposed: bool = False  # whether the model holds it as [in, out]

    def read(self, device: Device = "cpu") -> Tensor:
        values = self._decoded(slice(None), device)
        return values.mT if self.is_transposed else values

    def read_rows(self, rows: slice, device: Device = "cpu") -> Tensor:
        return (
            super().read_rows(rows, device) if self.is_transposed else self._decoded(rows, device)
        )

    def _decoded(self, part: slice, device: Device) -> Tensor:
        """[..., some outputs, inputs]."""
        *experts, rows, columns = self.shape[::-1] if self.is_transposed else self.shape
        first, stop, _ = part.indices(rows)
        values = torch.empty(*experts, stop - first, columns, dtype=self.torch_dtype, device=device)
        scales, zero_points = self._scales(device), self._zero_points(device)
        groups = self._groups(columns, scales.shape[-1], device)
        tile_rows = torch.arange(rows, device=device) // self.tile[0]

        def spread(by_tile: Tensor, band: slice) -> Tensor:
            by_row = by_tile.index_select(-2, tile_rows[band])
            return by_row[..., None] if groups is None else by_row.index_select(-1, groups)

        step = max(1, _BAND_ELEMENTS // columns)
        for start in range(first, stop, step):
            band = slice(start, min(start + step, stop))
            decoded = self._elements(band, device)[..., :columns]
            tiled = decoded.unflatten(-1, (scales.shape[-1], -1)) if groups is None else decoded
            if zero_points is not None:
                tiled.sub_(spread(zero_points, band))
            tiled.mul_(spread(scales, band))
            if self.rescaled_to:
                decoded = E4M3.nearest(decoded / self.rescaled_to).mul_(self.rescaled_to)
            if self.smoothing:
                decoded.mul_(self.smoothing.read().to(device))
            values[..., band.start - first : band.stop - first, :] = decoded
        return values

    def _elements(self, band: slice, device: Device) -> Tensor:
        """The codes of some rows, as a new tensor in float32. It may have padding at its end."""
        return self.codes.read()[..., band, :].to(device).float()

    def _zero_points(self, device: Device) -> Tensor | None:
        """In the shape of the scales."""
        return self.zero_points.read().to(device).float() if self.zero_points else None

    def _scales(self, device: Device) -> Tensor:
        scales = super()._scales(device)
        if self.multiplier:
            scales = scales * self.multiplier.read().to(device)
        if self.divisor:
            scales = scales / self.divisor.read().to(device)
        return scales

    def _groups(self, columns: int, count: int, device: Device) -> Tensor | None:
        """Each column's tile. None if they are equal runs, which is several times faster."""
        in_order = torch.arange(columns, device=device) // self.tile[1]
        groups = self.groups.read().to(device).long() if self.groups else in_order
        if columns % self.tile[1] == 0 and torch.equal(groups, in_order):
            return None
        return groups.clamp(0, count - 1)  # so that a spoilt index gives wrong values, and no crash


@dataclass(frozen=True, kw_only=True)
class PackedFp4(Scaled):
    """NVFP4 or MXFP4: two E2M1 codes to a byte."""

    def _elements(self, band: slice, device: Device) -> Tensor:
        codes = self.codes.read()[..., band, :].to(device)
        pairs = _PAIRS.to(device).contiguous().view(torch.int64)[:, 0]  # each as one element
        both = pairs.index_select(0, codes.flatten().int())
        return both.view(torch.float32).view(*codes.shape[:-1], -1)


@dataclass(frozen=True, kw_only=True)
class PackedIntegers(Scaled):
    """compressed-tensors': [out, words], with half the range added to make each code unsigned."""

    bits: int

    def _elements(self, band: slice, device: Device) -> Tensor:
        return self._signed(self.codes.read()[..., band, :].to(device))

    def _zero_points(self, device: Device) -> Tensor | None:
        if not (self.zero_points and self.zero_points.dtype == "I32"):
            return super()._zero_points(device)
        packed_along_outputs = self.zero_points.read().to(device).mT
        return self._signed(packed_along_outputs).mT[..., : self.scales.shape[-2], :]

    def _signed(self, words: Tensor) -> Tensor:
        return unpacked(words, self.bits).float().sub_(2 ** (self.bits - 1))


@dataclass(frozen=True, kw_only=True)
class Gptq(Scaled):
    """Codes are [words, out], scales [groups, out], and zero points [groups, words]."""

    bits: int
    zero_offset: int = 0  # its first format stores each zero point less one

    def _elements(self, band: slice, device: Device) -> Tensor:
        return unpacked(self.codes.read()[:, band].to(device).T, self.bits).float()

    def _scales(self, device: Device) -> Tensor:
        return super()._scales(device).T.contiguous()

    def _zero_points(self, device: Device) -> Tensor:
        assert self.zero_points
        stored = self._by_output(self.zero_points.read().to(device))
        return stored.float().add_(self.zero_offset)

    def _by_output(self, words: Tensor) -> Tensor:
        """[out, rows], of [rows, words] that are packed along the outputs."""
        return unpacked(words, self.bits).T.contiguous()


@dataclass(frozen=True, kw_only=True)
class Awq(Gptq):
    """As GPTQ, but its codes are [in, words] too, and each word is shuffled."""

    def _elements(self, band: slice, device: Device) -> Tensor:
        first, skipped = divmod(band.start, len(_AWQ_PLACES))
        words = self.codes.read()[:, first : math.ceil(band.stop / len(_AWQ_PLACES))]
        codes = self._by_output(words.to(device))
        return codes[skipped : skipped + band.stop - band.start].float()

    def _by_output(self, words: Tensor) -> Tensor:
        shifts = self.bits * words.new_tensor(_AWQ_PLACES)[:, None]
        codes = words.T.contiguous()[:, None] >> shifts
        return codes.bitwise_and_(2**self.bits - 1).flatten(0, 1)


def unpacked(words: Tensor, bits: int) -> Tensor:
    """The unsigned codes along the last axis, which is one stream of bits, the lowest first."""
    stream = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    if bits == 8:
        return stream
    if bits == 4:  # the usual case: each byte is widened to two, with one half in each
        wide = stream.short()
        return (wide | wide << 4).bitwise_and_(0x0F0F).view(torch.uint8)
    starts = torch.arange(0, 8 * stream.shape[-1] - bits + 1, bits, device=words.device)
    wide = pad(stream, (0, 1)).int()
    pairs = wide[..., :-1] | wide[..., 1:] << 8  # a code may straddle two bytes
    shifted = pairs.index_select(-1, starts // 8).bitwise_right_shift((starts % 8).int())
    codes: Tensor = shifted.bitwise_and_(2**bits - 1)
    return codes
