import numpy as np
import pytest
import torch

from mpconsole.backends.formats import quantize
from mpconsole.core.errors import InputError
from mpconsole.core.precision.formats import number_format
from support.recordings import from_bits

GOLDEN = ["normal", "outliers", "ties", "wide_range", "sparse", "ragged"]
POWER_OF_TWO = ["bfp_bf8", "bfp_bf4", "mxfp8", "mxfp4"]
FORMATS = [*POWER_OF_TWO, "fp32", "bf16", "fp8_tensor", "fp8_row", "fp8_block", "nvfp4"]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["bfp_bf8", "bfp_bf4"])
@pytest.mark.parametrize("case", GOLDEN)
def test_block_floats_equal_ttnn(cases, case, name, dtype):
    golden = np.load(cases / "bfp-golden.npz")
    rounded = quantize(torch.from_numpy(golden[f"{case}.input"]).to(dtype), name)
    assert rounded.float().numpy().tobytes() == golden[f"{case}.{name}"].tobytes()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("on", ["host", "device"])
@pytest.mark.parametrize("name", ["bfp8", "bfp4"])
@pytest.mark.parametrize("case", ["gauss", "heavy", "edges", "grid4", "grid8"])
def test_both_casts_equal_the_simulators_bit_for_bit(cases, case, name, on, dtype):
    recorded = np.load(cases / "tt-device-cast.npz")
    rounded = quantize(from_bits(recorded[f"{case}_in"]).to(dtype), name, on=on)
    expected = from_bits(recorded[f"{case}_{on}_{name}"]).to(dtype)
    assert torch.equal(rounded.view(torch.int16), expected.view(torch.int16))


@pytest.mark.parametrize("name", FORMATS)
def test_the_device_keeps_what_the_host_has_cast(name):
    tensor = normal(24, 37)
    on_grid = quantize(tensor, name)
    is_block_float = name.startswith("bfp")
    assert torch.equal(quantize(tensor, name, on="device"), on_grid) != is_block_float
    if is_block_float:
        assert torch.equal(quantize(on_grid, name, on="device"), on_grid)


def test_an_unknown_place_to_cast_is_named():
    with pytest.raises(InputError, match="unknown place to cast 'card'"):
        quantize(normal(16), "bfp8", on="card")


def test_block_floats_take_bfloat16_input():
    # 2.501 would round up to 3, but as a bfloat16 it is 2.5, a tie.
    assert quantize(torch.tensor([4.0, 2.501]), "bfp4").tolist() == [4.0, 2.0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(), (0, 16), (4, 0), (5,), (3, 37), (2, 130, 33)])
@pytest.mark.parametrize("name", FORMATS)
def test_any_shape_and_dtype_comes_back_near_and_apart(name, shape, dtype):
    tensor = normal(*shape).to(dtype)
    before = tensor.clone()
    rounded = quantize(tensor, name)
    assert (rounded.shape, rounded.dtype) == (tensor.shape, dtype)
    assert (rounded - tensor).float().norm() <= 0.26 * tensor.float().norm()
    rounded.zero_()
    assert torch.equal(tensor, before)


@pytest.mark.parametrize("name", FORMATS)
def test_zeros_stay_zeros(name):
    assert torch.equal(quantize(torch.zeros(4, 32), name), torch.zeros(4, 32))


@pytest.mark.parametrize("name", FORMATS)
def test_strides_do_not_matter(name):
    transposed = normal(48, 64).T
    assert torch.equal(quantize(transposed, name), quantize(transposed.contiguous(), name))


@pytest.mark.parametrize("name", POWER_OF_TWO)
def test_a_second_cast_changes_nothing(name):
    once = quantize(normal(64, 96), name)
    assert torch.equal(quantize(once, name), once)


def test_bad_input_is_named():
    with pytest.raises(InputError, match="bfp5"):
        quantize(normal(4), "bfp5")
    with pytest.raises(InputError, match="floating-point"):
        quantize(torch.arange(4), "bfp4")


@pytest.mark.parametrize("name", ["int4", "int4_g64", "int4_g32"])
def test_int4_is_compressed_tensors_own(name):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.quantization.utils import calculate_qparams

    values, size = torch.randn(64, 256).bfloat16(), number_format(name).block
    scheme = library.QuantizationArgs(num_bits=4, strategy="group", group_size=size)
    blocks = values.unflatten(1, (-1, size))
    scale, zero = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme)
    expected = library.fake_quantize(values.float(), scale.float(), zero, scheme)
    assert torch.equal(quantize(values.float(), name), expected)
