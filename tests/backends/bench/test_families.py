"""One-device families, against their own references and against NumPy and SciPy."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mpconsole.backends.bench.families import build
from mpconsole.backends.bench.families.convolutions import convolve
from mpconsole.backends.bench.families.memory import quantize
from mpconsole.backends.bench.families.products import tensor_core_kernel
from mpconsole.backends.bench.rank import host_memory_limit
from mpconsole.backends.bench.tensors import decode, encode, random_tensor
from mpconsole.backends.bench.timing import time_workload
from mpconsole.backends.bench.workload import Place, Workload, WrongResult, is_out_of_memory
from mpconsole.core.bench.problems import Gemm, Scaling, SignalConvolution
from mpconsole.core.bench.sweep import builtins
from mpconsole.core.errors import InputError
from support.sweeps import (
    ATTENTION,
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


def spoilt(result):
    if isinstance(result, tuple):
        return result[0], result[1] * 2
    return result.neg_()


@pytest.mark.parametrize("name", ON_ONE_DEVICE)
def test_the_reference_takes_the_result_and_refuses_a_wrong_one(name):
    honest = workload(name, **ON_ONE_DEVICE[name])
    assert honest.check() < 0.07
    with pytest.raises(WrongResult):
        replace(honest, run=lambda: spoilt(honest.run())).check()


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


def test_warm_ups_are_run_but_not_reported():
    done = []
    steps = Workload("", lambda: done.append("run"), list, "int32")
    steps = replace(steps, prepare=lambda: done.append("prepare"))
    (times,) = time_workload(steps, CPU, runs=3, warmups=2)
    assert len(times) == 3
    assert done == ["prepare", "run"] * 5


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
