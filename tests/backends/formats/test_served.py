"""The casts of recipes' formats, against compressed-tensors' own."""

import pytest
import torch

from mpconsole.backends.formats import quantize
from mpconsole.backends.formats.grids import packed_grid
from mpconsole.backends.formats.served import gridless_cast, served_inputs
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import convert
from mpconsole.core.precision.exports.recipe_formats import (
    Arguments,
    preset_dtypes,
    scheme_dtypes,
    vocabulary,
)
from mpconsole.core.precision.formats import number_format

library = pytest.importorskip("compressed_tensors.quantization")
from compressed_tensors.quantization import utils  # noqa: E402

INT8_ROWS = {"num_bits": 8, "strategy": "channel"}
SCHEMES = {
    **{
        name: library.preset_name_to_scheme(name, []).model_dump(mode="json")
        for name in vocabulary().presets
        if name != "UNQUANTIZED"
    },
    "int4 in groups of 16": {"weights": {"num_bits": 4, "group_size": 16}},
    "int4 by row": {"weights": {"num_bits": 4, "group_size": -1}},
    "asymmetric int4 by row": {"weights": {"num_bits": 4, "group_size": -1, "symmetric": False}},
    "asymmetric int3": {"weights": {"num_bits": 3, "group_size": 32, "symmetric": False}},
    "asymmetric int8": {"weights": {"group_size": 64, "symmetric": False}},
    "int8 tensors": {"weights": {}, "input_activations": {}},
    "static asymmetric inputs": {"weights": INT8_ROWS, "input_activations": {"symmetric": False}},
    "dynamic asymmetric inputs": {
        "weights": INT8_ROWS,
        "input_activations": {"symmetric": False, "strategy": "token", "dynamic": True},
    },
    "fp8 tensors alone": {"weights": {"type": "float"}},
}


def skewed(seed, rows=128, columns=256):
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(rows, columns, generator=generator) + 0.4
    return (values * torch.rand(rows, 1, generator=generator)).bfloat16().float()


def theirs(values, fields, observed=None, dtype=torch.float32):
    """`observed` sets the scales, which are worked out in `dtype`."""
    arguments = library.QuantizationArgs(**fields)
    observed = (values if observed is None else observed).to(dtype)
    whole, by_row = None, arguments.strategy in ("channel", "token")
    if arguments.strategy == "tensor_group":
        whole = utils.generate_gparam(*observed.aminmax())
    if arguments.strategy == "block":
        shared = observed.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).transpose(1, 2).flatten(2)
    elif arguments.strategy == "tensor":
        shared = observed.flatten()
    else:
        shared = observed.unflatten(1, (1, -1) if by_row else (-1, arguments.group_size))
    scale, zero = utils.calculate_qparams(shared.amin(-1), shared.amax(-1), arguments, whole)
    return library.fake_quantize(values, scale.float(), zero, arguments, global_scale=whole)


def our_weights(matrix, dtype, modules=1, largest=None):
    largest = largest or matrix.abs().amax().item()
    if cast := gridless_cast(matrix, dtype, modules, lambda: largest):
        return torch.cat([cast(matrix[rows], rows) for rows in (slice(0, 40), slice(40, None))])
    grid = packed_grid(dtype, matrix.shape[1], largest)
    return grid.cast(matrix).values(grid.size)


def dtypes_of(scheme):
    sides = (scheme.get(side) for side in ("weights", "input_activations"))
    return scheme_dtypes(*(None if s is None else convert(s, Arguments, "") for s in sides))


def assert_same(ours, expected, original):
    """A tie may fall otherwise where a scale's last bit differs."""
    assert torch.isclose(ours, expected, rtol=1e-5, atol=0).float().mean() > 0.998
    ratio = (ours - original).norm() / (expected - original).norm()
    assert ratio.item() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("name", SCHEMES)
def test_weights_are_cast_as_compressed_tensors_casts_them(name):
    matrix, fields = skewed(0), SCHEMES[name]["weights"]
    dtype = dtypes_of(SCHEMES[name])[0]
    if dtype.startswith("int"):
        assert torch.equal(our_weights(matrix, dtype), theirs(matrix, fields, dtype=torch.bfloat16))
        assert torch.equal(quantize(matrix, dtype), our_weights(matrix, dtype))
    else:
        assert_same(our_weights(matrix, dtype), theirs(matrix, fields), matrix)


@pytest.mark.parametrize(
    "name", [name for name, each in SCHEMES.items() if each.get("input_activations") is not None]
)
def test_inputs_are_cast_as_compressed_tensors_casts_them(name):
    inputs, fields = skewed(1), SCHEMES[name]["input_activations"]
    dtype = dtypes_of(SCHEMES[name])[1]
    calibration = 0.7 * skewed(2)  # so that a static scale clips
    extremes = calibration.amin().item(), calibration.amax().item()
    if dtype == "nvfp4":  # its fixed scale has an octave of headroom
        extremes = 0.0, inputs.abs().amax().item() / 2
    is_static = not fields.get("dynamic")
    expected = theirs(inputs, fields, calibration if is_static else None)
    assert_same(served_inputs(inputs, dtype, extremes), expected, inputs)


@pytest.mark.parametrize("name", vocabulary().presets)
def test_each_preset_has_the_formats_of_compressed_tensors_own(name):
    scheme = library.preset_name_to_scheme(name, []).model_dump(mode="json")
    assert preset_dtypes(name.lower()) == dtypes_of(scheme)


def test_fp8_parts_of_a_merged_module_are_rounded_twice():
    matrix, fields = skewed(0), {"type": "float"}
    matrix[:64] *= 0.3
    apart = torch.cat([theirs(part, fields) for part in matrix.chunk(2)])
    ours = our_weights(matrix, "fp8_rescaled", modules=2)
    assert_same(ours, theirs(apart, fields, observed=matrix), matrix)
    once = our_weights(matrix, "fp8_tensor")
    assert (ours - matrix)[:64].norm() > 1.2 * (once - matrix)[:64].norm()


def test_int8_parts_of_a_merged_module_keep_their_own_scales():
    matrix = skewed(0)
    ours = our_weights(matrix, "int8_tensor", largest=100.0)
    assert torch.equal(ours, theirs(matrix, {}, dtype=torch.bfloat16))


@pytest.mark.parametrize("name", ["int4_asym", "int8_asym_row", "int8_tensor", "int3_g7"])
def test_integers_keep_zeros_and_take_a_ragged_shape(name):
    assert torch.equal(quantize(torch.zeros(3, 37), name), torch.zeros(3, 37))
    values = skewed(0, 6, 37).view(2, 3, 37)
    assert (quantize(values, name) - values).norm() < 0.25 * values.norm()


def test_an_integer_format_is_known_by_its_name():
    asymmetric = number_format("INT4_ASYM_g128")
    assert (asymmetric.name, asymmetric.block, asymmetric.bits) == ("int4_asym", 128, 4 + 20 / 128)
    for name in ("int9", "int4_g0", "int4_row_asym"):
        with pytest.raises(InputError, match="unknown dtype"):
            number_format(name)
    with pytest.raises(InputError, match="int4_asym can be measured, but not rounded"):
        packed_grid("int4_asym", 128)
