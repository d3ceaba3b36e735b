"""How the memory that `--plan` estimates compares with a case's real peak on the CPU (Linux)."""

import argparse
import gc
import re
from pathlib import Path

import torch

from mpconsole.backends.bench.families import build
from mpconsole.backends.bench.workload import Place
from mpconsole.core.bench.builtin import builtins


def cases(side):
    mn, mkn = {"m": side, "n": side}, {"m": side, "k": side, "n": side // 16}
    wide = {"m": side, "k": 64, "n": side}
    heads = {"batch_size": 1, "q_heads": 8, "kv_heads": 2, "qk_head_dim": 32, "v_head_dim": 32}
    heads |= {"q_seq_len": side // 2, "kv_seq_len": side // 2}
    layer = {"batch_size": 4, "input_h": side // 8, "input_w": side // 8, "padding_mode": "same"}
    layer |= {"kernel_h": 4, "kernel_w": 4, "in_channel": 8, "out_channel": 8}
    layer |= {"stride": 1, "dilation": 1}
    for dtype in ("float32", "bfloat16", "float16", "float8", "float4"):
        yield "gemm_multiple_run", mkn | {"dtype": dtype}
        yield "inference_silu_mul", mn | {"dtype": dtype}
        yield "inference_rmsnorm", mn | {"dtype": dtype}
    for name in ("gemm_accum", "gemm_mxfp8_b32", "gemm_fp8_rowwise_w_dequantize"):
        yield from ((name, mkn), (name, wide))
    for name in ("transpose_quantization", "swiglu_bwd", "rmsnorm_bwd"):
        yield name, mn
    yield "quantization", mn | {"quant_dtype": "float4"}
    yield "single_device_hbm_copy", {"num_elements": 4 * side**2, "dtype": "bfloat16"}
    yield "numpy_convolve", {"input_size": side**2 // 4, "kernel_size": 31}
    yield "scipy_signal_convolve2d", {"input_size": side // 2, "kernel_size": 15}
    yield "scipy_signal_convolve", {"input_size": side // 32, "kernel_size": 5, "dimension": 3}
    for dtype in ("float32", "bfloat16"):
        yield "lax_conv_general_dilated", layer | {"dtype": dtype}
    yield "tokamax_splash_attention", heads | {"mode": "bwd", "batch_size": 4}
    yield "tokamax_splash_attention", heads | {"mode": "combined", "v_head_dim": 16}


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=4096)
    print("| benchmark | case | estimate, MB | peak, MB |\n| --- | --- | ---: | ---: |")
    for name, case in cases(parser.parse_args().side):
        problem = builtins()[name].problem(case, devices=1)
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # starts the high-water mark again
        before = resident("VmRSS")
        build(problem, Place(torch.device("cpu"))).check()
        peak, estimate = resident("VmHWM") - before, problem.work().memory
        text = " ".join(map(str, case.values()))
        print(f"| {name} | {text} | {estimate / 1e6:.0f} | {peak / 1e6:.0f} |")


if __name__ == "__main__":
    main()
