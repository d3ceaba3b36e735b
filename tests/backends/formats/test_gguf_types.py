"""llama.cpp's types, held to its makers' decoders and to its own quantiser."""

import ctypes

import gguf
import pytest
import torch

from mpconsole.backends.formats import quantize
from mpconsole.backends.formats.gguf_blocks import cast_inputs, encode, pack
from mpconsole.backends.formats.gguf_grids import GGUF_GRIDS
from mpconsole.backends.model.feedback import Across, Along, Slab, round_with_feedback
from mpconsole.core.precision.formats import number_format, number_formats

every_type = pytest.mark.parametrize("dtype", GGUF_GRIDS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def kind(dtype):
    return gguf.GGMLQuantizationType[dtype.upper()]


def decoded(encoded, dtype):
    return torch.from_numpy(gguf.dequantize(encoded.numpy(), kind(dtype)))


def awkward_matrix():
    matrix = torch.randn(40, 512) * torch.randn(40, 512).mul(0.7).exp() * 0.02
    matrix[0], matrix[1], matrix[2, :256] = 0, 0.25, 1e-12
    matrix[3], matrix[4] = matrix[3].abs(), -matrix[4].abs()
    matrix[5, 7], matrix[6] = 300, matrix[6] * 1e-4
    return matrix


def covariance(size):
    vectors = torch.randn(2000, 8) @ torch.randn(8, size) + 0.3 * torch.randn(2000, size)
    return vectors.T @ vectors / len(vectors)


def test_the_listed_formats_have_grids_and_llama_cpps_own_sizes():
    listed = [each for each in number_formats() if each.gguf]
    assert [each.name for each in listed] == list(GGUF_GRIDS)
    for each in listed:
        block, size = gguf.GGML_QUANT_SIZES[kind(each.name)]
        assert (each.block, each.bits) == (block, 8 * size / block)


@every_type
def test_the_decoder_gives_our_values_bit_for_bit(dtype):
    matrix, grid = awkward_matrix(), GGUF_GRIDS[dtype]
    units = grid.units(matrix)
    scales = grid.best_scales(matrix.unflatten(1, (-1, grid.size)), torch.ones(grid.size), units)
    ours = (grid.codes(matrix, scales) * scales[..., :1] - scales[..., 1:]).flatten(1)
    assert torch.equal(decoded(encode(matrix, dtype), dtype), ours)
    rows = (ours - matrix).norm(dim=1) <= 3 * number_format(dtype).error * matrix.norm(dim=1) + 1e-3
    assert rows.all()


@every_type
def test_so_it_does_after_feedback_which_loses_far_less(dtype):
    matrix, grid = awkward_matrix(), GGUF_GRIDS[dtype]
    across, along = covariance(40), covariance(512)
    for weights in (matrix, matrix := torch.randn(40, 512)):
        units = grid.units(weights)
        slab = Slab(weights, Across(across), Along(along, grid), units)
        ((values, scales),) = round_with_feedback([slab], grid)
        assert torch.equal(decoded(pack(values, scales, units, dtype), dtype), values)
    errors = (matrix - own for own in (values, quantize(matrix, dtype)))
    ours, plain = ((error.T @ across @ error @ along).trace() for error in errors)
    assert ours < 0.1 * plain


@every_type
def test_the_listed_error_is_that_of_gaussian_values(dtype):
    values = torch.randn(256, 1024)
    error = (quantize(values, dtype) - values).std()
    assert error == pytest.approx(number_format(dtype).error, rel=0.03)


@every_type
def test_fitted_scales_lose_no_more_than_llama_cpps_own(dtype, llama_cpp):
    places = (folder / "libggml-base.so" for folder in (llama_cpp, llama_cpp.with_name("lib")))
    if not (library := next(filter(lambda file: file.exists(), places), None)):
        pytest.skip("this build of llama.cpp has no shared library")
    matrix, importance = torch.randn(64, 1024) * 0.02, torch.randn(1024).exp()
    ours = encode(matrix, dtype, importance)
    theirs = torch.empty_like(ours)
    source, to, weights = (
        ctypes.c_void_p(each.data_ptr()) for each in (matrix, theirs, importance)
    )
    sizes = map(ctypes.c_int64, (0, *matrix.shape))
    ctypes.CDLL(library).ggml_quantize_chunk(int(kind(dtype)), source, to, *sizes, weights)
    losses = [((decoded(each, dtype) - matrix) ** 2 * importance).sum() for each in (ours, theirs)]
    assert losses[0] <= 1.01 * losses[1]


def test_a_products_inputs_are_cast_as_to_q8_0():
    inputs, q8_0 = torch.randn(5, 64), kind("q8_0")
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(inputs.numpy(), q8_0), q8_0))
    assert torch.allclose(cast_inputs(inputs, 32), theirs, rtol=1e-3)
