"""A model that is read a block at a time, against the same one resident, and plain transformers.

MPCONSOLE_ALL_ARCHITECTURES=1 runs every architecture, and not a varied handful.
"""

import os
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file

from mpconsole.backends.formats import quantize
from mpconsole.backends.model import matrices, shards, worker
from mpconsole.backends.model.activations import Activations
from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.backends.model.worker import Emulator
from mpconsole.core.errors import RunError
from mpconsole.core.files import cache
from mpconsole.core.measure import memory
from mpconsole.core.measure.memory import Budget
from mpconsole.core.measure.protocol import Measure, MeasureAll, Round, Score, WriteCheckpoint
from mpconsole.core.precision.formats import Precision
from support.plain_models import assert_agrees, values_of
from support.tiny_models import ARCHITECTURES, save_architecture, save_llama, save_model

HIGH, LOW = "accurate:w=bfp8", "accurate:w=bfp4"
ROOMY = 1 << 30
BUDGETS = {
    "resident": Budget(True, ROOMY, ROOMY, ROOMY),
    "blocks": Budget(False, ROOMY, ROOMY),
    "slices": Budget(False, 0, 0, batch_factor=2),  # holds nothing, and keeps all calls on disk
}
HANDFUL = ["gemma4_vl", "llama4_vl", "qwen25_vl", "deepseek_v3", "opt"]


@pytest.fixture
def within(monkeypatch):
    """A fresh emulator with this budget, and with nothing cached."""
    monkeypatch.setattr("mpconsole.backends.model.matrices.has_bfloat16", lambda _: False)

    def start(name):
        monkeypatch.setattr(memory, "budget", lambda *_, **__: BUDGETS[name])
        cache.clear()
        return Emulator()

    return start


def all_low(emulator, setup):
    return dict.fromkeys(emulator.model(setup).matrices, LOW)


def assert_all_budgets_agree(within, setup):
    results = []
    for name in BUDGETS:
        emulator = within(name)
        measured = emulator.handle(Measure(setup, all_low(emulator, setup)))
        scores = emulator.handle(Score(setup, HIGH, LOW, kv_caches=("bfp8",)))
        results.append({"kl": fmean(measured.kl), "top1": fmean(measured.top1)})
        results[-1] |= scores.scores | scores.kv_caches
    assert results[0]["kl"] > 0
    assert results[1:] == [pytest.approx(results[0], rel=1e-3, abs=0)] * 2
    return emulator


def stored(folder):
    files = Path(folder).glob("*.safetensors")
    return {key: (t.shape, t.dtype) for file in files for key, t in load_file(file).items()}


@pytest.mark.parametrize(
    "name", ARCHITECTURES if os.environ.get("MPCONSOLE_ALL_ARCHITECTURES") else HANDFUL
)
def test_an_architecture(within, tiny, tmp_path, monkeypatch, name):
    if ARCHITECTURES[name]["model_type"] not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks it")
    source = str(save_architecture(tmp_path / name, name))
    setup = replace(tiny("llama"), model=source, calibration_windows=12, score_windows=12)
    emulator = assert_all_budgets_agree(within, replace(setup, kv_cache="bfloat8_b"))
    exact = sum(emulator.handle(Score(setup, HIGH, LOW)).scores.values())
    monkeypatch.setattr(
        "mpconsole.backends.model.matrices.has_bfloat16", lambda _: True
    )  # as on any recent GPU
    for budget in ("blocks", "slices"):
        emulator = within(budget)
        halved = sum(emulator.handle(Score(setup, HIGH, LOW)).scores.values())
        assert halved == pytest.approx(exact, rel=0.3)
    assert_ships_as_measured(emulator, setup, tmp_path, ARCHITECTURES[name]["class"])


def assert_ships_as_measured(emulator, setup, tmp_path, auto="AutoModelForCausalLM"):
    source, low, folder = setup.model, all_low(emulator, setup), str(tmp_path / "rounded")
    with pytest.MonkeyPatch.context() as patch:  # so that it writes a few windows itself
        patch.setattr(memory, "_TOKENS_AN_INPUT", 100)
        patch.setattr(memory, "_MOST_TOKENS", 32 * (setup.calibration_windows + 3))
        rounding = emulator.handle(Round(setup, HIGH, LOW, tuple(low), effort="normal"))
    assert rounding.tokens == 32 * (setup.calibration_windows + 3)
    emulator.handle(WriteCheckpoint(setup, rounding.folder, tuple(low), folder))
    assert stored(folder) == stored(source)
    auto = getattr(transformers, auto)
    original = auto.from_pretrained(source, dtype=torch.float32)
    written, loading = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values())
    measured = emulator.handle(Measure(setup, low, rounded=rounding.folder))
    assert_agrees(measured, original, written, emulator.splits(setup).measured, least_kl=0)


def test_a_matrix_that_layers_share_is_lowered_in_all_of_them(within, tiny, tmp_path):
    sizes = {"vocab_size": 260, "hidden_size": 32, "num_attention_heads": 4, "adapter_rank": 8}
    mamba = {"n_mamba_heads": 4, "mamba_d_state": 8, "chunk_size": 16, "use_mamba_kernels": False}
    layers = {"num_hidden_layers": 3, "layers_block_type": ["mamba", "hybrid", "hybrid"]}
    settings = sizes | mamba | layers | {"num_mem_blocks": 1, "initializer_range": 0.15}
    setup = replace(tiny("llama"), model=str(save_model(tmp_path / "source", "zamba2", settings)))
    emulator = assert_all_budgets_agree(within, setup)
    model = emulator.model(setup)
    assert model.shared
    assert not any(other.is_idle for other in model.inventory.unlowerable)
    assert_ships_as_measured(emulator, setup, tmp_path)


def test_a_matrix_that_is_used_without_its_module_is_cast(within, tiny, tmp_path, monkeypatch):
    def forward(mlp, hidden):
        return mlp.act_fn(mlp.up_proj.forward(hidden)) @ mlp.down_proj.weight.T

    monkeypatch.setattr(transformers.models.llama.modeling_llama.LlamaMLP, "forward", forward)
    emulator, setup = within("blocks"), tiny("llama")
    idle = [other.name for other in emulator.model(setup).inventory.unlowerable if other.is_idle]
    assert idle == [f"model.layers.{n}.mlp.gate_proj.weight" for n in range(3)]
    assert_ships_as_measured(emulator, setup, tmp_path)


@pytest.mark.parametrize("kind", ["bert", "resnet"])
def test_other_tasks(within, tiny, kind):
    assert_all_budgets_agree(within, replace(tiny(kind), convolutions=True))


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_the_noise_of_products_is_the_same_within_any_budget(within, tiny, monkeypatch, kind):
    monkeypatch.setattr(matrices, "SLICE_ELEMENTS", 1)
    setup, kls = replace(tiny(kind), windows=40), []
    for name in BUDGETS:
        emulator = within(name)
        noisy = dict.fromkeys(emulator.model(setup).matmuls, "HiFi2+l1acc")
        kls.append(emulator.handle(Measure(setup, noisy)).kl)
    assert kls[1:] == [pytest.approx(kls[0], rel=0.02)] * 2


def test_a_matrix_that_feeds_every_layer_gets_its_whole_gradient(within, tiny, tmp_path):
    source = save_architecture(tmp_path, "gemma4", num_kv_shared_layers=0)
    setup = replace(tiny("llama"), model=str(source))
    model = assert_all_budgets_agree(within, setup).model(setup)
    assert (len(model.prologue), model.cuts) == (1, [1, 2, 3, 4])


@pytest.mark.parametrize("axis", ["output", "input"])
@pytest.mark.parametrize("dtype", ["bfp4", "fp8_tensor", "fp8_row", "fp8_block", "nvfp4"])
def test_a_matrix_in_slices_is_cast_as_a_whole(emulator, tiny, monkeypatch, dtype, axis):
    monkeypatch.setattr(matrices, "SLICE_ELEMENTS", 1)
    setup = replace(tiny("llama"), block_axis=axis)
    model = emulator.model(setup)
    precision = Precision.parse(f"accurate:w={dtype}")
    model.apply(model.config({"lm_head.weight": precision}, setup))
    whole = model.network.lm_head.weight.read()
    expected = quantize(whole.T, dtype).T if axis == "output" else quantize(whole, dtype)
    assert len(list(model.head.slices(0, None))) == 3
    assert torch.equal(values_of(model.head), expected)


@pytest.mark.parametrize(("axis", "split"), [("output", "up_proj"), ("input", "down_proj")])
def test_blocks_restart_at_each_shard(emulator, tiny, tmp_path, monkeypatch, axis, split):
    monkeypatch.setattr(matrices, "SLICE_ELEMENTS", 1)
    source = str(save_llama(tmp_path, intermediate_size=2 * 136, num_hidden_layers=1))
    setup = replace(tiny("llama"), model=source, block_axis=axis, shards=2)
    model, name = emulator.model(setup), f"model.layers.0.mlp.{split}.weight"

    def by_shard(matrix):
        along = matrix.T if axis == "output" else matrix
        cast = torch.cat([quantize(shard, "bfp4") for shard in along.float().chunk(2, 1)], 1)
        return cast.T if axis == "output" else cast

    model.apply(model.config({name: Precision.parse(LOW)}, setup))
    matrix = model.matrices[name]
    assert torch.equal(values_of(matrix), by_shard(matrix.source(0)))
    matrix.hold()
    assert torch.equal(values_of(matrix), by_shard(matrix.source(0)))
    for count, survives in ((2, True), (1, False)):
        folder = emulator.handle(Round(replace(setup, shards=count), HIGH, LOW, (name,))).folder
        rounded = RoundedWeights(Path(folder)).load(name).float()
        assert torch.equal(by_shard(rounded), rounded) == survives


def test_a_sweep_of_much_text_keeps_some_blocks_inputs(within, tiny, tmp_path, monkeypatch):
    setup = replace(tiny("llama"), model=str(save_llama(tmp_path, num_hidden_layers=15)))
    put, results = Activations.__setitem__, []

    def counted(store, key, value):
        put(store, key, value)
        files.append(len([file for file in store.folder.glob("*") if file.name.count("-") == 1]))

    monkeypatch.setattr(Activations, "__setitem__", counted)
    for most in (1 << 30, 0):
        monkeypatch.setattr(memory, "_KEPT_WHOLE", most)
        files = []
        scores = within("blocks").handle(Score(replace(setup, score_windows=2), HIGH, LOW))
        results.append((scores, max(files)))
    assert results[0][0] == results[1][0]
    assert (results[0][1], results[1][1]) == (15, 6)


def test_only_one_block_is_held_and_only_one_expert_read(within, tiny, monkeypatch):
    emulator, setup = within("blocks"), tiny("mixtral")
    model, held, sizes, read = emulator.model(setup), set(), set(), shards.Stored.read

    def tap(*_):
        held.add(frozenset(m.weight.layer for m in model.matrices.values() if m.is_held))

    monkeypatch.setattr(shards.Stored, "read", lambda s, *a: sizes.add(s.shape) or read(s, *a))
    with model.wired(tap=tap):
        emulator.handle(Measure(setup, all_low(emulator, setup)))
    assert held == {frozenset([0]), frozenset([1])}
    assert not any(matrix.is_held for matrix in model.matmuls.values())
    assert max(map(len, sizes)) == 2


@pytest.fixture
def runs(monkeypatch):
    """The first stage of each run of a batch. With `runs.stop_at`, the process is as if killed."""

    class Runs(list):
        stop_at = None

    seen, run = Runs(), LoadedModel.run
    monkeypatch.setattr(worker, "check_agreement", lambda *_: None)  # whose pass is no trial's

    def counted(model, batch, stages, *more):
        if not model.wiring.hollow:
            if len(seen) == seen.stop_at:
                raise KeyboardInterrupt
            seen.append(stages.start)
        return run(model, batch, stages, *more)

    monkeypatch.setattr(LoadedModel, "run", counted)
    return seen


def test_configs_share_a_pass_and_what_they_have_in_common(within, tiny, runs):
    emulator, setup = within("blocks"), tiny("llama")
    late = Measure(setup, {"model.layers.2.mlp.up_proj.weight": LOW})
    requests = (late, Measure(setup, all_low(emulator, setup), setup.on_default_text()))
    together = emulator.handle(MeasureAll(requests))
    assert runs == [0] * 3 + [1] * 3 + [2] * 4 + [3] * 4  # with a reference for each split
    assert together == [within("resident").handle(request) for request in requests]


def killed(emulator, request, runs, after):
    runs.clear()
    runs.stop_at = after
    with pytest.raises(KeyboardInterrupt):
        emulator.handle(request)
    emulator._loaded[2]._lock.close()
    runs.clear()
    runs.stop_at = None


@pytest.mark.parametrize(
    ("make", "after", "left"),
    [
        (lambda s: Measure(s, {"model.layers.0.mlp.up_proj.weight": LOW}), 4, [2, 2, 3, 3]),
        (lambda s: Score(s, HIGH, LOW, kv_caches=("bfp4",)), 2, [2, 3, 2, 1, 0]),
        (lambda s: Score(s, HIGH, LOW, kv_caches=("bfp4",)), 5, [1, 0]),
    ],
)
def test_a_killed_pass_resumes_at_its_block(within, tiny, runs, make, after, left):
    request = make(replace(tiny("llama"), score_windows=3))
    whole = within("blocks").handle(request)
    killed(within("blocks"), request, runs, after)
    resumed = Emulator()
    assert resumed.handle(request) == whole
    assert runs == left
    resumed.close()
    assert not list(cache.entry("activations", "any").parent.iterdir())


def test_a_damaged_file_costs_a_pass_and_gives_no_figure(within, tiny, runs):
    request = Score(replace(tiny("llama"), score_windows=3), HIGH, LOW)
    whole = within("blocks").handle(request)
    killed(within("blocks"), request, runs, 2)
    for path in cache.entry("activations", "any").parent.glob("*/*-0"):
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(RunError, match="lost or damaged"):
        Emulator().handle(request)
    assert Emulator().handle(request) == whole
