import json
import os
import signal

import pytest

from mpconsole.core.autotune.kind import KIND
from mpconsole.core.autotune.spec import TuneSpec
from mpconsole.core.devices import locks
from mpconsole.core.devices.cards import find_cards
from mpconsole.core.errors import InputError
from mpconsole.core.runs import control
from mpconsole.core.runs.spec import build_spec
from support.commands import document, mpconsole, wait_for
from support.tuning import script_command
from support.vendor_tools import NVIDIA, install_tool


@pytest.fixture
def tune(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return "tune", "--command", script_command(tmp_path), "--retries", "0"


def blocks(run):
    return {row["shape"]["m"]: row["config"]["BLOCK"] for row in run["table"]}


def calls(folder):
    return (folder / "calls").read_text().splitlines()


def test_winners_come_with_the_timings_from_tritons_cache(tune, tmp_path):
    run = document(*tune, "--grid", "m=1,2,8,16", "--devices", "cpu*2")
    assert blocks(run) == {1: 16, 2: 16, 8: 32, 16: 32}
    assert [row["ms"] for row in run["table"]] == [0.5, 1.0, 2.0, 2.0]
    assert run["measurements"] == 12
    assert run["table"][0]["failures"][0]["cause"] == "out of resource: shared memory"
    (path, _) = document("export", run["run"], "--format", "vllm", "--to", "t.json")["files"]
    assert path == str(tmp_path / "t.json")
    assert json.loads((tmp_path / "t.json").read_text())["8"] == {
        "BLOCK": 32,
        "num_warps": 4,
        "num_stages": 3,
    }


def test_a_failed_shape_costs_no_other_and_can_be_tuned_again(tune, tmp_path):
    (tmp_path / "t.json").write_text('{"16": {"BLOCK": 999}}')
    for name in ("crash-2", "silent-4"):
        (tmp_path / name).touch()
    run = document(*tune, "--grid", "m=1..16*2", "--table", "t.json", code=1)
    assert blocks(run) == {1: 16, 8: 32, 16: 999}
    crashed, silent = (failed["cause"] for failed in run["failed"])
    assert "illegal memory access" in crashed
    assert "cache hit" in silent
    assert list(json.loads((tmp_path / "t.json").read_text())) == ["1", "8", "16"]

    for name in ("crash-2", "silent-4"):
        (tmp_path / name).unlink()
    again = document("rerun", run["run"], "--set", "only=failed")
    assert blocks(again) == {1: 16, 2: 16, 4: 16, 8: 32, 16: 999}
    assert again["table"][0]["ms"] == 0.5
    assert calls(tmp_path) == ["1", "2", "4", "8", "2", "4"]

    document("rerun", again["run"], "--set", "only=m=16")
    assert json.loads((tmp_path / "t.json").read_text())["16"]["BLOCK"] == 32


def test_a_killed_run_keeps_its_table_and_resumes_without_repeats(tune, tmp_path):
    (tmp_path / "hang-4").touch()
    run = document(*tune, "--grid", "m=1,2,4,8", "--table", "t.csv", "--detach")
    wait_for(lambda: (tmp_path / "calls").exists() and "4" in calls(tmp_path))
    wait_for(lambda: len((tmp_path / "t.csv").read_text().splitlines()) == 3)
    os.kill(run["pid"], signal.SIGKILL)
    wait_for(lambda: control.open_run(run["run"]).status == "interrupted")
    (tmp_path / "hang-4").unlink()
    assert blocks(document("resume", run["run"])) == {1: 16, 2: 16, 4: 16, 8: 32}
    assert calls(tmp_path) == ["1", "2", "4", "4", "8"]
    assert len((tmp_path / "t.csv").read_text().splitlines()) == 5


def test_a_grid_value_is_one_argument_and_meets_no_shell(tune, tmp_path):
    *start, command = tune[:3]
    mpconsole(*start, command + " {x} {{y}}", "--grid", "m=1", "--grid", "x=$(touch a); {m} '")
    assert calls(tmp_path) == ["1 $(touch a); {m} ' {y}"]
    assert not (tmp_path / "a").exists()


def test_saved_streams_give_a_row_for_each_kernel_and_no_false_winner(tmp_path, cases):
    logs = cases / "streams"
    old = (logs / "triton-3.1.log").read_text()
    ranks = "".join(f"[rank{rank}]: {old}" for rank in range(2))
    (tmp_path / "two.log").write_text(ranks * 2 + old.replace("_row", "_col"))
    (tmp_path / "none.log").write_text((logs / "triton-all-failed.log").read_text())
    run = document("tune", "--command", "cat {f}.log", "--grid", "f=two,none", cwd=tmp_path, code=1)
    found = [(row["kernel"][-3:], row["key"], row["ms"]) for row in run["table"]]
    assert found == [("row", None, None), ("row", "#2", None), ("col", None, None)]
    assert "all 2 candidates failed: out of resource" in run["failed"][0]["cause"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({}, "give one of"),
        ({"command": "true", "in_features": 8}, "give one of"),
        ({"command": "true {m}"}, r"has \{m\}, which the grid lacks"),
        ({"command": "true", "grid": "m=1,2"}, r"has no \{m\}"),
        ({"command": "no-such-program"}, "cannot run"),
        ({"command": "true", "budget": 0.1}, "--budget is for --strategy guided"),
        ({"command": "true", "arch": "sm80"}, "does not go with --command"),
        ({"command": "true", "strategy": "observe", "candidates": "B=1"}, "no --candidates"),
        ({"in_features": 8, "check_outputs": False}, "--no-check-outputs does not go with"),
        ({"in_features": 8, "start_from": "absent.json"}, "cannot read"),
        ({"command": "true {m}", "grid": "m=1", "only": "m=2"}, "picks no shape"),
        ({"command": "true", "table": "t.xlsx"}, "takes a .json"),
        ({"in_features": 0}, "in_features"),
        ({"in_features": 8, "mode": "both"}, "mode"),
        ({"in_features": 8, "grid": "bach=1"}, "did you mean 'batch'"),
        ({"in_features": 8, "table": "t.json"}, "holds one kernel"),
        ({"in_features": 8, "arch": "sm7"}, "unknown architecture"),
        ({"in_features": 8, "grid": "batch=1..5000"}, "over the limit"),
        ({"kernel": "absent.py"}, "cannot read"),
        ({"replay": "absent.csv"}, "cannot read"),
    ],
)
def test_bad_input_starts_no_run(tmp_path, values, cause):
    with pytest.raises(InputError, match=cause):
        control.start(build_spec(TuneSpec, values | {"workdir": str(tmp_path)}))
    assert control.list_runs() == ([], [])


def test_a_script_gets_truth_values_as_they_were_typed(tune, tmp_path):
    command = f"{script_command(tmp_path)} {{a}} {{b}}"
    run = document("tune", "--command", command, "--grid", "m=1 a=True b=false,true")
    assert calls(tmp_path) == ["1 True false", "1 True true"]
    assert [row["shape"]["b"] for row in run["table"]] == [False, True]


def test_inductors_cache_never_holds_an_earlier_result(tune, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "shared"))
    (tmp_path / "script.py").write_text(
        "import os\n"
        "os.makedirs(os.environ['TORCHINDUCTOR_CACHE_DIR'] + '/graph')  # fails on a hit\n"
        "print('AUTOTUNE mm(8x8, 8x8)\\n  mm 0.0100 ms 100.0% ')\n"
    )
    run = document(*tune, "--grid", "m=1,2")
    assert [row["config"] for row in run["table"]] == [{"choice": "mm"}] * 2


def test_a_path_meant_for_the_programs_python_cannot_break_ours(tune, tmp_path):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "msgspec.py").write_text("raise ImportError('for another Python')")
    with (tmp_path / "script.py").open("a") as script:
        script.write("assert os.environ['PYTHONPATH'].endswith(':theirs')")
    assert blocks(document(*tune, "--grid", "m=1", "--env", "PYTHONPATH=theirs")) == {1: 16}


def test_a_warm_worker_locks_one_free_card_and_a_command_the_whole_host(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", install_tool(tmp_path / "bin", "nvidia-smi", NVIDIA))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert KIND.devices(TuneSpec(in_features=8)) == "cuda:0"
    held = locks.try_lock([find_cards({}).visible[0].lock], locks.Holder())
    assert KIND.devices(TuneSpec(in_features=8)) == "cuda:1"
    os.close(*held.values())
    assert KIND.devices(TuneSpec(in_features=8, env={"TRITON_INTERPRET": "1"})) == "cpu"
    assert KIND.devices(TuneSpec(command="true")) is None


def test_a_tables_shapes_are_run_again_once_anything_that_the_script_imports_changes(
    tune, tmp_path
):
    (tmp_path / "kernels.py").write_text("DTYPE = 16")
    (tmp_path / "script.py").write_text("import kernels\n" + (tmp_path / "script.py").read_text())
    options = *tune, "--grid", "m=1,8", "--table", "t.json"
    first = document(*options)
    mpconsole("cache", "--clear")
    assert {row["status"] for row in document(*options)["table"]} == {"kept"}
    (tmp_path / "kernels.py").write_text("DTYPE = 32")
    assert {row["status"] for row in document(*options)["table"]} == {"done"}
    document("rerun", first["run"], "--set", "only=m=1", "--set", "table=other.json")
    assert calls(tmp_path) == ["1", "8"] * 3


def test_printed_kernels_of_one_name_stay_apart_and_a_printed_dtype_is_not_exported(tmp_path):
    def printed(config):
        return (
            f"Autotuning kernel forward with config {config}\n"
            "Triton autotuning for function forward,\nwith key as (8,),\nfinished after 0.1s,\n"
            f"best config selected: {config};\n"
        )

    (tmp_path / "log").write_text(printed("B: 16") * 2 + printed("B: 64, ACC: fp32"))
    run = document("tune", "--command", "cat log", cwd=tmp_path)
    assert [(row["key"], row["config"]["B"]) for row in run["table"]] == [
        ("(8,)", 16),
        ("(8,) #2", 64),
    ]
    assert "ACC=fp32" in mpconsole("export", run["run"], "--format", "json", code=2).stderr
