"""Every built-in through the real command, with collectives on real Gloo ranks."""

import json
import os
import signal
from datetime import datetime

import psutil

from support.commands import document, mpconsole, wait_for
from support.sweeps import MESH, MKN, OLDER_CASES, SMALL_CASES, entry, read_table, write_sweep

ON_TWO_RANKS = """all_gather psum psum_scatter all_to_all ppermute send_recv naive_matmul
    multilayer_collective_matmul collective_matmul_one_direction collective_matmul_two_directions
    gemm_multiple_devices multiple_device_hbm_copy"""


def results_of(run):
    return {entry["name"]: entry["results"] for entry in run["benchmarks"]}


def test_all_46_and_the_older_names_run(tmp_path):
    cases = SMALL_CASES | OLDER_CASES
    entries = [entry(name, case, num_runs=4, warmup_tries=1) for name, case in cases.items()]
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


def test_subgroups_rings_narrow_formats_and_cases_that_do_not_fit(tmp_path):
    mesh = {"matrix_dim": 4, "mesh_shape": "2x2", "sharding_strategy": ["2x1", "1x2", "2x2"]}
    mesh["dtype"] = ["bfloat16", "float8", "float4", "int32"]
    sweep = write_sweep(
        tmp_path,
        *(entry(n, mesh, num_runs=1) for n in ("all_gather", "psum", "psum_scatter", "all_to_all")),
        entry("ppermute", {"matrix_dim": 4, "dtype": "float8", "ici_size": [4, 3]}, num_runs=1),
        entry("collective_matmul_two_directions", MKN, num_runs=1),
        entry("send_recv", {"source_id": 2, "target_id": 0, "num_elements": 8, "dtype": "float4"}),
        entry("gemm", {"m": [2**40, 2], "k": 1024, "n": 2}),
        entry("psum", {"matrix_dim": 4, "ici_size": [128, 1]}),
    )

    run = document("bench", "--config", sweep, "--devices", "cpu", "--ranks", 3, cwd=tmp_path)

    *fitting, products, (pod, alone) = (entry["results"] for entry in run["benchmarks"])
    assert {row["status"] for rows in fitting for row in rows} == {"measured"}
    assert [row["rank"] for row in fitting[0][::4]] == [2, 2, 4]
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
