import copy
import math
from itertools import pairwise
from statistics import fmean

import numpy
import pytest
import torch
from msgspec.structs import replace

from mpconsole.backends.formats import quantize
from mpconsole.backends.model import comparing, matrices
from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.backends.model.worker import Emulator
from mpconsole.core.errors import InputError, RunError
from mpconsole.core.files import cache
from mpconsole.core.measure.protocol import Measure, MeasureAll
from mpconsole.core.precision.formats import Precision
from mpconsole.core.streams.parser import parse_file
from support import tiny_models
from support.plain_models import assert_agrees, plain_network, values_of
from support.versions import older

KINDS = ["llama", "gpt2", "mixtral", "gpt_oss", "bert", "esm"]
HIGH, LOW = "accurate:w=bfp8", "accurate:w=bfp4"


def everything(emulator, setup, label):
    return dict.fromkeys(emulator.model(setup).matrices, label)


@pytest.mark.parametrize("axis", ["output", "input"])
@pytest.mark.parametrize("kind", KINDS)
def test_equals_plain_transformers_with_rounded_weights(emulator, tiny, kind, axis):
    setup = replace(tiny(kind), block_axis=axis)
    measurement = emulator.handle(Measure(setup, everything(emulator, setup, LOW)))

    inventory = emulator.model(setup).inventory
    network = plain_network(setup, inventory.task)
    rounded = copy.deepcopy(network)
    for weight in inventory.weights:
        values = rounded.get_parameter(weight.name).data
        outputs_last = kind == "gpt2" or (kind == "gpt_oss" and values.ndim == 3)
        blocks_last = values if outputs_last == (axis == "output") else values.mT
        blocks_last.copy_(quantize(blocks_last, "bfp_bf4"))
    assert_agrees(measurement, network, rounded, emulator.splits(setup).measured)


def test_a_tied_head_is_rounded_without_its_embedding(emulator, tiny):
    setup = tiny("llama")
    measurement = emulator.handle(Measure(setup, {"lm_head.weight": LOW}))
    network = plain_network(setup, "causal")
    rounded = copy.deepcopy(network)
    rounded.lm_head.weight = torch.nn.Parameter(quantize(network.lm_head.weight.T, "bfp4").T)
    assert_agrees(measurement, network, rounded, emulator.splits(setup).measured)


def test_a_tie_is_no_agreement_and_top5_looks_in_the_reference():
    expected = torch.tensor([[4.0, 3, 2, 1, 5, 0, -1]]).expand(3, -1)
    tied, far, sixth = [9.0, 0, 0, 0, 9, 0, 0], [1.0, 1, 1, 9, 0, 1, 1], [0.0, 0, 0, 0, 8, 9, 0]
    figures = comparing._compare(
        [torch.tensor([tied, far, sixth])], expected, torch.full([len(expected)], -1)
    )[0]
    assert figures[:, :2].tolist() == [[0, 1], [0, 1], [0, 0]]


def test_logits_are_capped_as_the_model_does_it(emulator, tiny, tmp_path):
    settings = tiny_models.DECODER | {"head_dim": 8, "final_logit_softcapping": 1.0}
    setup = replace(tiny("llama"), model=str(tiny_models.save_model(tmp_path, "gemma2", settings)))
    model, (batch,) = emulator.model(setup), emulator.splits(setup).measured[:8].batches()
    (logits,) = model.logits([model.run(batch, model.stages)])
    expected = plain_network(setup, "causal")(batch.tokens).logits[batch.scored]
    assert logits.abs().max() <= 1
    torch.testing.assert_close(logits, expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_unrounded_is_perfect_again_after_a_trial(emulator, tiny, kind):
    setup = tiny(kind)
    emulator.handle(Measure(setup, everything(emulator, setup, "LoFi:w=bfp4:a=bfp8")))
    measurement = emulator.handle(Measure(setup, {}))
    assert (min(measurement.top1), fmean(measurement.kl)) == (100, 0)


@pytest.mark.parametrize("kind", KINDS)
def test_skipping_layers_changes_nothing(emulator, tiny, kind):
    setup = tiny(kind)
    model = emulator.model(setup)
    high = everything(emulator, setup, HIGH)
    last = [w.name for w in model.inventory.weights if w.layer == len(model.layers) - 1]
    changed = high | dict.fromkeys(last, LOW)
    emulator.handle(Measure(setup, high))
    ran = set()
    with model.wired(tap=lambda matrix, *_: ran.add(matrix.weight.layer)):
        warm = emulator.handle(Measure(setup, changed))
    assert ran - {None} == {len(model.layers) - 1}
    assert warm == Emulator().handle(Measure(setup, changed))

    # A change of arithmetic alone, in the first layer, is a change too.
    changed[model.inventory.weights[0].name] = "LoFi:w=bfp8"
    again = emulator.handle(Measure(setup, changed))
    assert again == Emulator().handle(Measure(setup, changed)) != warm


def test_kept_outputs_stay_within_their_bound(emulator, tiny, monkeypatch):
    setup = tiny("llama", num_hidden_layers=6)
    monkeypatch.setattr("mpconsole.backends.model.blocks.kept_cuts", lambda *_: 3)
    high = everything(emulator, setup, HIGH)
    emulator.handle(Measure(setup, high))
    ran = set()
    with emulator.model(setup).wired(tap=lambda matrix, *_: ran.add(matrix.weight.layer)):
        emulator.handle(Measure(setup, high | {"model.layers.4.mlp.up_proj.weight": LOW}))
    assert ran == {3, 4, 5}


def test_a_later_chunk_also_starts_from_the_last_trials_layers(emulator, tiny):
    setup = tiny("llama", num_hidden_layers=4)
    high, ran = everything(emulator, setup, HIGH), set()
    emulator.handle(Measure(setup, high, stop=2 * setup.windows))
    changed = high | {"model.layers.3.mlp.up_proj.weight": LOW}
    request = Measure(setup, changed, start=setup.windows, stop=2 * setup.windows)
    with emulator.model(setup).wired(tap=lambda matrix, *_: ran.add(matrix.weight.layer)):
        warm = emulator.handle(request)
    assert ran - {None} == {3}
    assert warm == Emulator().handle(request)


def test_layers_that_share_keys_are_never_skipped(emulator, tiny, tmp_path):
    sharing = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "head_dim": 8}
    sharing |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
    sharing |= {"vocab_size_per_layer_input": 260, "hidden_size_per_layer_input": 8}
    folder = tiny_models.save_model(tmp_path, "gemma3n_text", tiny_models.DECODER | sharing)
    setup = replace(tiny("llama"), model=str(folder))
    late = {"model.layers.3.mlp.up_proj.weight": LOW}
    if older("transformers", "5.6"):
        with pytest.raises(InputError, match="shares keys between layers"):
            emulator.model(setup)
        return
    assert emulator.model(setup).cuts == [4]
    emulator.handle(Measure(setup, {}))
    assert emulator.handle(Measure(setup, late)) == Emulator().handle(Measure(setup, late))


def test_only_changed_weights_are_rounded_again(emulator, tiny, monkeypatch):
    setup = tiny("llama")
    high = everything(emulator, setup, HIGH)
    emulator.handle(Measure(setup, high))
    casts, cast = [], matrices.cast_weights
    monkeypatch.setattr(matrices, "cast_weights", lambda *a: casts.append(a[1]) or cast(*a))
    emulator.handle(Measure(setup, high | {"model.layers.1.mlp.up_proj.weight": LOW}))
    assert casts == ["bfloat4_b"]


def test_references_are_reused_and_a_corrupt_one_is_remade(tiny, capsys):
    request = Measure(tiny("llama"), {"model.layers.0.mlp.up_proj.weight": LOW})

    def computes_reference():
        assert Emulator().handle(request) == first
        return "with the reference" in capsys.readouterr().out

    first = Emulator().handle(request)
    capsys.readouterr()
    assert not computes_reference()
    (entry,) = cache.entry("references", "any").parent.iterdir()
    stored = entry.read_bytes()
    entry.write_bytes(stored[:500] + stored[500:600].swapcase() + stored[600:])
    assert computes_reference()
    assert not computes_reference()


def test_coarser_arithmetic_costs_more(emulator, tiny):
    setup = tiny("llama")
    labels = ["HiFi4+fp32", "HiFi3+fp32", "HiFi2+fp32", "LoFi+fp32", "LoFi+fp32:a=bfp4"]
    kls = [
        fmean(emulator.handle(Measure(setup, everything(emulator, setup, p))).kl) for p in labels
    ]
    assert kls[0] == 0
    assert kls == sorted(set(kls))


def test_rounded_weights_replace_those_at_their_format(emulator, tiny, tmp_path):
    setup, name = tiny("gpt2"), "transformer.h.1.mlp.c_fc.weight"
    store = RoundedWeights(tmp_path / "bfloat4_b-key")
    stored = quantize(torch.randn(32, 128), "bfp4")
    store.save(name, stored)
    emulator.handle(Measure(setup, {name: LOW}))
    emulator.handle(Measure(setup, {name: LOW}, rounded=str(store.folder)))
    assert torch.equal(values_of(emulator.model(setup).matrices[name]).T, stored)
    at_high = emulator.handle(Measure(setup, {name: HIGH}, rounded=str(store.folder)))
    assert at_high == emulator.handle(Measure(setup, {name: HIGH}))


def test_general_is_the_default_texts_measured_split(emulator, tiny):
    setup = tiny("llama")
    low = everything(emulator, setup, LOW)
    general = emulator.handle(Measure(setup, low, setup.on_default_text()))
    assert general == emulator.handle(Measure(replace(setup, corpus=""), low))
    assert general != emulator.handle(Measure(setup, low))


@pytest.mark.parametrize("kind", ["llama", "mixtral", "bert"])
def test_ranges_join_up_and_share_their_references(emulator, tiny, capsys, kind):
    setup = tiny(kind)
    low = everything(emulator, setup, LOW)
    whole = emulator.handle(Measure(setup, low, stop=999))
    assert len(whole.kl) == whole.available == setup.most_windows
    capsys.readouterr()
    edges = [0, 3, 8, 21, 40, 60]
    parts = [emulator.handle(Measure(setup, low, start=a, stop=b)) for a, b in pairwise(edges)]
    assert "with the reference" not in capsys.readouterr().out
    assert [len(part.top1) for part in parts] == [3, 5, 13, 19, 0]
    for figure in ("top1", "top5", "kl", "pcc"):
        joined = [value for part in parts for value in getattr(part, figure)]
        assert joined == pytest.approx(getattr(whole, figure), rel=1e-3)


@pytest.mark.parametrize("kind", ["llama", "mixtral", "bert", "resnet"])
def test_a_windows_noise_is_the_same_in_any_range(emulator, tiny, kind):
    setup = replace(tiny(kind), convolutions=True)
    noisy = dict.fromkeys(emulator.model(setup).matmuls, "HiFi2+l1acc")
    whole = emulator.handle(Measure(setup, noisy))
    part = emulator.handle(Measure(setup, noisy, start=3))
    assert part.kl == pytest.approx(whole.kl[3:], rel=0.02)
    assert Emulator().handle(Measure(setup, noisy)) == whole


def test_two_configs_meet_the_same_noise(emulator, tiny):
    setup = tiny("llama")
    model, (batch,) = emulator.model(setup), emulator.splits(setup).measured[:8].batches()

    name = "model.layers.1.mlp.up_proj.weight"

    def outputs(label):
        seen = {}
        model.apply(model.config({name: Precision.parse(label)}, setup))
        with model.wired(tap=lambda m, _e, _i, out, _t: seen.update({m.weight.name: out.clone()})):
            model.run(batch, model.stages)
        return seen[name].flatten()

    def drawn(weights):  # the last rounding is made, and not drawn
        return outputs(f"HiFi2:w={weights}") - outputs(f"HiFi2+fp32:w={weights}").bfloat16()

    one, other = map(drawn, ("bf16", "bfp8"))
    assert torch.cosine_similarity(one, other, dim=0) > 0.98


def test_lanes_share_the_references_logits_unless_their_heads_differ(emulator, tiny, monkeypatch):
    setup = tiny("llama")
    configs = [everything(emulator, setup, label) for label in (HIGH, LOW, "LoFi")]
    configs.insert(1, {"lm_head.weight": LOW})
    requests = tuple(Measure(setup, config) for config in configs)
    alone = [emulator.handle(request) for request in requests]
    head, made = emulator.model(setup).unrounded_head, []
    products = head.products
    monkeypatch.setattr(head, "products", lambda *a, **k: made.append(a) or products(*a, **k))
    assert emulator.handle(MeasureAll(requests)) == alone
    assert len(made) == 2


def test_later_windows_leave_the_first_ones_kept(emulator, tiny):
    setup = tiny("llama")
    high = everything(emulator, setup, HIGH)
    emulator.handle(Measure(setup, high, stop=24))
    emulator.handle(Measure(setup, high, start=24, stop=48))
    ran = set()
    with emulator.model(setup).wired(tap=lambda matrix, *_: ran.add(matrix.weight.layer)):
        emulator.handle(Measure(setup, high | {"model.layers.2.mlp.up_proj.weight": LOW}))
    assert ran == {2}


def test_prints_the_lines_of_a_real_device(emulator, tiny, capsys, tmp_path):
    setup = tiny("llama")
    precisions = everything(emulator, setup, "LoFi+approx:w=bfp4")
    measurement = emulator.handle(Measure(setup, precisions))
    printed = capsys.readouterr().out
    (tmp_path / "log").write_text(printed)
    events = {type(event).__name__: event for event in parse_file(tmp_path / "log")}
    assert events["Top1"].p5 == pytest.approx(numpy.percentile(measurement.top1, 5), abs=0.0051)
    assert events["Top5"].mean == pytest.approx(fmean(measurement.top5), abs=0.0051)
    assert events["Progress"].done == events["Progress"].total
    assert "Token accuracy over 8 users:" in printed
    assert "does not model approx" in printed


def test_a_weight_of_another_model_is_refused(emulator, tiny):
    with pytest.raises(InputError, match=r"unknown weight 'model\.layers\.9"):
        emulator.handle(Measure(tiny("llama"), {"model.layers.9.mlp.up_proj.weight": LOW}))


def test_a_model_that_overflows_gives_no_figure(emulator, tiny):
    setup = tiny("llama")
    emulator.handle(Measure(setup, {}))
    emulator.model(setup).network.model.norm.weight.fill_(math.nan)
    with pytest.raises(RunError, match="not finite"):
        emulator.handle(Measure(setup, {}))
