"""Small sweeps for tests."""

import csv

import yaml

MKN = {"m": 12, "k": 160, "n": 20}  # k is no whole number of 128-value blocks
MN = {"m": 12, "n": 20}
MESH = {"matrix_dim": 4, "dtype": "float32", "ici_size": 2, "mesh_shape": "2x1"}
MESH["sharding_strategy"] = "2x1"
SIGNAL = {"input_size": 12, "kernel_size": 4}
LAYER = {"batch_size": 2, "input_h": 9, "input_w": 8, "kernel_h": 3, "kernel_w": 2}
LAYER |= {"in_channel": 3, "out_channel": 4, "padding_mode": "SAME", "stride": 2, "dilation": 2}
LAYER["dtype"] = "bfloat16"
ATTENTION = {"batch_size": 2, "q_seq_len": 6, "kv_seq_len": 10, "q_heads": 4, "kv_heads": 2}
ATTENTION |= {"qk_head_dim": 8, "v_head_dim": 8}
OLDER_ATTENTION = {"batch": 2, "seq_len": 8, "d_model": 16, "num_heads": 2}
VECTOR = {"num_elements": 1000, "dtype": "bfloat16"}


def _each(parameters, names):
    return dict.fromkeys(names.split(), parameters)


# One small case for each of the 46 names, and for the older names.
SMALL_CASES = {
    **_each(MESH, "all_gather psum psum_scatter all_to_all"),
    "ppermute": {"matrix_dim": 4, "dtype": "float32", "dcn_size": 1, "ici_size": 2},
    "send_recv": {"source_id": 1, "target_id": 0, "n_repeats": 3, **VECTOR},
    **_each(
        MKN,
        """naive_matmul single_host_naive_matmul multilayer_collective_matmul
        collective_matmul_one_direction collective_matmul_two_directions gemm_simple
        gemm_multiple_run gemm_multiple_devices gemm_throttling gemm gemm_accum gemm_fp8_rowwise
        gemm_fp8_rowwise_w_dequantize gemm_fp8_rowwise_static_scaling gemm_fp8_b128_fp32
        gemm_fp8_b128_fp32_static_scaling gemm_mxfp8_b32 gemm_mxfp8_b32_static_scaling""",
    ),
    "gemm_simple_with_dtype": {**MKN, "in_dtype_str": "bf16", "out_dtype_str": "fp32"},
    **_each(SIGNAL, "numpy_convolve scipy_signal_convolve2d"),
    "scipy_signal_convolve": {**SIGNAL, "dimension": 3},
    "lax_conv_general_dilated": LAYER,
    "tokamax_splash_attention": ATTENTION,
    **_each(VECTOR, "single_device_hbm_copy multiple_device_hbm_copy"),
    "host_device": {"data_size_mib": 1},
    **_each(
        MN,
        """quantization quantization_static_scaling transpose_quantization swiglu_fwd swiglu_bwd
        transpose_quantization_static_scaling rmsnorm_fwd rmsnorm_bwd add""",
    ),
    **_each(
        {**MN, "dtype": "float32"},
        "inference_add inference_rmsnorm inference_silu_mul inference_sigmoid",
    ),
}
OLDER_CASES = {
    "single_chip_hbm_copy": VECTOR,
    **_each(
        OLDER_ATTENTION,
        """naive_attention pallas_flash_attention splash_attention flax_nnx_attention
        flax_linen_attention keras_attention""",
    ),
}

# Likewise, of the current dialect.
CURRENT_CASES = {
    "gemm_generalized": MKN,
    "attention_flashed": {"seq_len": 8, "num_q_heads": 4, "num_kv_heads": 2, "head_dim": 8},
    "transformer_layer_moe": {"model_dim": 16, "mslen": 6},
    **_each({"matrix_dim": 4}, "all_reduce all_gather all_to_all reduce_scatter"),
    **_each({"data_size_mib": 0.01}, "device_to_device host_to_device device_to_host"),
    **_each({"size": 1000}, "hbm_bandwidth simple_add"),
    **_each({"batch": 12, "dim": 20}, "swiglu rmsnorm sigmoid"),
    "rope": {"batch": 2, "heads": 3, "seq_len": 9, "head_dim": 8},
    "quantization": MN,
}

# A user's own benchmark that needs no PyTorch, so that runs of it start at once.
OWN_MODULE = """
import os, pathlib, time

def step(n, trace_dir, num_runs=1):
    here = pathlib.Path(__file__).parent
    with open(here / "calls", "a") as calls:
        print(n, file=calls)
    while (here / f"hold-{n}").exists():
        time.sleep(0.02)
    if (here / f"fail-{n}").exists():
        raise ValueError(f"[/no {n}]")
    if (here / f"crash-{n}").exists():
        os.abort()
    if trace_dir:
        pathlib.Path(trace_dir, "trace.txt").write_text(str(n))
    return {"ms": n * (2.0 if (here / f"slow-{n}").exists() else 1.0)}

def step_calculate_metrics(n, ms):
    return {"n": n}, {"time_ms": ms, "tflops_per_sec": 6 / ms}
"""


def write_sweep(folder, *entries, name="sweep.yaml", **top):
    path = folder / name
    path.write_text(yaml.safe_dump({"benchmarks": list(entries), **top}, sort_keys=False))
    return path


def entry(name, *items, **settings):
    return {"benchmark_name": name, "benchmark_sweep_params": list(items), **settings}


def own_sweep(folder, sizes=(1, 2, 3), **settings):
    (folder / "own.py").write_text(OWN_MODULE)
    return write_sweep(folder, entry("own.step", {"n": list(sizes)}, **settings))


def calls(folder):
    path = folder / "calls"
    return [int(line) for line in path.read_text().split()] if path.exists() else []


def read_table(folder):
    (path,) = folder.glob("t_*.tsv")
    with path.open(newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))
