"""The emulator on a pretend CUDA device gives what it gives on a CPU, and seldom waits for it."""

import os
import subprocess
import sys
from statistics import fmean
from typing import get_args

import msgspec
import pytest
import torch
from msgspec.structs import replace

from mpconsole.backends.model import settling
from mpconsole.backends.model.worker import Emulator
from mpconsole.core.measure import protocol
from mpconsole.core.measure.memory import least_memory
from mpconsole.core.measure.protocol import Measure
from mpconsole.core.precision.exports import vllm
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import load_target
from support import gguf_files, tiny_models
from support.pretend_cuda import pretend_process, why_unavailable, work

HIGH, LOW = "HiFi2+l1acc:w=bfp8", "HiFi2+l1acc:w=bfp4"
ONE_LAYER = {"num_hidden_layers": 1}  # the interpreter takes milliseconds for each tile


@pytest.fixture(scope="module")
def process(tmp_path_factory):
    if why := why_unavailable():
        pytest.skip(why)
    with pretend_process(tmp_path_factory.mktemp("shim")) as executor:
        yield lambda function, *arguments: executor.submit(function, *arguments).result()


@pytest.fixture(scope="module")
def handled():
    """The kinds of request that have run there."""
    return set()


@pytest.fixture
def on_cuda(process, handled, tmp_path):
    """It has a cache of its own, so that it recalls nothing that the CPU has computed."""

    def handle(request):
        handle.counted = process(work.handle, request, tmp_path / "cuda home")
        handled.add(type(request))
        return handle.counted.result

    return handle


@pytest.fixture
def both(on_cuda):
    """Runs a scene on the CPU and on the device. The device's products are in bfloat16."""
    return lambda scene: (scene(Emulator().handle), scene(on_cuda))


def lowered(handle, setup, low=LOW):
    inventory = handle(protocol.Inspect(setup, emulate=True)).inventory
    return {weight.name: low for weight in inventory.weights}


def assert_alike(kls, rel=0.1):
    on_cpu, on_device = kls
    assert all(kl > 0 for kl in on_cpu)
    assert on_device == pytest.approx(on_cpu, rel=rel)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gpt_oss", "esm", "vit", "resnet"])
def test_a_trial_and_the_scores_of_each_kind_of_model(both, tiny, kind):
    setup = replace(tiny(kind), convolutions=True, kv_cache="bfloat8_b")

    def scene(handle):
        measured = handle(Measure(setup, lowered(handle, setup)))
        scores = handle(protocol.Score(setup, HIGH, LOW, kv_caches=("bfloat4_b",))).scores
        return fmean(measured.kl), sum(scores.values())

    assert_alike(both(scene), rel=0.2)


def test_the_estimate_and_the_download(on_cuda, tiny):
    setup = tiny("llama")
    estimate = on_cuda(protocol.Prepare(setup, rounds=True))
    assert (estimate.device, estimate.resident) == ("Pretend GPU", True)
    assert on_cuda(protocol.Download(setup)).folder == setup.model


def test_the_evidence_the_blame_and_samples(both, tiny):
    setup = tiny("llama")

    def scene(handle):
        trial = Measure(setup, lowered(handle, setup))
        joined = handle(protocol.FitLongWindow(setup, 128, None)).joined
        others = ({"joined": joined, "stop": 1}, {"answers": True}, {"picked": (1, 3), "stop": 2})
        requests = (trial, *(replace(trial, **each) for each in others))
        kls = [fmean(each.kl) for each in handle(protocol.MeasureAll(requests))]
        floor = fmean(handle(Measure(setup, {}, noise_floor=True)).kl)
        blame = handle(protocol.FindBlame(trial, kls[0]))
        samples = handle(protocol.Sample(trial, ("Once",), 4, 1))
        return *kls, floor, sum(part.kl for part in blame.parts), samples.passages[0].kl

    assert_alike(both(scene), rel=0.2)


def test_a_model_that_does_not_fit_is_streamed(on_cuda, tiny):
    setup = tiny("llama")
    inventory = on_cuda(protocol.Inspect(setup, emulate=True)).inventory
    precisions = lowered(on_cuda, setup)
    resident = on_cuda(Measure(setup, precisions))
    small = replace(setup, memory=least_memory(inventory, setup))
    assert not on_cuda(protocol.Prepare(small)).resident
    assert on_cuda(Measure(small, precisions)).kl == pytest.approx(resident.kl, rel=0.05)
    assert on_cuda(protocol.Score(small, HIGH, LOW)).scores.keys() == precisions.keys()


def test_rounding_and_its_checkpoints(both, tiny, tmp_path):
    setup = tiny("llama", **ONE_LAYER)

    def scene(handle):
        precisions = lowered(handle, setup)
        rounded = handle(protocol.Round(setup, HIGH, LOW, tuple(precisions))).folder
        folder = str(tmp_path / "rounded")
        handle(protocol.WriteCheckpoint(setup, rounded, tuple(precisions), folder))
        handle(protocol.WriteDecoy(setup, str(tmp_path / "decoy")))
        given = protocol.Given(folder, handle(protocol.Describe(setup, folder)).digest)
        requests = Measure(setup, precisions, rounded=rounded), Measure(setup, {}, checkpoint=given)
        return [fmean(handle(request).kl) for request in requests]

    assert_alike(both(scene), rel=0.25)


@pytest.mark.parametrize("dtypes", ["w=nvfp4:a=nvfp4", "w=int4_g32", "w=fp8_row:a=fp8_row"])
def test_packing(both, tiny, tmp_path, dtypes):
    pytest.importorskip("compressed_tensors")
    target = load_target("vllm")
    setup, low = tiny("llama", **ONE_LAYER).for_target(target), f"accurate:{dtypes}"

    def scene(handle):
        inventory = handle(protocol.Inspect(setup, emulate=True)).inventory
        plan = Plan.all_high(inventory, target).all_at(Precision.parse(low))
        names = tuple(weight.name for weight in plan.weights)
        rounded = handle(protocol.Round(setup, "accurate", low, names)).folder
        by_dtypes, ignore = vllm.schemes(plan)
        schemes = {protocol.scheme_name(*k): msgspec.to_builtins(v) for k, v in by_dtypes.items()}
        trial, folder = Measure(setup, plan.labels, rounded=rounded), str(tmp_path / "packed")
        handle(protocol.Pack(trial, folder, schemes, tuple(ignore)))
        given = protocol.Given(folder, handle(protocol.Describe(setup, folder)).digest)
        return [fmean(handle(each).kl) for each in (trial, Measure(setup, {}, checkpoint=given))]

    assert_alike(both(scene), rel=0.25)


def test_llama_cpp(both, on_cuda, tmp_path, llama_cpp):
    setup = gguf_files.small_setup(gguf_files.save_wide(tmp_path / "wide", **ONE_LAYER))

    def scene(handle):
        start = Plan.all_high(handle(protocol.Inspect(setup, True)).inventory, gguf_files.TARGET)
        plan = gguf_files.mixed(start)
        scores = handle(protocol.Score(setup, "q8_0", "q4_0")).scores
        keys = next(name for name in plan.labels if "k_proj" in name)
        rounded = handle(protocol.RoundLevels(setup, {keys: ("q4_k", "iq4_nl")})).folder
        trial = Measure(setup, plan.labels | {keys: "q4_k"}, rounded=rounded)
        handle(protocol.WriteGguf(trial, str(tmp_path)))
        assert handle(protocol.RunPrograms(trial, str(llama_cpp))) >= setup.windows
        types = [dict.fromkeys(plan.labels, name) for name in ("q8_0", "q4_0")]
        handle(protocol.TimeTypes(setup, str(llama_cpp), *types, times_prompt=False))
        return fmean(handle(trial).kl), sum(scores.values())

    assert_alike(both(scene), rel=0.2)


def test_every_kind_of_request_has_run_there(process, handled, llama_cpp, request):
    if request.config.option.keyword or not handled:
        pytest.skip("it looks at what the other tests of this file have done")
    pytest.importorskip("compressed_tensors")
    assert handled == set(get_args(protocol.Request))


def test_the_labels_noise_is_drawn_on_the_device(on_cuda, tiny):
    setup = replace(tiny("llama"), score_windows=4)
    for seed in (0, 1):  # the first leaves the table there
        on_cuda(protocol.Score(replace(setup, seed=seed), HIGH, LOW))
    copied = on_cuda.counted.copied
    of_noise = sum(size for site, size in copied.items() if "gradients" in site or "noise" in site)
    tokens = setup.score_windows * setup.window_tokens
    assert 0 < of_noise <= 16 * tokens < tokens * tiny_models.VOCABULARY / 8


def correlated(tokens, size):
    return torch.randn(tokens, 6) @ torch.randn(6, size) + 0.3 * torch.randn(tokens, size)


@pytest.mark.parametrize(
    ("name", "axis"),
    [("bfloat4_b", "output"), ("nvfp4", "input"), ("int4_g32", "input"), ("fp8_tensor", "input")],
)
def test_a_matrix_is_rounded_with_no_sync_and_one_kernel_for_each_diagonal(process, name, axis):
    torch.manual_seed(0)
    matrix, inputs, gradient = tensors = torch.randn(96, 64), *map(correlated, (999, 999), (64, 96))
    counted = process(work.round_matrix, tensors, [32, 32, 32], name, axis)
    assert not counted.syncs
    columns = 2 if name == "int4_g32" else 4
    assert counted.launches["settle_tile"] == 2 + columns - 1

    def harm(values):
        return ((inputs @ (values - matrix).T) * gradient).sum(1).square().mean().item()

    on_cpu = work.rounded(*tensors, [32, 32, 32], name, axis, "cpu")
    assert harm(counted.result) == pytest.approx(harm(on_cpu), rel=0.1)


@pytest.mark.parametrize("width", [16, 48, 128])
@pytest.mark.parametrize("name", ["bfloat8_b", "nvfp4", "fp8_row", "int4", "q4_k", "iq4_nl"])
def test_the_kernel_settles_tiles_as_torch_does(process, name, width):
    torch.manual_seed(0)
    elements = work.grid_named(name, 128).elements
    wanted = torch.randn(2, 16, width)
    scales = (torch.rand(2, 16, 1) + 0.5).expand_as(wanted).contiguous() / 4
    upper, lower = (torch.eye(n) + torch.randn(2, n, n).tril(-1) / n for n in (16, width))
    chosen = process(work.settle_in_kernel, (wanted, scales, upper, lower), name)
    assert torch.equal(elements.nearest(chosen / scales) * scales, chosen)
    expected = settling.in_rounds(wanted, scales, upper, lower, elements)
    assert (chosen == expected).float().mean() > 0.99
    assert (chosen != elements.nearest(wanted / scales) * scales).float().mean() > 0.02


COMPILE = """
import torch
from support import pretend_triton_driver as driver
from mpconsole.backends.model.settling_kernel import launch
for width, codes in ((16, 16), (48, 16), (128, 256)):
    tiles = torch.zeros(1, 16, width)
    launch(tiles, tiles, torch.zeros(1, 16, 16), torch.zeros(1, width, width), torch.zeros(codes))
print(*driver.loaded)
"""


def test_the_kernel_compiles_for_sm90_within_the_shared_memory_of_a_small_card(
    tmp_path, pytestconfig
):
    paths = os.pathsep.join([str(pytestconfig.rootpath / "tests"), *sys.path])
    env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths}
    done = subprocess.run([sys.executable, "-c", COMPILE], env=env, capture_output=True, text=True)
    assert len(shared := [int(size) for size in done.stdout.split()]) == 3, done.stderr
    assert max(shared) <= 99 << 10
    assert all(".target sm_90" in ptx.read_text() for ptx in tmp_path.rglob("*.ptx"))


def test_without_a_working_kernel_the_rounds_are_taken_in_torch(monkeypatch, capsys):
    def fail(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(settling, "in_one_launch", fail)
    assert not settling._kernel_works.__wrapped__(torch.device("cpu"))
    monkeypatch.setattr(settling, "in_one_launch", lambda wanted, *_, **__: wanted.round())
    assert not settling._kernel_works.__wrapped__(torch.device("cpu"))
    missing, wrong = capsys.readouterr().out.splitlines()
    assert "Failed to find C compiler" in missing
    assert "of a probe right" in wrong
