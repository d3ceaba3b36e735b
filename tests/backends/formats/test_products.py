import pytest
import torch

from mpconsole.backends.formats import quantize
from mpconsole.backends.formats.products import cast_weights, multiply
from mpconsole.core.precision.formats import Precision


def product(inputs, matrix, label):
    return multiply(inputs, matrix, Precision.parse(label))


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape) + shape[0]))


FULL = 2 - 2**-7  # all seven of bfloat16's fraction bits are set
X_HIGH, W_HIGH = 2 - 2**-6, 2 - 2**-4


@pytest.mark.parametrize(
    ("fidelity", "expected"),
    [
        ("LoFi", X_HIGH * W_HIGH),
        ("HiFi2", X_HIGH * FULL),
        ("HiFi3", X_HIGH * FULL + (FULL - X_HIGH) * W_HIGH),
        ("HiFi4", FULL * FULL),
    ],
)
def test_each_fidelity_adds_its_phases(fidelity, expected):
    got = product(torch.tensor([[FULL]]), torch.tensor([[-FULL]]), f"{fidelity}+fp32")
    assert got.item() == -expected


def test_bfp4_weights_lose_nothing_at_lofi():
    inputs, matrix = noise(8, 64), quantize(noise(16, 64), "bfp4")
    assert torch.equal(product(inputs, matrix, "LoFi+fp32"), product(inputs, matrix, "HiFi2+fp32"))


def test_bf16_sums_drop_small_terms_between_tiles():
    inputs = torch.zeros(1, 128)
    inputs[0, ::32] = torch.tensor([256.0, 0.5, 0.5, 0.5])
    assert product(inputs, torch.ones(1, 128), "HiFi4").item() == 256
    assert product(inputs, torch.ones(1, 128), "HiFi4+fp32").item() == 257.5


@pytest.mark.parametrize("dtype", ["bfp8", "fp8_row", "nvfp4"])
def test_activations_are_cast_along_their_features(dtype):
    inputs, matrix = noise(8, 64), noise(16, 64)
    expected = quantize(inputs, dtype) @ matrix.T
    torch.testing.assert_close(product(inputs, matrix, f"accurate:a={dtype}"), expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_large_product_keeps_float32(transposed):
    inputs, matrix = noise(512, 256), noise(256, 512).T if transposed else noise(512, 256).flip(0)
    expected = (inputs.double() @ matrix.double().T).float()
    torch.testing.assert_close(multiply(inputs, matrix), expected, atol=2e-4, rtol=0)


def test_each_expert_has_its_own_scale():
    small = noise(16, 32)
    cast = cast_weights(torch.stack([small, small * 1e6]), "fp8_tensor", "input")
    assert torch.equal(cast[0], quantize(small, "fp8_tensor"))
