"""One-device families, against their own references and against NumPy and SciPy."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from mpconsole.backends.bench.families import build
from mpconsole.backends.bench.families.convolutions import convolve
from mpconsole.backends.bench.families.gemm import mx_scales, tensor_core_kernel
from mpconsole.backends.bench.families.memory import quantize
from mpconsole.backends.bench.rank import host_memory_limit
from mpconsole.backends.bench.tensors import decode, encode, random_tensor, use_float8_of
from mpconsole.backends.bench.timing import time_workload
from mpconsole.backends.bench.workload import Place, Workload, WrongResult, is_out_of_memory
from mpconsole.core.bench.builtin import builtins
from mpconsole.core.bench.problems.convolutions import SignalConvolution
from mpconsole.core.bench.problems.memory import Scaling
from mpconsole.core.bench.problems.products import Gemm
from mpconsole.core.errors import InputError
from support.sweeps import (
    ATTENTION,
    CURRENT_CASES,
    LAYER,
    MKN,
    MN,
    OLDER_ATTENTION,
    OLDER_CASES,
    SIGNAL,
    SMALL_CASES,
)
from support.versions import older

CPU = Place(torch.device("cpu"))
DTYPES = ["float32", "bfloat16", "float16", "float8", "float4", "int32"]
ON_ONE_DEVICE = {
    name: case
    for name, case in (SMALL_CASES | OLDER_CASES).items()
    if builtins()[name].problem(case, devices=1).work().ranks == 1
}


def workload(name, **parameters):
    return build(builtins()[name].problem(parameters, devices=1), CPU)


def current(name, **changes):
    return build(builtins("current")[name].problem(CURRENT_CASES[name] | changes, devices=1), CPU)


def spoilt(result):
    if isinstance(result, tuple):
        return result[0], result[1] * 2
    return result.neg_() if result.element_size() > 1 else result.float().neg()


@pytest.mark.parametrize("name", ON_ONE_DEVICE)
def test_the_reference_takes_the_result_and_refuses_a_wrong_one(name):
    honest = workload(name, **ON_ONE_DEVICE[name])
    assert honest.check() < 0.07
    with pytest.raises(WrongResult):
        replace(honest, run=lambda: spoilt(honest.run())).check()


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *(
            (name, {})
            for name in CURRENT_CASES
            if not builtins("current")[name].definition.all_devices
        ),
        *(
            (name, {"mode": "bwd"})
            for name in ("swiglu", "rmsnorm", "sigmoid", "attention_flashed")
        ),
        *(("hbm_bandwidth", {"op_type": kernel}) for kernel in ("scale", "add", "triad")),
        *(
            ("gemm_generalized", {"in_dtype": dtype, "out_dtype": out} | changes)
            for dtype, out in (("float32", "float32"), ("bfloat16", "bfloat16"), ("fp8", "fp8"))
            for changes in (
                {"transpose_a": True, "transpose_b": True},
                {"alpha": 0.5, "beta": -2},
                {"alpha": 3, "beta": 1, "use_scaling_factors": True},
            )
        ),
    ],
)
def test_the_current_dialects_references_likewise(name, changes):
    honest = current(name, **changes)
    assert honest.check() < 0.07
    with pytest.raises(WrongResult):
        replace(honest, run=lambda: spoilt(honest.run())).check()


@pytest.mark.parametrize("name", ["gemm_fp8_b128_fp32", "gemm_mxfp8_b32"])
def test_block_scales_are_applied(name):
    left, right = (
        random_tensor((MKN[side], MKN["k"]), "bfloat16", CPU.device, seed)
        for side, seed in (("m", 2), ("n", 1))
    )
    exact = left.float() @ right.float().t()
    assert (workload(name, **MKN).run() - exact).norm() < 0.1 * exact.norm()


def test_mx_scales_are_laid_out_as_torchaos():
    theirs = pytest.importorskip("torchao.prototype.mx_formats.utils").to_blocked
    exponents = torch.randint(100, 150, (200, 7), dtype=torch.uint8)
    ours = mx_scales(torch.exp2(exponents - 127.0))
    assert torch.equal(ours.view(torch.uint8), theirs(exponents))


@pytest.mark.parametrize(
    "name", ["gemm_fp8_rowwise_w_dequantize", "gemm_fp8_b128_fp32", "quantization"]
)
def test_mi300_gets_its_own_float8(name):
    use_float8_of("gfx942:sramecc+:xnack-")
    try:
        assert workload(name, **SMALL_CASES[name]).check() < 0.07
        codes = encode(torch.tensor([1e6]), "float8")
    finally:
        use_float8_of("gfx950")
    assert (codes.dtype, codes.item()) == (torch.float8_e4m3fnuz, 240)
    assert encode(torch.tensor([1e6]), "float8").item() == 448


def test_a_gpu_is_held_while_each_timed_run_is_queued(monkeypatch):
    queued = []

    class Event:
        def __init__(self, enable_timing):
            self.record = lambda: queued.append("event")
            self.elapsed_time = lambda _: 1.0

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: cycles and queued.append("hold"))
    steps = Workload("", lambda: queued.append("run"), list, "int32")
    assert time_workload(steps, Place(torch.device("cuda")), runs=2, warmups=0) == [[1.0, 1.0]]
    assert queued[3:] == ["hold", "event", "run", "event"] * 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "name",
    [
        *("gemm_multiple_run", "gemm_throttling", "single_device_hbm_copy", "inference_add"),
        *("inference_rmsnorm", "inference_silu_mul", "inference_sigmoid"),
    ],
)
def test_every_dtype(name, dtype):
    assert workload(name, **SMALL_CASES[name] | {"dtype": dtype}).check() < 0.27


@pytest.mark.parametrize("into", ["fp8", "bf16", "fp16", "fp32"])
@pytest.mark.parametrize("out", ["fp8", "bf16", "fp16", "fp32"])
def test_every_pair_of_gemm_types(into, out):
    typed = workload("gemm_simple_with_dtype", **MKN, in_dtype_str=into, out_dtype_str=out)
    assert typed.check() < 0.07
    assert typed.run().element_size() * 8 == int(out[2:])


@pytest.mark.parametrize("name", [n for n, case in SMALL_CASES.items() if case in (MKN, MN)])
def test_the_smallest_sizes(name):
    smallest = dict.fromkeys(SMALL_CASES[name], 1) | {"n": 2}
    assert workload(name, **smallest | {"m": 2} if "two_dir" in name else smallest).check() < 0.07


def test_only_formats_that_the_cpu_lacks_are_emulated():
    emulated = {d: workload("gemm_multiple_run", **MKN, dtype=d).emulated for d in DTYPES}
    assert emulated["float8"] and emulated["float4"]
    assert not emulated["float32"] and not emulated["int32"]


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize(("size", "taps"), [(9, 4), (8, 3), (3, 6), (4, 7)])
@pytest.mark.parametrize("dimension", [0, 1, 2, 4])  # 0 stands for NumPy's
def test_convolutions_are_numpys_and_scipys(mode, size, taps, dimension):
    theirs = pytest.importorskip("scipy.signal").convolve if dimension else np.convolve
    problem = SignalConvolution(size, taps, mode, dimension or 1, commutes=not dimension)
    signal, kernel = (torch.randn((side,) * problem.dimension) for side in (size, taps))
    operands = (signal, kernel) if problem.sides == (size, taps) else (kernel, signal)
    expected = theirs(signal.numpy(), kernel.numpy(), mode)
    np.testing.assert_allclose(convolve(*operands, problem.padding), expected, atol=1e-3)
    assert problem.work().flops == 2 * expected.size * kernel.numel()
    assert build(problem, CPU).check() < 0.02


@pytest.mark.parametrize(
    ("changes", "shape"),
    [
        ({}, (2, 5, 4, 4)),
        ({"padding_mode": "valid", "dtype": "float32"}, (2, 3, 3, 4)),
        ({"stride": 1, "dilation": 1, "dtype": "float8"}, (2, 9, 8, 4)),
        ({"dimension_numbers": ["NCHW", "OIHW", "NCHW"], "dtype": "int32"}, (2, 4, 5, 4)),
    ],
)
def test_conv_layer_shapes(changes, shape):
    layer = workload("lax_conv_general_dilated", **LAYER | changes)
    assert layer.check() < 0.07
    assert layer.run().shape == shape


@pytest.mark.parametrize("mode", ["fwd", "bwd", "combined"])
@pytest.mark.parametrize(
    "changes",
    [{}, {"causal": False}, {"q_seq_len": 10}, {"v_head_dim": 4}, {"tune_pallas_only": False}],
)
def test_attention(mode, changes):
    attention = workload("tokamax_splash_attention", **ATTENTION | changes, mode=mode)
    assert attention.check() < 1e-4
    assert attention.check() < 1e-4  # a kept graph serves again


@pytest.mark.parametrize("mode", ["fwd", "bwd"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_attention_in_half_precision(dtype, mode):
    attention = workload("tokamax_splash_attention", **ATTENTION, mode=mode, dtype=dtype)
    assert attention.check() < 0.02
    assert attention.run().dtype == getattr(torch, dtype)


def test_attention_is_float32_unless_told_and_takes_no_narrow_format():
    assert workload("splash_attention", **OLDER_ATTENTION).run().dtype == torch.float32
    assert workload("splash_attention", **OLDER_ATTENTION, dtype="fp16").run().dtype == torch.half
    with pytest.raises(InputError, match="not float8"):
        builtins()["splash_attention"].problem(OLDER_ATTENTION | {"dtype": "fp8"}, 1).work()


def test_attention_names_the_kernel_that_ran():
    assert "(math)" in workload("naive_attention", **OLDER_CASES["naive_attention"]).implementation
    assert "(flash" in workload("tokamax_splash_attention", **ATTENTION).implementation


def test_float4_rounds_ties_to_even_and_saturates():
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0, 9.0, -0.3, -5.1])
    codes = encode(values, "float4")
    assert codes.tolist() == [0x20, 0x42, 0x64, 0x76, 0xF9]
    assert decode(codes, torch.float32).tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -0.5, -6]


@pytest.mark.parametrize(
    ("scaling", "scales", "codes"),
    [
        (Scaling(), [2.0], [0.5, -3.5, 448, 0]),
        (Scaling(limit=224), [0.5], [2, -14, 448, 0]),
        (Scaling(block=2), [1 / 64, 2.0], [64, -448, 448, 0]),
        (Scaling(block=2, power_of_two=True), [1 / 64, 2.0], [64, -448, 448, 0]),
        (Scaling(block=3, limit=224, power_of_two=True), [0.5, 0.5], [2, -14, 448, 0]),
    ],
)
def test_quantize_by_hand(scaling, scales, codes):
    values = torch.tensor([[1.0, -7.0, 896.0, 0.0]], dtype=torch.bfloat16)
    made_codes, made_scales = quantize(values, "float8", scaling)
    assert (made_scales[0].tolist(), made_codes[0].float().tolist()) == (scales, codes)


@pytest.mark.parametrize(("dtype", "scaled"), [("float8", 0), ("float8", 1), ("float4", 0)])
def test_the_cuda_calls_pass_pytorchs_own_checks_of_layout_and_scales(dtype, scaled):
    """Meta tensors get the checks that CUDA's do."""
    if dtype == "float4" and older("torch", "2.8"):
        pytest.skip("this torch has no float4, so the product is emulated")
    problem, meta = Gemm(200, 96, 48, dtype), torch.device("meta")
    left, right = (random_tensor((rows, 96), dtype, CPU.device).to(meta) for rows in (200, 48))
    scales = (torch.ones(200, 1, device=meta), torch.ones(48, 1, device=meta)) if scaled else None
    result = tensor_core_kernel(problem, meta).multiply(left, right, scales)
    assert (result.shape, result.dtype) == ((200, 48), torch.bfloat16)


def test_block_scales_have_the_strides_that_cublas_needs(monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", lambda _a, _b, *scales, out_dtype: scales)
    problem = Gemm(200, 384, 48, quantize=Scaling(block=128), scaled=True)
    operand, scales = torch.empty(0), (torch.ones(200, 3), torch.ones(48, 3))
    left, right = tensor_core_kernel(problem, CPU.device).multiply(operand, operand, scales)
    assert (left.shape, left.stride()) == ((200, 3), (1, 200))
    assert (right.t().shape, right.t().stride()) == ((48, 3), (1, 48))


def test_warm_ups_are_run_but_not_reported():
    done = []
    steps = Workload("", lambda: done.append("run"), list, "int32")
    steps = replace(steps, prepare=lambda: done.append("prepare"))
    (times,) = time_workload(steps, CPU, runs=3, warmups=2)
    assert len(times) == 3
    assert done == ["prepare", "run"] * 5


def test_runs_go_on_until_their_time_is_filled(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr("time.monotonic", lambda: next(clock))
    (times,) = time_workload(Workload("", list, list, "int32"), CPU, runs=2, warmups=0, seconds=4)
    assert len(times) == 2 + 3


def test_a_signal_case_counts_its_own_output():
    assert workload("scipy_signal_convolve2d", **SIGNAL, padding_mode="full").run().shape == (
        15,
        15,
    )


def test_an_allocation_past_the_allowance_fails_cleanly():
    with pytest.raises(RuntimeError) as raised, host_memory_limit(200 << 20):
        torch.empty(1 << 30, dtype=torch.uint8)
    assert is_out_of_memory(raised.value)
    assert len(torch.empty(1 << 30, dtype=torch.uint8)) == 1 << 30
