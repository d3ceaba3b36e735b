import numpy as np
import pytest

from mpconsole.core.bench.builtin import builtins
from mpconsole.core.bench.metrics import builtin_metrics, reported_metrics, statistics
from mpconsole.core.bench.plan import Capacity
from mpconsole.core.bench.protocol import Peaks, Reported, Timed
from mpconsole.core.bench.work import Unfit
from support.sweeps import LAYER

M, K, N = 8, 32, 16
MKN, MN = {"m": M, "k": K, "n": N}, {"m": M, "n": N}
MESH = {"matrix_dim": 8, "dtype": "float32", "mesh_shape": "2x4", "sharding_strategy": "1x4"}
INPUT = 8 * 8 * 128 * 4


def work(name, case):
    return builtins()[name].problem(case, devices=2).work()


def measure(name, case, times, **reply):
    counted = work(name, case)
    reply = {"implementation": "x", "emulated": False, "device": "cpu", "error": 0.0} | reply
    timed = Timed(times_ms=times, **reply)
    return builtin_metrics(case, builtins()[name].columns, counted, timed)


@pytest.mark.parametrize(
    ("name", "case", "flops"),
    [
        ("gemm_mxfp8_b32", MKN, 2 * M * K * N),
        ("gemm_multiple_devices", MKN, 2 * M * K * N),
        ("gemm_accum", MKN, 2 * M * K * N + M * N),
        (
            "gemm_simple_with_dtype",
            MKN | {"in_dtype_str": "fp8", "out_dtype_str": "bf16"},
            (2 * K - 1) * M * N,
        ),
        ("multilayer_collective_matmul", MKN, 2 * M * K * K + 2 * M * K * N),
        ("lax_conv_general_dilated", LAYER, 2 * (2 * 5 * 4 * 4) * 3 * 2 * 3),
    ],
)
def test_flops(name, case, flops):
    assert work(name, case).flops == flops


@pytest.mark.parametrize(
    ("name", "case", "moved"),
    [
        ("all_gather", MESH, 4 * INPUT * 3 / 4),
        ("psum", MESH, INPUT * 2 * 3 / 4),
        ("psum_scatter", MESH, 4 * 8 * 256 * 4 * 3 / 4),
        ("all_to_all", MESH, INPUT * 3 / 4),
        ("psum", {"matrix_dim": 8, "dcn_size": 1, "ici_size": 2}, 8 * 8 * 2),
        ("ppermute", {"matrix_dim": 8, "dtype": "int32", "ici_size": 4}, 8 * 8 * 4),
        ("naive_matmul", MKN, 2 * (M * K + K * N + M * N)),
        ("single_host_naive_matmul", MKN, 2 * (M * K + K * N + M * N)),
        ("multiple_device_hbm_copy", {"num_elements": 10, "dtype": "bfloat16"}, 40),
        ("quantization", MN | {"quant_dtype": "float4_e2m1fn"}, 4.5 * M * N + 4 * M),
        ("transpose_quantization_static_scaling", MN, 5 * M * N + 4 * M),
        ("swiglu_fwd", MN, 3 * M * N),
        ("swiglu_bwd", MN, 5 * M * N),
        *((name, MN, 6 * M * N) for name in ("rmsnorm_fwd", "rmsnorm_bwd", "add")),
        ("inference_silu_mul", MN | {"dtype": "float8"}, 3 * M * N),
        ("inference_sigmoid", MN | {"dtype": "float32"}, 2 * M * N * 4),
    ],
)
def test_bytes(name, case, moved):
    assert work(name, case).moved == moved


def test_groups_span_the_sharded_axes():
    case = MESH | {"mesh_shape": "2x2x2", "sharding_strategy": "2x1x2"}
    assert builtins()["psum"].problem(case, 1).groups() == [[0, 1, 4, 5], [2, 3, 6, 7]]


def test_statistics_are_numpys():
    samples = [9.0, 1.0, 4.0, 2.5, 7.0]
    found = statistics("x", samples)
    names = ["p50", "p90", "p95", "p99", "avg", "max", "num_runs", "min"]
    assert list(found) == [f"x_{name}" for name in names]
    expected = [*np.percentile(samples, [50, 90, 95, 99]), 4.7, 9, 5, 1]
    assert list(found.values()) == pytest.approx(expected)


def test_rates_are_per_sample_and_mfu_is_of_one_devices_peak():
    case = {"m": 10_000, "k": 10_000, "n": 5_000, "dtype": "bfloat16"}
    metrics = measure(
        "gemm_multiple_devices", case, [[1.0, 4.0]], device="NVIDIA H100 PCIe"
    ).metrics
    assert metrics["tflops_per_sec_avg"] == (1000 + 250) / 2
    assert metrics["tflops_per_sec_pre_device_max"] == 500
    assert metrics["MFU_max"] == pytest.approx(500 / 756)
    for unknown in ({"device": "NVIDIA RTX A1000"}, {"device": "NVIDIA H100", "emulated": True}):
        assert measure("gemm_multiple_run", case, [[1.0]], **unknown).metrics["MFU_p50"] is None


def test_what_dashboards_read_as_dimensions():
    product = measure("gemm_simple", MKN, [[2.0]])
    assert (product.metadata["StepTime(median,ms)"], product.metadata["total_flops"]) == (2, 8192)
    assert product.metadata["TotalThroughput(median,TFLOP/s)"] == pytest.approx(4096e-9)
    assert "total_flops" not in product.metrics
    assert measure("add", MN, [[1.0]]).metadata["Throughput(median,GBytes/s/device)"] > 0
    copy = measure("single_device_hbm_copy", {"num_elements": 10**9, "dtype": "float32"}, [[1.0]])
    assert copy.metadata["tensor_size_gbytes"] == 8
    gather = measure("all_gather", MESH | {"sharding_strategy": "2x1"}, [[1.0]])
    assert {name: gather.metadata[name] for name in [*gather.metadata][4:-3]} == {
        "iteration": 8,
        "op_type": "AG",
        "replica_group_type": "parallel",
        "rank": 2,
        "input_num_elements": 8192,
        "matrix_shape": "((8, 8, 128))",
        "transferred_data (GB)": INPUT / 1e9,
        "dtype_bytes": 4,
        "hlo_input_shape": "f32[8,8,128]",
        "hlo_output_shape": "f32[16,8,128]",
        "hlo_replica_groups": "{{0,4},{1,5},{2,6},{3,7}}",
    }
    assert "ici_time_ms_p50" in gather.metrics and "dcn_time_ms_p50" not in gather.metrics


def test_each_network_has_its_own_time_and_bandwidth():
    case = {"matrix_dim": 1000, "dtype": "float32", "dcn_size": 2, "ici_size": 4}
    metrics = measure("psum", case, [[9.0], [4.0], [2.0]]).metrics
    bandwidths = metrics["dcn_bandwidth_gbyte_s_p50"], metrics["ici_bandwidth_gbyte_s_p50"]
    assert (metrics["step_time_ms_p50"], *bandwidths) == pytest.approx((9, 1, 3))


def test_a_cases_spread_is_from_its_fastest_run_to_its_upper_quartile():
    headline = measure("add", MN, [[2.0, 2.0, 1.0, 3.0, 90.0]]).headline
    assert (headline.ms, headline.spread) == (2, (0.5, 1.5))


def test_send_recv_keeps_its_slowest_repeat_and_transfers_have_two_directions():
    case = {"source_id": 0, "target_id": 1, "num_elements": 1_000_000, "dtype": "float32"}
    metrics = measure("send_recv", case, [[1.0, 4.0, 2.0]]).metrics
    assert (metrics["runtime_ms (ms)"], metrics["achieved_bw (GB/s)"]) == (4, 1)
    metrics = measure("host_device", {"data_size_mib": 512}, [[500.0], [250.0]]).metrics
    assert (metrics["H2D_bw (GiB/s)_p50"], metrics["D2H_bw (GiB/s)_p50"]) == (1, 2)


@pytest.mark.parametrize(("side", "roof"), [(6, 0.1), (6000, 2.0)])
def test_the_roof_is_the_lower_of_bandwidths_and_arithmetics(side, roof):
    case, peaks = dict.fromkeys("mkn", side), Peaks(50e9, 2e12)
    headline = measure("single_host_naive_matmul", case, [[1.0]], peaks=peaks).headline
    assert headline.roof == pytest.approx(roof)


def test_a_users_nested_results_are_flattened_without_loss():
    metadata = {"ici_average_time_ms_list": [1, 2, 6], "mesh": {"axes": 2}}
    metrics = {"up": {"bw_gbyte_s": 4}, "down": {"bw_gbyte_s": 5}}
    found = reported_metrics({"n": 1}, Reported(metadata, metrics))
    assert found.metadata == {"n": 1, "ici_average_time_ms_list": [1, 2, 6], "axes": 2}
    assert (found.metrics["up.bw_gbyte_s"], found.metrics["down.bw_gbyte_s"]) == (4, 5)
    assert found.metrics["ici_average_time_ms_avg"] == 3
    assert (found.headline.ms, found.headline.rate, found.headline.unit) == (2, 4, "GB/s")


def test_capacity_of_gpus():
    two_cards = Capacity(host_memory=8e9, gpus=2, gpu_memory=80e9)
    two_cards.require(work("single_device_hbm_copy", {"num_elements": 2**32, "dtype": "float32"}))
    assert two_cards.all_devices(None) == 2
    for name, case, reason in (
        ("single_device_hbm_copy", {"num_elements": 2**34, "dtype": "float32"}, "of GPU memory"),
        ("host_device", {"data_size_mib": 8192}, "of host memory"),
        ("psum", MESH, "needs 8 ranks on one host, and the run has 2 GPUs"),
    ):
        with pytest.raises(Unfit, match=reason):
            two_cards.require(work(name, case))
