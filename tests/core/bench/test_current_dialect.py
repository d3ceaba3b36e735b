"""Sweeps as accelerator-microbenchmarks' `main` writes them."""

import json
from collections import Counter

import pytest

from mpconsole.core.bench.builtin import builtins
from mpconsole.core.bench.metrics import builtin_metrics
from mpconsole.core.bench.plan import plan_sweep
from mpconsole.core.bench.protocol import Timed
from mpconsole.core.bench.spec import BenchSpec, read_sweep_file
from mpconsole.core.bench.sweep import sweep_of
from mpconsole.core.errors import InputError


@pytest.fixture
def parse(tmp_path):
    def parse(text, shapes=b""):
        (tmp_path / "sweep.yaml").write_text(text)
        (tmp_path / "shapes.csv").write_bytes(shapes)
        return sweep_of(read_sweep_file(BenchSpec(config="sweep.yaml", workdir=str(tmp_path))))

    return parse


def cases(sweep):
    return [sweep.case(number).parameters for number in range(sweep.count)]


def test_the_plans_of_real_files(shared_data):
    folder = shared_data / "sweeps-current"
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        counts = Counter()
        for plan in plan_sweep(BenchSpec(config=name, workdir=str(folder))).entries:
            counts[plan.entry.name] += len(plan.cases) * bool(plan.entry.builtin)
        assert counts == expected, name


def test_where_a_value_comes_from(parse):
    text = """
        global: {num_runs: 2, head_dim: 1, batch: 1, matrix_dim: 9, system: ironwood}
        benchmarks:
        - name: attention_flashed
          model: llm-100b
          num_kv_heads: 2
          batch: 2
          csv_shapes: shapes.csv
          sweep: {seq_len: {start: 7, end: 8, multiplier: 1}}
    """
    same = {"num_runs": 2, "head_dim": 128, "num_q_heads": 64, "num_kv_heads": 2}
    assert cases(parse(text, b"batch,seq_len\n3,99\n,99\n")) == [
        {"seq_len": length, "batch": batch, **same} for batch in (3, 2) for length in (7, 8)
    ]


def test_a_long_sweep_is_not_cut(parse):
    assert (
        parse("benchmarks: [{name: simple_add, sweep: {size: {start: 1, end: 1500}}}]").count
        == 1500
    )


@pytest.mark.parametrize(
    "shapes",
    [
        b"m,k\n2,1024\n",
        "\ufeffM; K\r\n2; 1024.0\r\n;\r\n".encode(),
        "m\tk\n2\t1024".encode("utf-16"),
        b'"m","k",\n"2","1024",\n\n',
        b"Our shapes, of May 3\n\nm,k\n2,1.024e3\n",
    ],
)
def test_a_table_as_people_save_it(parse, shapes):
    sweep = parse("benchmarks: [{name: gemm_generalized, csv_shapes: shapes.csv}]", shapes)
    assert cases(sweep) == [{"m": 2, "k": 1024}]


@pytest.mark.parametrize(
    ("fields", "shapes", "cause"),
    [
        ("csv_shapes: absent.csv", b"", "cannot read .*absent.csv"),
        ("csv_shapes: 'https://example.com/s.csv'", b"", "download https://"),
        ("csv_shapes: shapes.csv", b"1,2\n", "needs a header"),
        ("csv_shapes: shapes.csv", b"m,k\n", "no rows"),
        ("csv_shapes: shapes.csv", b"m,m\n1,2\n", "two columns named m"),
        ("csv_shapes: shapes.csv", b"m,k\n1,1,024\n", "line 2: a value stands in no column"),
        ("csv_shapes: shapes.csv", b"m,k\n1,2\n1,x\n", "row 2 of shapes.csv: k must be a number"),
        ("csv_shapes: shapes.csv", b"m,k\n1,#DIV/0!\n", "row 1 of shapes.csv: k must be a number"),
        ("model: LLM-20B", b"", "did you mean 'LLM-200B'"),
        ("in_dtpye: bf16", b"", "did you mean 'in_dtype'"),
        ("sweep: {m: {start: 0, end: 8, multiplier: 2}}", b"", "never ends"),
    ],
)
def test_refusals(parse, fields, shapes, cause):
    with pytest.raises(InputError, match=cause):
        parse(f"benchmarks: [{{name: gemm_generalized, {fields}}}]", shapes)


def test_a_setting_that_changes_nothing_is_named(parse):
    (warning,) = parse("benchmarks: [{name: gemm_generalized, dtype: float32}]").warnings
    assert warning.endswith("gemm_generalized ignores dtype")


@pytest.mark.parametrize(
    ("name", "case", "flops", "moved"),
    [
        ("gemm_generalized", {"m": 2, "k": 3, "n": 4}, 48, 6 + 12 + 16),
        ("gemm_generalized", {"m": 2, "k": 3, "n": 4, "alpha": 2, "beta": 3}, 48 + 24, 18 + 32),
        ("hbm_bandwidth", {"size": 10, "op_type": "triad"}, 0, 60),
        ("swiglu", {"batch": 2, "dim": 8}, 0, 96),
        ("rmsnorm", {"batch": 2, "dim": 8}, 0, 64 + 16),
        ("rope", {"batch": 1, "heads": 2, "seq_len": 3, "head_dim": 4}, 0, 192),
        ("quantization", {"m": 2, "n": 8}, 0, 48 + 8),
        ("all_reduce", {"matrix_dim": 1}, 0, 2048 * 2 * 3 / 4),
        (
            "reduce_scatter",
            {"matrix_dim": 1, "mesh_shape": "4x2", "sharding_strategy": "2x1"},
            0,
            1536,
        ),
        ("device_to_device", {"data_size_mib": 1, "direction": "bi"}, 0, 2 << 20),
        ("transformer_layer_moe", {"model_dim": 4, "mslen": 3}, 20 * 3 * 16, 2 * (160 + 120)),
        (
            "attention_flashed",
            {"batch": 3, "seq_len": 4, "num_q_heads": 2, "num_kv_heads": 1, "head_dim": 8},
            3 * (4 * 16 - 2 * 16) * 2 * 8,
            3 * 6 * 4 * 8 * 2,
        ),
    ],
)
def test_counts(name, case, flops, moved):
    work = builtins("current")[name].problem(case, devices=4).work()
    assert (work.flops, work.moved) == (flops, moved)


def row(name, case, times, hardware=None):
    builtin = builtins("current")[name]
    timed = Timed(times_ms=times, implementation="x", emulated=False, device="cpu", error=0.0)
    found = builtin_metrics(case, builtin.columns, builtin.problem(case, 2).work(), timed, hardware)
    return found.metadata | found.metrics


def test_rates_are_of_the_mean_time_and_the_stated_peaks_give_the_roof(parse):
    peaks = "hardware: {tflops: {bfloat16: 100}, hbm_bw: {2000000: 10, 10000000: 30}}"
    hardware = parse(f"{peaks}\nbenchmarks: [{{name: rope}}]").hardware
    case = {"m": 1000, "k": 1000, "n": 1000, "in_dtype": "bfloat16"}
    found = row("gemm_generalized", case, [[1.0, 1.0, 4.0]], hardware)
    assert (found["avg_ms"], found["p50_ms"], found["tflops_per_sec"]) == (2, 1, 1)
    assert found["peak_bw_at_size_gb_s"] == 20
    assert found["roofline_tflops_limit"] == pytest.approx(20 / 3)
    assert found["roofline_efficiency"] == pytest.approx(15)


def test_the_slowest_pair_stands_for_a_transfer():
    found = row("device_to_device", {"data_size_mib": 1}, [[1.0], [4.0]])
    assert (found["slowest_pair"], found["avg_ms"]) == ("1 to 0", 4)
