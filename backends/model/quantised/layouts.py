"""Which of a checkpoint's tensors make up each quantised matrix.

Their names, dtypes and shapes say nearly all. The config is asked only for what they leave open,
such as a ragged tile's size. So a module with settings of its own needs no matching of names.
"""

import math
import re
from dataclasses import replace
from typing import Any

from mpconsole.backends.model.quantised.config import Numbers, Quantisation, Tile
from mpconsole.backends.model.quantised.tensors import (
    WORD_BITS,
    Awq,
    Dequantised,
    Gptq,
    Mxfp4Experts,
    PackedFp4,
    PackedIntegers,
    Scaled,
)
from mpconsole.backends.model.shards import Stored
from mpconsole.core.errors import InputError
from mpconsole.core.precision.formats import IntegerFormat

DEQUANTISED = "BF16"  # as the toolchains have them

_FP8 = ("F8_E4M3", "F8_E5M2")
_EXPONENTS = ("U8", "F8_E8M0")  # the dtypes of scales that are powers of two
_NVFP4_TILE, _MX_TILE, _FP8_TILE = (1, 16), (1, 32), (128, 128)

# The keys that go with a matrix's own key, or with its module's. Despite its name, a `scale_inv`
# multiplies the codes, as the others do.
_SCALES = ("{key}_scale_inv", "{key}_scale", "{key}_weight_scale", "{module}.scale")
INPUT_SCALES = (
    "{module}.input_scale",
    "{module}.activation_scale",
    "{module}.act_scale",
    "{key}_input_scale",
    "{key}_activation_scale",
)
INPUT_DIVISORS = ("{module}.input_global_scale",)
INPUT_ZERO_POINTS = ("{module}.input_zero_point",)
_OF_ACTIVATIONS = (
    *INPUT_SCALES,
    *INPUT_DIVISORS,
    *INPUT_ZERO_POINTS,
    "{module}.input_scale_ub",
    "{module}.output_scale",
    "{module}.output_zero_point",
)
# A matrix may have these, though its values do not need them.
_BOOKKEEPING = ("{key}_shape", "{key}_zero_point", "{key}_g_idx")
_CACHE_SCALES = (
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".q_scale",
    ".prob_scale",
    ".k_zero_point",
    ".v_zero_point",
    ".prob_output_scale",
)
_OF_CODES = re.compile(r"(qweight|absmax|_packed|weight_scale)$")


def dequantised(
    stored: dict[str, Stored], described: Quantisation | None, *, has_conv1d: bool = False
) -> dict[str, Stored]:
    """Codes and their scales become one tensor, under the key that it would have had.

    The scales of activations go, since the unrounded model casts none. `has_conv1d` is whether the
    model's layers hold their matrices as [in, out], as GPT-2's do.
    """
    tensors = dict(stored)
    for codes in stored.values():
        if not (matrix := _matrix(codes, stored, described or Quantisation(), has_conv1d)):
            continue
        unused = beside(matrix.key, (*_OF_ACTIVATIONS, *_BOOKKEEPING), stored)
        for one in (*matrix.on_disk, *unused):
            tensors.pop(one.key, None)
        tensors[matrix.key] = matrix
    if any(isinstance(one, Scaled) for one in tensors.values()):
        return {key: one for key, one in tensors.items() if not key.endswith(_CACHE_SCALES)}
    return tensors


def is_of_codes(tensor: Stored) -> bool:
    """Whether it is a weight's codes or their scales. A buffer may hold integers too."""
    is_narrow = tensor.dtype.startswith(("F8", "I", "U")) and tensor.key.endswith(
        ("weight", "proj")
    )
    return is_narrow or bool(_OF_CODES.search(tensor.key))


def beside(key: str, forms: tuple[str, ...], tensors: dict[str, Stored]) -> list[Stored]:
    """Those of the `forms` that the checkpoint has for the matrix of this key."""
    keys = (form.format(key=key, module=key.removesuffix(".weight")) for form in forms)
    return [tensors[each] for each in keys if each in tensors]


def _matrix(
    codes: Stored, stored: dict[str, Stored], described: Quantisation, has_conv1d: bool
) -> Dequantised | None:
    """The one whose codes these are, if they are any."""
    if len(codes.shape) < 2:
        return None
    if (key := codes.key.removesuffix("_blocks")) != codes.key and f"{key}_scales" in stored:
        return _mxfp4_experts(key, codes, stored[f"{key}_scales"])
    if (module := codes.key.removesuffix(".qweight")) != codes.key:
        matrix = _qweight(module, stored, described)
        if has_conv1d and module != "lm_head":  # its packers make linear layers of them
            return replace(matrix, shape=matrix.shape[::-1], is_transposed=True)
        return matrix
    key = codes.key.removesuffix("_packed")
    if not (scales := beside(key, _SCALES, stored)):
        return None
    if codes.dtype == "I32" and key != codes.key:
        return _packed_integers(key, codes, scales[0], stored, described)
    if codes.dtype == "U8":
        return _fp4(key, codes, scales[0], stored)
    if codes.dtype in _FP8:
        return _fp8(codes, scales[0], stored, described)
    if codes.dtype == "I8":
        return _bytes(codes, scales[0], stored, described)
    if described.quant_method == "compressed-tensors" and scales[0].key == f"{key}_scale":
        raise InputError(
            f"{codes.file} holds {codes.key} as {codes.dtype} beside its scales, so it was saved "
            "uncompressed: save it with save_compressed=True"
        )
    return None


def _mxfp4_experts(key: str, codes: Stored, scales: Stored) -> Dequantised:
    *experts, outputs, blocks, size = codes.shape
    shape = (*experts, 2 * blocks * size, outputs)
    return Mxfp4Experts(
        key, DEQUANTISED, shape, codes.file, 0, format="mxfp4", codes=codes, scales=scales
    )


def _fp8(
    codes: Stored, scales: Stored, stored: dict[str, Stored], described: Quantisation
) -> Scaled:
    parts = _parts(codes.key, codes.shape, codes, scales, stored, described.tiles(), "FP8")
    tile, (rows, columns) = parts["tile"], codes.shape[-2:]
    if tile in described.tiles() and tile == _FP8_TILE:
        return Scaled(**parts, format="fp8_block")
    if tile == _MX_TILE and scales.dtype in _EXPONENTS:
        return Scaled(**parts, format="mxfp8")
    names = {(1, columns): "fp8_row", (rows, columns): "fp8_tensor"}
    return Scaled(**parts, format=names.get(tile, "fp8_{}x{}".format(*tile)))


def _fp4(key: str, codes: Stored, scales: Stored, stored: dict[str, Stored]) -> Scaled:
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    is_mx = scales.dtype in _EXPONENTS
    name, tile = ("mxfp4", _MX_TILE) if is_mx else ("nvfp4", _NVFP4_TILE)
    parts = _parts(key, shape, codes, scales, stored, [tile], name.upper())
    if not (is_mx or parts["multiplier"] or parts["divisor"]):
        raise InputError(f"{codes.file}: {codes.key} is NVFP4, and lacks its global scale")
    return PackedFp4(**parts, format=name)


def _bytes(
    codes: Stored, scales: Stored, stored: dict[str, Stored], described: Quantisation
) -> Scaled:
    """Integers, each in a byte of its own however few bits it has."""
    parts = _parts(codes.key, codes.shape, codes, scales, stored, described.tiles(), "integers")
    alike = (each for each in _integers(described) if each.tile in (parts["tile"], None))
    bits = max((each.num_bits for each in alike), default=8)
    return Scaled(**parts, format=_integer_name(bits, parts, described))


def _packed_integers(
    key: str, codes: Stored, scales: Stored, stored: dict[str, Stored], described: Quantisation
) -> Scaled:
    if f"{key}_shape" not in stored:
        raise InputError(f"{codes.file}: {codes.key} lacks its {key}_shape")
    shape = tuple(map(int, stored[f"{key}_shape"].read().flatten().tolist()))
    fitting = [
        each
        for each in _integers(described)
        if shape and codes.shape == (*shape[:-1], _words(shape[-1], each.num_bits))
    ]
    if not fitting:
        raise InputError(
            f"{codes.file}: {codes.key} is {list(codes.shape)}, which is not {list(shape)} packed "
            "in any integers that its config names"
        )
    bits = fitting[0].num_bits
    parts = _parts(key, shape, codes, scales, stored, described.tiles(), f"int{bits}", bits)
    if f"{key}_zero_point" not in stored and not any(each.symmetric for each in fitting):
        raise InputError(f"{codes.file}: {codes.key} is asymmetric, and lacks its zero points")
    return PackedIntegers(**parts, format=_integer_name(bits, parts, described), bits=bits)


def _qweight(module: str, stored: dict[str, Stored], described: Quantisation) -> Scaled:
    """GPTQ's or AWQ's. The zero points are packed along the outputs, and so give the bits."""
    codes, packing = stored[f"{module}.qweight"], described.packing
    scales, zeros, groups = (stored.get(f"{module}.{n}") for n in ("scales", "qzeros", "g_idx"))
    if packing not in ("gptq", "gptq_v2", "awq"):
        raise InputError(f"{codes.file} holds {codes.key}, and no config says how it is packed")
    unfit = InputError(
        f"{codes.file}: the qweight, qzeros and scales of {module} are not as {described.method} "
        "packs them"
    )
    if not (scales and zeros) or {codes.dtype, zeros.dtype} != {"I32"}:
        raise unfit
    if any(len(one.shape) != 2 or not one.elements for one in (codes, scales, zeros)):
        raise unfit
    count, outputs = scales.shape
    bits, spare = divmod(zeros.shape[1] * WORD_BITS, outputs)
    if spare or not 2 <= bits <= 8 or zeros.shape[0] != count:
        raise unfit
    if packing == "awq":
        inputs, fits = codes.shape[0], bits == 4 and codes.shape[1] == zeros.shape[1]
    else:
        inputs, fits = codes.shape[0] * WORD_BITS // bits, codes.shape[1] == outputs
    sizes = (*(size for _, size in described.tiles()), inputs)
    size = next((each for each in sizes if math.ceil(inputs / each) == count), None)
    if not (fits and size) or (groups and groups.shape != (inputs,)):
        raise unfit
    is_symmetric = not described.zero_point if described.quant_method == "awq" else described.sym
    scope = "row" if count == 1 else "group"
    return (Awq if packing == "awq" else Gptq)(
        f"{module}.weight",
        DEQUANTISED,
        (outputs, inputs),
        codes.file,
        0,
        format=IntegerFormat(bits, is_symmetric, scope, size).name,
        codes=codes,
        scales=scales,
        tile=(1, size),
        zero_points=zeros,
        groups=groups,
        bits=bits,
        zero_offset=1 if packing == "gptq" else 0,
    )


def _parts(
    key: str,
    shape: tuple[int, ...],
    codes: Stored,
    scales: Stored,
    stored: dict[str, Stored],
    tiles: list[Tile],
    kind: str,
    packed_bits: int = 0,
) -> dict[str, Any]:
    """The fields of a `Scaled` whose tensors are named after its key."""
    scales = _with_all_axes(scales, shape)
    *experts, tile_rows, tile_columns = scales.shape

    def part(forms: tuple[str, ...], wanted: tuple[int, ...]) -> Stored | None:
        found = next(iter(beside(key, forms, stored)), None)
        if found and found.elements != math.prod(wanted):
            raise InputError(
                f"{found.file}: {found.key} is {list(found.shape)}, not {list(wanted)}"
            )
        return found and replace(found, shape=wanted)

    tile = _tile(codes, shape, scales, tiles, kind)
    zero_points = stored.get(f"{key}_zero_point")
    if zero_points and packed_bits and zero_points.dtype == "I32":
        words = _words(tile_rows, packed_bits)
        zero_points = part(("{key}_zero_point",), (*experts, words, tile_columns))
    elif zero_points and zero_points.read().float().any():
        zero_points = part(("{key}_zero_point",), scales.shape)
    else:  # some releases store zeros for a symmetric scheme
        zero_points = None
    groups = part(("{key}_g_idx",), shape[-1:])
    is_unset = groups and bool((groups.read() == -1).all())  # as compressed-tensors starts it
    return {
        "key": key,
        "dtype": DEQUANTISED,
        "shape": shape,
        "file": codes.file,
        "offset": 0,
        "codes": codes,
        "scales": scales,
        "tile": tile,
        "zero_points": zero_points,
        "groups": None if is_unset else groups,
        "multiplier": part(("{key}_scale_2",), (1,)),
        "divisor": part(("{key}_global_scale",), (1,)),
        "smoothing": part(("{module}.pre_quant_scale",), shape[-1:]),
    }


def _tile(
    codes: Stored, shape: tuple[int, ...], scales: Stored, named: list[Tile], kind: str
) -> Tile:
    """The shape of the scales says what shares one. Only a tile's size is left to the config."""
    *experts, rows, columns = shape
    for tile in (*named, (rows, columns), (1, columns), (rows, 1)):
        counts = (math.ceil(rows / tile[0]), math.ceil(columns / tile[1]))
        if scales.shape in ((*experts, *counts), (*[1] * len(experts), *counts)):
            return tile
    wanted = "each {} x {}, as its config says".format(*named[0]) if named else "all, or each row"
    raise InputError(
        f"{codes.file}: {codes.key} is not {kind} with a scale for {wanted}: its shape is "
        f"{list(shape)}, and that of {scales.key} {list(scales.shape)}"
    )


def _with_all_axes(scales: Stored, matrix: tuple[int, ...]) -> Stored:
    """A scale for the whole tensor, or for each expert or row, may be stored without the others."""
    shape = scales.shape
    if scales.elements == 1:
        shape = (1,) * len(matrix)
    elif len(shape) == 1:
        shape = (*shape, *[1] * (len(matrix) - 1))
    elif len(matrix) == 2 and shape[1::2] == (1, 1):  # Model Optimizer's tiles
        shape = shape[::2]
    return replace(scales, shape=shape)


def _integers(described: Quantisation) -> list[Numbers]:
    named = (group.weights for group in described.groups)
    return [weights for weights in named if weights and weights.type == "int"]


def _integer_name(bits: int, parts: dict[str, Any], described: Quantisation) -> str:
    rows, columns = tile = parts["tile"]
    scope = "group" if tile in described.tiles() else "row" if rows == 1 else "tensor"
    return IntegerFormat(bits, parts["zero_points"] is None, scope, columns).name


def _words(codes: int, bits: int) -> int:
    return math.ceil(codes * bits / WORD_BITS)
