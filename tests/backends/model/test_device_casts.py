"""What a toolchain does beyond its config: its own casts, routers, the KV cache and a tied head."""

import copy
from statistics import fmean

import pytest
import torch
import transformers
from msgspec.structs import replace

from mpconsole.backends.formats import matmul, quantize
from mpconsole.backends.formats.casts import nvfp4_tiles
from mpconsole.backends.model.worker import Emulator
from mpconsole.core.measure.protocol import Measure, Score
from mpconsole.core.precision.targets import load_target
from support import tiny_models
from support.plain_models import assert_agrees, plain_network
from support.rounding import HIGH, TinyRounding

LOW, HEAD = "accurate:w=bfp4", "lm_head.weight"
ON_DEVICE = {"device_casts": ("bfloat4_b",)}


def test_a_device_that_casts_bfp4_loses_far_more(emulator, tiny):
    host = tiny("llama")
    device, low = replace(host, **ON_DEVICE), dict.fromkeys(emulator.model(host).matrices, LOW)
    on_host, on_device = (emulator.handle(Measure(setup, low)) for setup in (host, device))
    assert fmean(on_device.kl) > 2 * fmean(on_host.kl)

    network = plain_network(host, "causal")
    rounded = copy.deepcopy(network)
    for values in (rounded.get_parameter(name).data.T for name in low):
        values.copy_(quantize(values, "bfp4", on="device"))
    assert_agrees(on_device, network, rounded, emulator.splits(host).measured)

    scores = [emulator.handle(Score(setup, HIGH, LOW)).scores for setup in (host, device)]
    assert sum(scores[1].values()) > 2 * sum(scores[0].values())


@pytest.mark.parametrize("reorders_heads", [False, True])
def test_rounded_weights_pass_through_the_devices_cast(tmp_path, reorders_heads):
    tiny = TinyRounding(tmp_path, num_hidden_layers=1)
    folder = tiny.round(reorders_heads=reorders_heads).folder
    on_host = tiny.kl(folder)
    tiny.setup = replace(tiny.setup, **ON_DEVICE)
    assert tiny.kl(folder) == on_host < tiny.kl() / 2


@pytest.mark.parametrize(("math", "apart"), [("HiFi2+fp32", 0), ("HiFi2+l1acc", 0.01)])
def test_a_models_matmuls_are_the_public_one_but_for_the_noise(emulator, tiny, math, apart):
    setup, label = replace(tiny("llama"), **ON_DEVICE), f"{math}:w=bfp4:a=bfp4"
    model, seen = emulator.model(setup), []
    with model.wired(tap=lambda matrix, _, *operands: seen.append((matrix, *operands[:2]))):
        emulator.handle(Measure(setup, dict.fromkeys(model.matrices, label)))
    for matrix, inputs, outputs in seen[-7:]:
        original = model.network.get_parameter(matrix.weight.name).read()
        expected = matmul(inputs, original.T, label, on="device")
        assert (outputs - expected).norm() <= apart * expected.norm()


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_routers_are_cast_when_asked(emulator, tiny, kind):
    setup = tiny(kind)
    emulator.handle(Measure(setup, {}))  # so that layers' outputs are kept
    measurement = emulator.handle(Measure(setup, {}, routers=LOW))
    network = plain_network(setup, "causal")
    rounded = copy.deepcopy(network)
    for name, parameter in rounded.named_parameters():
        if name.endswith((".gate.weight", ".router.weight")):
            parameter.data.T.copy_(quantize(parameter.T, "bfp4"))
    assert_agrees(measurement, network, rounded, emulator.splits(setup).measured)
    assert fmean(emulator.handle(Measure(setup, {}, routers="LoFi")).kl) > 0
    assert fmean(emulator.handle(Measure(setup, {})).kl) == 0


class CastingCache(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        keys, values = (quantize(states, "bfp4", on="device") for states in (keys, values))
        return super().update(keys, values, *args, **kwargs)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss"])
def test_the_kv_cache_is_cast(emulator, tiny, kind):
    plain = tiny(kind)
    setup = replace(plain, kv_cache="bfloat4_b")
    measurement = emulator.handle(Measure(setup, {}))
    network = plain_network(setup, "causal")

    def cached(tokens, **options):
        return network(tokens, past_key_values=CastingCache(), use_cache=True, **options)

    assert_agrees(measurement, network, cached, emulator.splits(setup).measured)
    assert measurement.notes == ()
    late = {list(emulator.model(setup).matrices)[-2]: LOW}
    assert emulator.handle(Measure(setup, late)) == Emulator().handle(Measure(setup, late))
    assert fmean(emulator.handle(Measure(plain, {})).kl) == 0


def test_a_model_with_no_kv_cache_says_so(emulator, tiny, tmp_path):
    recurrent = tiny_models.save_model(tmp_path, "mamba", tiny_models.DECODER)
    for setup in (tiny("bert"), replace(tiny("llama"), model=str(recurrent))):
        measurement = emulator.handle(Measure(replace(setup, kv_cache="bfloat8_b"), {}))
        (note,) = measurement.notes
        assert "has no KV cache" in note
        assert fmean(measurement.kl) == 0


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_untied_heads_score_predicts_its_kl(emulator, tiny, kind):
    tied = replace(tiny(kind), windows=32, score_windows=32)
    setup = replace(tied, unties_head=True)
    scores = emulator.handle(Score(setup, HIGH, LOW)).scores
    assert scores.keys() - emulator.handle(Score(tied, HIGH, LOW)).scores.keys() == {HEAD}
    model = emulator.model(setup)
    embedding = model.network.get_input_embeddings().weight.read()
    measured = fmean(emulator.handle(Measure(setup, {HEAD: LOW})).kl)
    assert 2 / 3 < scores[HEAD] * model.inventory.tied_head.elements / measured < 3 / 2
    assert torch.equal(model.network.get_input_embeddings().weight.read(), embedding)


def test_a_checkpoint_with_a_lowered_tied_head_is_what_was_measured(tmp_path):
    tiny = TinyRounding(tmp_path, num_hidden_layers=1)
    tiny.setup, tiny.names = replace(tiny.setup, unties_head=True), (*tiny.names, HEAD)
    rounding = tiny.round()
    assert HEAD in rounding.scores
    assert tiny.model.inventory.tied_head not in tiny.store
    low = dict.fromkeys(tiny.names, LOW)
    measurement = tiny.emulator.handle(Measure(tiny.setup, low, rounded=rounding.folder))

    written = replace(tiny.setup, model=tiny.write(tiny.names, tmp_path / "out").folder)
    network, rounded = plain_network(tiny.setup, "causal"), plain_network(written, "causal")
    assert torch.equal(rounded.lm_head.weight, network.lm_head.weight)
    rounded.lm_head.weight = torch.nn.Parameter(quantize(rounded.lm_head.weight.T, "bfp4").T)
    assert_agrees(measurement, network, rounded, tiny.emulator.splits(tiny.setup).measured)


def test_a_large_value_coarsens_its_whole_nvfp4_tile_and_no_other():
    matrix = torch.full((32, 32), 0.125)
    matrix[0, 0] = 6
    expected = matrix.clone()
    expected[:16, :16] = 0  # under half of the smallest step, at a scale of 1
    expected[0, 0] = 6
    torch.testing.assert_close(nvfp4_tiles(matrix), expected, atol=0.005, rtol=0)


def test_bionemos_nvfp4_weights_are_cast_in_tiles(emulator, tiny):
    setup = tiny("llama").for_target(load_target("bionemo"))
    low = dict.fromkeys(emulator.model(setup).matrices, "accurate:w=nvfp4")
    network = plain_network(setup, "causal")
    rounded = copy.deepcopy(network)
    for values in (rounded.get_parameter(name).data for name in low):
        values.copy_(nvfp4_tiles(values.T).T)  # tiles are the same either way
    measured = emulator.handle(Measure(setup, low))
    assert_agrees(measured, network, rounded, emulator.splits(setup).measured)
