"""The statistical model of the sums, against the stepwise one and the simulator's recordings."""

import pytest
import torch

from mpconsole.backends.formats import blocks, noise, products, quantize, statistical
from mpconsole.core.precision.formats import FIDELITIES, Precision
from support.recordings import recorded_matmuls

DEVICE = Precision.parse("HiFi2+l1acc:w=bfp8")


def operands(precision, tokens, inputs, outputs):
    """Rows of very different sizes, on both sides."""
    generator = torch.Generator().manual_seed(1)

    def rows(count, alike):
        sizes = torch.rand(count // alike, 1, generator=generator).mul(4).exp2()
        return torch.randn(count, inputs, generator=generator) * sizes.repeat_interleave(alike, 0)

    matrix = products.cast_weights(rows(outputs, 16), precision.weights, "output").contiguous()
    return quantize(rows(tokens, 1), precision.activations), matrix


def modelled(inputs, matrix, precision, seed=0):
    seeds = seed + 5000 * torch.arange(len(inputs), device=inputs.device)
    return statistical.multiply(inputs, matrix, precision, "host", seeds)


def bias_and_scatter(got, exact):
    """The slope of the error against the exact products, and the size of what that leaves."""
    bias = ((got - exact) * exact).sum() / exact.square().sum()
    return bias.item(), ((got - (1 + bias) * exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("inputs", [72, 576, 4096])
@pytest.mark.parametrize("dtypes", ["", ":w=bfp8", ":w=bfp4", ":w=bfp8:a=bfp8", ":a=bfp4"])
@pytest.mark.parametrize("flag", ["", "+l1acc"])
@pytest.mark.parametrize("fidelity", FIDELITIES)
def test_bias_and_scatter_are_the_stepwise_models(fidelity, flag, dtypes, inputs):
    precision = Precision.parse(fidelity + flag + dtypes)
    x, w = operands(precision, 64, inputs, 128)
    # So that the largest rows do not decide alone.
    sizes = x.norm(dim=1, keepdim=True) * w.norm(dim=1)
    exact = x @ w.T / sizes
    bias, scatter = bias_and_scatter(modelled(x, w, precision) / sizes, exact)
    its_bias, its_scatter = bias_and_scatter(products.multiply(x, w, precision) / sizes, exact)
    assert scatter == pytest.approx(its_scatter, rel=0.15)
    assert bias == pytest.approx(its_bias, abs=0.1 * its_scatter)


@pytest.mark.parametrize(
    "case", [case for case in recorded_matmuls() if not case.precision.fp32], ids=str
)
def test_the_error_is_the_size_of_the_simulators(case, monkeypatch):
    monkeypatch.setattr(statistical, "error_terms", statistical.error_terms.__wrapped__)
    monkeypatch.setattr(statistical, "K_BLOCK", case.k_block)
    x = quantize(case.x.float(), case.precision.activations)
    w = quantize(case.w.float(), case.precision.weights)
    got = case.modelled()
    gaussian, heavy_tailed = case.modelled_over_recorded().tolist()
    assert gaussian == pytest.approx(1, abs=0.2 if case.k >= 256 else 0.25)
    # Where a few terms make up a sum, the others' low phases add less than the model takes them to.
    assert 0.8 < heavy_tailed < 1.8
    bias, _ = bias_and_scatter(got[0], x[0] @ w[0])
    its_bias, its_scatter = bias_and_scatter(case.y[0], x[0] @ w[0])
    assert bias == pytest.approx(its_bias, abs=0.3 * its_scatter)


@pytest.mark.parametrize("table", [1 << 18, 32], ids=["one run", "wider than the table"])
def test_noise_depends_on_the_seeds_and_not_on_how_the_work_is_cut(monkeypatch, table):
    monkeypatch.setattr(noise, "_TABLE_LENGTH", table)
    monkeypatch.setattr(noise, "_table", noise._table.__wrapped__)
    x, w = operands(DEVICE, 24, 64, 80)
    whole = modelled(x, w, DEVICE)
    monkeypatch.setattr(blocks, "_CACHED_ELEMENTS", 200)
    part = modelled(x[5:], w[16:], DEVICE, seed=5 * 5000 + 16)
    torch.testing.assert_close(part, whole[5:, 16:], atol=1e-3, rtol=1e-5)
    assert not torch.allclose(modelled(x, w, DEVICE, seed=1), whole, atol=1e-3, rtol=1e-5)


def test_zeros_get_no_noise():
    x, w = operands(DEVICE, 4, 64, 32)
    x[1], w[7] = 0, 0
    got = modelled(x, w, DEVICE)
    assert not got[1].any()
    assert not got[:, 7].any()
    assert modelled(x[:0], w, DEVICE).shape == (0, 32)


def test_it_stays_on_its_operands_device():
    x, w = (each.to("meta") for each in operands(DEVICE, 4, 64, 32))
    assert modelled(x, w, DEVICE).device.type == "meta"


@pytest.mark.parametrize("label", ["HiFi2+l1acc:w=bfp8", "LoFi:w=bfp4:a=bfp8", "HiFi3:w=bf16"])
def test_a_host_without_bfloat16_gets_the_same_products_but_for_a_few_ties(monkeypatch, label):
    precision, got = Precision.parse(label), []
    x, w = operands(precision, 64, 256, 128)
    for has_it in (True, False):
        monkeypatch.setattr(products, "has_bfloat16", lambda _, has_it=has_it: has_it)
        got.append(modelled(x, w, precision))
    error = got[1] - products.summed_phases(x, w, precision)
    assert (got[0] - got[1]).norm() < 0.5 * error.norm()


def test_formats_that_bfloat16_cannot_hold_are_multiplied_in_float32(monkeypatch):
    monkeypatch.setattr(products, "has_bfloat16", lambda _: True)
    labels = "HiFi2:w=bfp8", "HiFi2:w=nvfp4", "HiFi2:w=bfp8:a=fp8_row"
    dtypes = [statistical.operand_dtype(Precision.parse(each), "cpu") for each in labels]
    assert dtypes == [torch.bfloat16, torch.float32, torch.float32]
