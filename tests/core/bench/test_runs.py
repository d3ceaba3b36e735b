"""Whole runs through the command, with a benchmark that needs no PyTorch."""

import json
import os
import signal

import pytest

from mpconsole.core.bench import outputs as tables
from mpconsole.core.bench import outputs as xlml
from mpconsole.core.bench.results import case_results
from mpconsole.core.runs import control
from support.commands import document, mpconsole, refusal, wait_for
from support.sweeps import calls, entry, own_sweep, read_table, write_sweep
from support.vendor_tools import install_tool


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(folder):
    lines = (folder / "metrics_report.jsonl").read_text().splitlines()
    return [json.loads(line)["dimensions"] for line in lines]


def test_plan_lists_cases_and_what_will_not_fit(tmp_path):
    sweep = write_sweep(
        tmp_path,
        entry("add", {"m": [2, 2**40], "n": "SAME_AS_m"}, csv_path="out"),
        entry("gemm_simpel", {"m": 1}),
    )
    known, unknown = document("bench", "--config", sweep, "--plan")["benchmarks"]
    assert known["cases"] == [{"m": 2, "n": 2}, {"m": 2**40, "n": 2**40}]
    assert known["skipped"] == 1 and known["memory_bytes"] > 6 * 2**80
    assert "did you mean 'gemm_simple'" in unknown["error"]
    assert "3 cases, 1 to run" in mpconsole("bench", "--config", sweep, "--plan").stdout
    assert not (tmp_path / "out").exists() and document("runs") == []


def test_bad_input_starts_no_run(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    sweep = own_sweep(tmp_path, csv_path="own.py/tables")
    assert "own.py is not a folder" in refusal("bench", "--config", sweep)
    assert "are 0 to 2" in refusal("bench", "--config", sweep, "--cases", "3")
    assert "set RAY_ADDRESS" in refusal("bench", "--config", sweep, "--multithreaded")
    assert "--config" in refusal("bench")
    assert document("runs") == []


def test_failures_cost_no_other_case_and_can_be_run_again(tmp_path):
    own_sweep(tmp_path)
    sweep = write_sweep(tmp_path, entry("ad", {}), entry("own.step", {"n": [1, 2, 3, 4]}))
    for mark in ("fail-1", "crash-3"):
        (tmp_path / mark).touch()
    options = ("--output_path", "out", "--multithreaded", "False", "--retries", 0)

    first = document("bench", "--config", sweep, *options, code=1)

    assert "did you mean 'add'" in first["reason"] and "2 of 4 cases failed" in first["reason"]
    rows = read_table(out := tmp_path / "out" / "own.step")
    assert [row["status"] for row in rows] == ["failed", "measured", "failed", "measured"]
    assert [row["time_ms"] for row in rows] == ["", "2.0", "", "4.0"]
    assert rows[0]["reason"] == "ValueError: [/no 1]" and "signal" in rows[2]["reason"]
    assert [(line["n"], line["testsuite"]) for line in report(out)] == [
        ("2", "microbenchmark"),
        ("4", "microbenchmark"),
    ]
    for mark in ("fail-1", "crash-3"):
        (tmp_path / mark).unlink()

    second = document("bench", "--failed", first["run"])

    assert calls(tmp_path) == [1, 2, 3, 4, 1, 3]
    assert "--cases 1,3" in second["command"]
    assert [line["n"] for line in report(out)] == ["2", "4", "1", "3"]
    own_sweep(tmp_path)
    assert "has other cases" in refusal("bench", "--failed", first["run"])


def test_a_hang_times_out(tmp_path):
    (tmp_path / "hold-1").touch()
    options = ("--timeout", 1, "--retries", 0, "--cases", 0)
    run = document("bench", "--config", own_sweep(tmp_path), *options, code=1)
    assert [row["status"] for row in run["benchmarks"][0]["results"]] == ["timed_out"]


def test_output_is_written_as_cases_finish_and_is_whole_after_a_kill(tmp_path):
    sweep = own_sweep(tmp_path, csv_path="out", xlml_metrics_dir="out", trace_dir="out")
    (tmp_path / "hold-3").touch()
    started = document("bench", "--config", sweep, "--detach")
    wait_for(lambda: calls(tmp_path) == [1, 2, 3])
    out = tmp_path / "out"
    assert [row["n"] for row in read_table(out)] == ["1", "2"]
    os.kill(started["pid"], signal.SIGKILL)
    wait_for(lambda: control.open_run(started["run"]).status == "interrupted")
    for path in (*out.glob("*.tsv"), out / "metrics_report.jsonl"):
        path.write_bytes(path.read_bytes()[:-20])
    sweep.write_text("no longer a sweep")
    (tmp_path / "hold-3").unlink()

    document("resume", started["run"], cwd="/")

    assert calls(tmp_path) == [1, 2, 3, 3]
    assert [row["n"] for row in read_table(out)] == [line["n"] for line in report(out)] == [*"123"]
    assert (out / "benchmark_2" / "trace.txt").read_text() == "3"


def test_several_slots_give_the_table_in_order_and_exports_match_it(tmp_path):
    sweep = own_sweep(tmp_path, csv_path="out", xlml_metrics_dir="out")
    (tmp_path / "hold-1").touch()
    started = document("bench", "--config", sweep, "--devices", "cpu*2", "--detach")
    wait_for(lambda: len(control.open_run(started["run"]).trials) == 2)
    (tmp_path / "hold-1").unlink()
    mpconsole("attach", started["run"])

    assert [row["n"] for row in read_table(tmp_path / "out")] == [*"123"]
    mpconsole("export", started["run"], "--to", "copy")
    mpconsole("export", started["run"], "--format", "xlml", "--to", "copy/metrics_report.jsonl")
    assert read_table(tmp_path / "copy") == read_table(tmp_path / "out")
    assert report(tmp_path / "copy") == sorted(report(tmp_path / "out"), key=lambda d: d["n"])


def test_comparing_marks_regressions(tmp_path):
    for mark in ("slow-4", "fail-5"):
        (tmp_path / mark).touch()
    mpconsole("bench", "--config", own_sweep(tmp_path, (1, 2, 3, 4, 5)), "--retries", 0, code=1)
    (tmp_path / "slow-4").rename(tmp_path / "slow-2")
    (tmp_path / "fail-5").rename(tmp_path / "fail-3")
    mpconsole("bench", "--config", own_sweep(tmp_path, (6, 5, 4, 3, 2, 1)), "--retries", 0, code=1)

    compared = document("bench", "--compare", 1, 2, code=1)

    assert [(c["case"][-1], c["verdict"], c["change_percent"]) for c in compared["cases"]] == [
        ("3", "broke", None),
        ("2", "slower", 100),
        ("6", "missing", None),
        ("5", "fixed", None),
        ("4", "faster", -50),
        ("1", "same", 0),
    ]
    lenient = mpconsole("bench", "--compare", 1, 2, "--tolerance", "100%", code=1).stdout
    assert "BROKE" in lenient and "SLOWER" not in lenient
    assert "not passed: 1 failed" in mpconsole("bench", "--compare", 1, 1, code=1).stdout


def test_the_commands_ask_which_time_and_pass_no_unclear_case(tmp_path):
    (tmp_path / "own.py").write_text(
        "import os\n"
        "def step(trace_dir):\n"
        "    return {'compile_ms': 900, 'stepTimeUs': float(os.environ['US'])}"
    )
    sweep = write_sweep(tmp_path, entry("own.step", {}))
    for us in (10, 13):
        (warning,) = document("bench", "--config", sweep, "--env", f"US={us}")["warnings"]
    gate = ("bench", "--compare", 1, 2)

    assert "several times (compile_ms, stepTimeUs)" in warning
    assert warning in refusal(*gate) and warning in refusal("compare", 1, 2)
    assert "passed: every case" in mpconsole(*gate, "--metric", "compile_ms").stdout
    (case,) = document(*gate, "--metric", "stepTimeUs", code=1)["cases"]
    assert (case["verdict"], case["before_ms"]) == ("unclear", 0.01)
    shown = document("compare", 1, 2, "--metric", "stepTimeUs")
    assert shown["verdict"][0]["values"] == [None, False]


def test_rounds_go_in_passes_change_no_row_and_resume(tmp_path):
    sweep = own_sweep(tmp_path, (1, 2), csv_path="out", trace_dir="out")
    (tmp_path / "hold-2").touch()
    started = document("bench", "--config", sweep, "--rounds", 3, "--retries", 0, "--detach")
    wait_for(lambda: calls(tmp_path) == [1, 2])
    (tmp_path / "hold-2").rename(tmp_path / "hold-1")
    wait_for(lambda: calls(tmp_path) == [1, 2, 1])
    mpconsole("cancel", started["run"])
    (tmp_path / "hold-1").rename(tmp_path / "slow-1")
    (tmp_path / "fail-2").touch()

    (warning,) = document("resume", started["run"])["warnings"]

    assert calls(tmp_path) == [1, 2, 1, 1, 2, 1, 1]
    assert "n=2 was measured, but not when timed again" in warning
    assert [row["time_ms"] for row in read_table(tmp_path / "out")] == ["1.0", "2.0"]
    cases = document("bench", "--compare", 1, 1, code=1)["cases"]
    assert [(c["verdict"], c["after_ms"]) for c in cases] == [("unclear", 2), ("same", 2)]


def test_an_earlier_trace_is_kept(tmp_path):
    (trace := tmp_path / "out" / "benchmark_0" / "trace.txt").parent.mkdir(parents=True)
    trace.write_text("earlier")
    run = document("bench", "--config", own_sweep(tmp_path, [1], trace_dir="out"))
    (copy,) = control.open_run(run["run"]).folder.replaced.iterdir()
    assert (trace.read_text(), copy.read_text()) == ("1", "earlier")


def test_a_bucket_gets_the_output_and_is_never_a_local_folder(tmp_path, monkeypatch):
    bench = ("bench", "--config", own_sweep(tmp_path, [1]), "--output_path")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert "needs gcloud" in refusal(*bench, "gs://bucket/x")
    assert "cannot write to a s3:// address" in refusal(*bench, "s3://bucket/x")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.defpath}")
    install_tool(tmp_path / "bin", "gcloud", then="echo ERROR: no account >&2; exit 1")
    failed = document(*bench, "gs://bucket/x", code=1)
    assert "(ERROR: no account)" in failed["reason"]
    install_tool(tmp_path / "bin", "gcloud", then=f'[ $6 = gs://bucket/ ] && cp -r "$5" {tmp_path}')

    (uploaded,) = document("resume", failed["run"])["benchmarks"]

    assert uploaded["table"].startswith("gs://bucket/x/own.step/t_")
    assert (len(read_table(tmp_path / "x" / "own.step")), calls(tmp_path)) == (1, [1])
    assert "a gs:// address" in refusal("export", failed["run"], "--to", "gs://bucket/y")
    assert not list(tmp_path.glob("*:"))


def test_a_table_is_appended_to_and_a_report_keeps_what_others_wrote(tmp_path, monkeypatch):
    run = document("bench", "--config", own_sweep(tmp_path, range(1, 21)))
    results = case_results(control.open_run(run["run"]))
    rewrites = []
    write = tables.write_atomically
    monkeypatch.setattr(tables, "write_atomically", lambda *file: rewrites.append(write(*file)))
    table = tables.GrowingTable(tmp_path / "t_own.tsv", [])
    for result in results:
        table.add(result)
    assert (len(rewrites), len(read_table(tmp_path))) == (1, 20)

    (path := tmp_path / "metrics_report.jsonl").write_text('{"dimensions": {"n": "theirs"}}')
    for _ in range(2):
        xlml.catch_up(path, [xlml.report_line(results[0], "t")])
    assert [line["n"] for line in report(tmp_path)] == ["theirs", "1"]
