"""Every built-in through the real command, with collectives on real Gloo ranks."""

import csv
import json
import os
import signal
from datetime import datetime

import psutil

from mpconsole.core.bench.results import case_results, rounds_of
from mpconsole.core.runs import control
from support.commands import document, mpconsole, refusal, wait_for
from support.hosts import launcher
from support.sweeps import (
    CURRENT_CASES,
    MESH,
    MKN,
    OLDER_CASES,
    SMALL_CASES,
    entry,
    read_table,
    write_sweep,
)

ON_TWO_RANKS = """all_gather psum psum_scatter all_to_all ppermute send_recv naive_matmul
    multilayer_collective_matmul collective_matmul_one_direction collective_matmul_two_directions
    gemm_multiple_devices multiple_device_hbm_copy"""


def results_of(run):
    return {entry["name"]: entry["results"] for entry in run["benchmarks"]}


def test_all_46_and_the_older_names_run(tmp_path):
    cases = SMALL_CASES | OLDER_CASES
    entries = [
        entry(name, case, num_runs=4 if name == "gemm" else 1, warmup_tries=1)
        for name, case in cases.items()
    ]
    for traced in ("psum", "gemm"):
        entries[list(cases).index(traced)]["trace_dir"] = "traces"
    entries[0] |= {"csv_path": "out", "xlml_metrics_dir": "out"}
    sweep = write_sweep(tmp_path, *entries)

    run = document("bench", "--config", sweep, "--devices", "cpu", cwd=tmp_path)

    rows = {name: row for name, (row,) in results_of(run).items()}
    assert len(SMALL_CASES) == 46
    assert {name: row["status"] for name, row in rows.items()} == dict.fromkeys(cases, "measured")
    assert {name for name, row in rows.items() if row["num_devices"] == 2} == {
        *ON_TWO_RANKS.split()
    }
    assert rows["psum"]["implementation"] == "Gloo all_reduce"
    assert rows["gemm_simple"]["implementation"].startswith("emulated: ")
    assert rows["gemm"]["step_time_ms_num_runs"] == 4
    state = control.open_run(run["run"])
    rounds = {r.case.entry.name: len(rounds_of(state, r)) for r in case_results(state)}
    assert {name for name, count in rounds.items() if count} == {"gemm", "send_recv"}
    assert min(rounds["gemm"], rounds["send_recv"]) >= 5
    assert rows["host_device"]["D2H_bw (GiB/s)_p50"] > 0
    assert rows["send_recv"]["runtime_ms (ms)"] > 0
    (row,) = read_table(tmp_path / "out")
    assert (row["op_type"], row["rank"], row["transferred_data (GB)"]) == ("AG", "2", "1.6384e-05")
    line = json.loads((tmp_path / "out" / "metrics_report.jsonl").read_text())
    assert line["metrics"]["step_time_ms_p50"] == float(row["step_time_ms_p50"])
    assert datetime.fromisoformat(line["dimensions"]["test_end_timestamp"]).tzinfo
    traces = sorted((tmp_path / "traces" / "benchmark_0").iterdir())
    assert [trace.suffixes[0] for trace in traces] == [".rank0", ".rank0", ".rank1"]
    assert "aten::mm" in {
        event["name"] for event in json.loads(traces[0].read_text())["traceEvents"]
    }


def test_the_current_dialects_names_run(tmp_path):
    entries = [{"name": name, **case} for name, case in CURRENT_CASES.items()]
    entries += [
        {"name": "all_reduce", "matrix_dim": 4, "sweep": {"reduce_op": ["mean", "max", "min"]}},
        {"name": "device_to_device", "data_size_mib": 0.01, "direction": "bi"},
        {"name": "all_gather", "matrix_dim": 4, "min_duration_s": 0.05},
        {"name": "hbm_bandwidth", "size": 8, "device_id": 1},
    ]
    shared = {"global": {"num_runs": 1, "warmup_tries": 1, "system": "ironwood", "dtype": "fp32"}}
    sweep = write_sweep(tmp_path, *entries, **shared)

    run = document("bench", "--config", sweep, "--devices", "cpu", "--output", "out", cwd=tmp_path)

    with (tmp_path / "out" / "summary.csv").open() as file:
        *rows, sustained, elsewhere = csv.DictReader(file)
    assert {row["status"] for row in (*rows, sustained)} == {"measured"}
    assert all(float(row["throughput"]) > 0 and row["actual_runs"] == "1" for row in rows)
    assert [*json.loads(rows[-1]["bandwidth_gb_s_by_pair"])] == ["0 to 1", "1 to 0"]
    assert "system" not in sustained and sustained["num_devices"] == "2"
    assert elsewhere["reason"] == "needs device 1, and the run has 1"
    assert run["warnings"] == []


def test_a_tpus_host_is_not_measured_in_its_place(tmp_path, private_home):
    bench = ("bench", "--config", write_sweep(tmp_path, entry("add", {"m": 2, "n": 2}, num_runs=1)))
    tpu = ("--env", "PJRT_DEVICE=TPU")
    assert "this host has a TPU" in refusal(*bench, *tpu)
    far = document(*bench, *tpu, "--launcher", launcher(private_home), code=2)
    assert "this host has a TPU" in far["reason"] and results_of(far) == {"add": []}
    (row,) = results_of(document(*bench, *tpu, "--devices", "cpu"))["add"]
    assert row["device"].startswith("cpu")


def test_subgroups_rings_narrow_formats_and_cases_that_do_not_fit(tmp_path):
    mesh = {"matrix_dim": 4, "mesh_shape": "2x2", "sharding_strategy": ["2x1", "1x2", "2x2"]}
    mesh["dtype"] = ["bfloat16", "float8", "float4", "int32"]
    sweep = write_sweep(
        tmp_path,
        *(entry(n, mesh, num_runs=1) for n in ("all_gather", "psum", "psum_scatter", "all_to_all")),
        entry("ppermute", {"matrix_dim": 4, "dtype": "float8", "ici_size": [4, 3]}, num_runs=1),
        entry("psum", {"matrix_dim": 4, "dcn_size": 2, "ici_size": 2}, num_runs=1),
        entry("collective_matmul_two_directions", MKN, num_runs=1),
        entry("send_recv", {"source_id": 2, "target_id": 0, "num_elements": 8, "dtype": "float4"}),
        entry("gemm", {"m": [2**40, 2], "k": 1024, "n": 2}),
        entry("psum", {"matrix_dim": 4, "ici_size": [128, 1]}),
    )

    run = document(
        "bench", "--config", sweep, "--devices", "cpu", "--ranks", 3, "--rounds", 0, cwd=tmp_path
    )

    *fitting, products, (pod, alone) = (entry["results"] for entry in run["benchmarks"])
    assert {row["status"] for rows in fitting for row in rows} == {"measured"}
    assert [row["rank"] for row in fitting[0][::4]] == [2, 2, 4]
    (sliced,) = fitting[5]
    assert sliced["dcn_time_ms_p50"] != sliced["ici_time_ms_p50"] != sliced["step_time_ms_p50"]
    assert [row["status"] for row in products] == ["skipped", "measured"]
    assert "of host memory" in products[0]["reason"]
    assert pod["reason"] == "needs 128 ranks on one host, and a CPU runs up to 8"
    assert (alone["status"], alone["reason"]) == ("skipped", "a collective needs at least 2 ranks")


def test_a_killed_rank_costs_only_its_case(tmp_path):
    sweep = write_sweep(tmp_path, entry("psum", MESH | {"num_runs": [1, 1_000_000, 1]}))
    options = ("--devices", "cpu", "--retries", 0, "--detach")
    started = document("bench", "--config", sweep, *options, cwd=tmp_path)
    wait_for(lambda: results_of(document("show", started["run"])).get("psum"))
    family = psutil.Process(started["pid"]).children(recursive=True)
    ranks = [child for child in family if child.cmdline()[-1].endswith(".rank")]

    os.kill(ranks[1].pid, signal.SIGKILL)

    mpconsole("attach", started["run"], code=1)
    rows = results_of(document("show", started["run"]))["psum"]
    assert [row["status"] for row in rows] == ["measured", "failed", "measured"]
    assert not psutil.wait_procs(ranks, timeout=60)[1]
