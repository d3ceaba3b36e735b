import pytest
import torch

from mpconsole.backends.formats import matmul, products, quantize
from mpconsole.backends.formats.products import multiply
from mpconsole.core.errors import InputError
from mpconsole.core.precision.formats import Precision
from support.recordings import recorded_matmuls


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


@pytest.mark.parametrize("case", recorded_matmuls(), ids=str)
def test_the_error_is_the_size_of_the_simulators(case):
    ours = case.errors(case.emulated(k_block=case.k_block))
    if case.k >= 256 and not case.precision.fp32:
        assert ours == pytest.approx(case.errors(case.y), rel=0.15)
    else:  # few roundings, so the products themselves agree, to within bf16's precision
        assert max(case.errors(case.emulated(), against=case.y)) < 2**-8


def test_l1acc_adds_up_blocks_of_64_unless_told():
    inputs = torch.zeros(1, 256)
    inputs[0, [0, 64, 96, 128, 160]] = torch.tensor([256.0, 0.75, 0.75, 0.75, 0.75])
    ones = torch.ones(256, 1)
    # A step is 2 from 256 on, so 0.75 is lost and 1.5 is not.
    assert matmul(inputs, ones, "HiFi4").item() == 256
    assert matmul(inputs, ones, "HiFi4+l1acc").item() == 260
    assert matmul(inputs, ones, "HiFi4+l1acc", k_block=32).item() == 256
    assert matmul(inputs, ones, "HiFi4+l1acc", k_block=128).item() == 256


@pytest.mark.parametrize("label", ["HiFi2+l1acc:w=bfp8", "HiFi4"])
def test_patches_and_a_ragged_end_change_nothing(monkeypatch, label):
    # Small whole numbers, whose sums of 16 are exact in any order.
    x, w = noise(37, 200).mul(20).round(), noise(200, 48).mul(20).round()
    padded = matmul(torch.cat([x, torch.zeros(37, 56)], 1), torch.cat([w, w[:56]]), label)
    monkeypatch.setattr(products, "_PATCH_SUMS", 160)
    monkeypatch.setattr(products, "_PATCH_TOKENS", 16)
    assert torch.equal(matmul(x, w, label), padded)


@pytest.mark.parametrize("on", ["host", "device"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_matmul_casts_both_operands(on, dtype):
    x, w = noise(8, 64).to(dtype), noise(64, 32).to(dtype)
    label, inputs = "accurate:w=bfp4:a=bfp8", quantize(x, "bfp8", on).float()
    torch.testing.assert_close(matmul(x, w, label, on=on), inputs @ quantize(w, "bfp4", on).float())
    torch.testing.assert_close(
        matmul(x, w, label, on=on, block_axis="input"), inputs @ quantize(w.T, "bfp4", on).T.float()
    )


@pytest.mark.parametrize("shape", [(0, 32, 16), (4, 0, 16), (4, 32, 0)])
def test_matmul_of_nothing(shape):
    tokens, inputs, outputs = shape
    got = matmul(torch.ones(tokens, inputs), torch.ones(inputs, outputs), "LoFi+l1acc:w=bfp8")
    assert torch.equal(got, torch.zeros(tokens, outputs))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": torch.ones(16, 32)}, r"cannot multiply \[4, 32\] by \[16, 32\]"),
        ({"x": torch.ones(32)}, r"give \[tokens, in\]"),
        ({"x": torch.ones(4, 32, dtype=torch.int32)}, "floating-point"),
        ({"precision": "HiFi5"}, "unknown fidelity"),
        ({"k_block": 48}, "multiple of 32"),
        ({"block_axis": "rows"}, "unknown block axis"),
        ({"on": "card"}, "unknown place to cast"),
    ],
)
def test_matmul_names_bad_input(changes, message):
    given = {"x": torch.ones(4, 32), "w": torch.ones(32, 16), "precision": "LoFi"}
    with pytest.raises(InputError, match=message):
        matmul(**given | changes)


@pytest.mark.parametrize("dtype", ["bfp8", "fp8_row", "nvfp4"])
def test_activations_are_cast_along_their_features(dtype):
    inputs, matrix = noise(8, 64), noise(16, 64)
    expected = quantize(inputs, dtype) @ matrix.T
    torch.testing.assert_close(product(inputs, matrix, f"accurate:a={dtype}"), expected)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("onednn", [False, torch.backends.mkldnn.is_available()])
def test_a_large_product_keeps_float32(monkeypatch, onednn, transposed):
    monkeypatch.setattr(products, "_USES_ONEDNN", onednn)
    inputs, matrix = noise(512, 256), noise(256, 512).T if transposed else noise(512, 256).flip(0)
    expected = (inputs.double() @ matrix.double().T).float()
    torch.testing.assert_close(multiply(inputs, matrix), expected, atol=2e-4, rtol=0)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="it needs oneDNN")
def test_onednn_is_never_handed_a_matrix_with_gaps(monkeypatch):
    monkeypatch.setattr(products, "_USES_ONEDNN", True)
    linear, given = torch.ops.mkldnn._linear_pointwise, []
    monkeypatch.setattr(
        torch.ops.mkldnn, "_linear_pointwise", lambda *args: given.append(args[1]) or linear(*args)
    )
    inputs, part = noise(512, 256), noise(256, 512).T[128:384]
    torch.testing.assert_close(multiply(inputs, part), inputs @ part.T, atol=2e-4, rtol=0)
    assert [matrix.is_contiguous() for matrix in given] == [True]


@pytest.mark.parametrize("allowed", [True, False])
def test_matmul_runs_without_tf32_and_leaves_the_setting_as_it_was(monkeypatch, allowed):
    cublas, seen = torch.backends.cuda.matmul, []
    setting = "fp32_precision" if hasattr(cublas, "fp32_precision") else "allow_tf32"
    monkeypatch.setattr(products, "multiply", lambda *_: seen.append(getattr(cublas, setting)))
    cublas.allow_tf32 = allowed
    try:
        matmul(noise(4, 32), noise(32, 16), "HiFi4+fp32")
        assert cublas.allow_tf32 == allowed
    finally:
        cublas.allow_tf32 = False
    assert seen in (["ieee"], [False])
