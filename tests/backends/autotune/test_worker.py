import os
import signal
import subprocess
import sys

import pytest

from mpconsole.core.runs import control
from support.commands import document, mpconsole, wait_for
from support.versions import older

KERNELS = """
import os, time, torch, triton, triton.language as tl
from mpconsole.backends.autotune import Case, Kernel


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if FAULT != "idle":
        factor = 3 if FAULT == "wrong" else 2
        tl.store(out + places, tl.load(x + places, places < n) * factor, places < n)


def double_case(shape, device):
    n = shape["n"]
    x = torch.rand(n, device=device) + 1
    out = torch.empty_like(x)

    def grid(meta):
        with open("launches", "a") as launches:
            print(os.getpid(), n, meta["BLOCK"], file=launches)
        if meta["BLOCK"] == int(os.environ.get("WEDGES_AT", 0)) and not os.path.exists("mended"):
            open("wedged", "w").close()
        if os.path.exists("wedged"):
            raise RuntimeError("the card does not answer")
        if meta["FAULT"] == "abort":
            os.abort()
        while meta["FAULT"] == "hang" or os.path.exists(f"hang-{n}"):
            time.sleep(0.05)
        return (triton.cdiv(n, meta["BLOCK"]),)

    return Case(args=(x, out, n), grid=grid, output=out, expected=x * 2)


DOUBLE = Kernel(double, double_case, [{"BLOCK": 16, "FAULT": "none"}])
"""

SQUARE = """
@triton.autotune([triton.Config({"K": depth}) for depth in (16, 512, 24)], key=[])
@triton.jit
def square(x, out, K: tl.constexpr):
    rows, depth = tl.arange(0, 64), tl.arange(0, K)
    a = tl.load(x + rows[:, None] * 16 + depth[None, :], depth[None, :] < 16, 0.0)
    b = tl.load(x + rows[None, :] * 16 + depth[:, None], depth[:, None] < 16, 0.0)
    tl.store(out + rows[:, None] * 64 + rows[None, :], tl.dot(a, b))


def square_case(shape, device):
    x, out = torch.rand(64, 16, device=device).half(), torch.empty(64, 64, device=device)
    return Case(args=(x, out), grid=(1,), output=out, expected=x.float() @ x.float().T)


SQUARE = Kernel(square, square_case)
"""

HOOKED = """
import torch, triton, triton.language as tl
from mpconsole.backends.autotune import Case, Kernel


def clear(args):
    args["largest"].fill_(-args["BLOCK"])


@triton.heuristics({"SCALE": lambda args: args["n"] // 20})
@triton.autotune(
    [triton.Config({"BLOCK": 16, "SLIP": slip}, pre_hook=clear) for slip in (0, 1)],
    key=["n"],
    reset_to_zero=["total"],
)
@triton.jit
def both(x, total, largest, n, SCALE: tl.constexpr, BLOCK: tl.constexpr, SLIP: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < n, 0)
    tl.atomic_add(total, SCALE * tl.sum(values))
    tl.atomic_max(largest, tl.max(values) + SLIP)


def case(shape, device):
    x = torch.arange(n := shape["n"], dtype=torch.int32, device=device)
    outputs = [torch.empty((), dtype=torch.int32, device=device) for _ in range(2)]
    grid = lambda meta: (triton.cdiv(n, meta["BLOCK"]),)
    return Case(args=(x, *outputs, n), grid=grid, output=outputs, expected=[2 * x.sum(), x.max()])


BOTH = Kernel(both, case)
"""

IN_PLACE = """
import pathlib, torch, triton, triton.language as tl
from mpconsole.backends.autotune import Case, Kernel


def prune(configs, args, **keywords):
    return [config for config in configs if 4 * config.kwargs["BLOCK"] >= args["n"]]


@triton.autotune(
    [triton.Config({"BLOCK": block}) for block in (8, 16, 32)],
    key=["n"],
    restore_value=["x"],
    prune_configs_by={"early_config_prune": prune},
)
@triton.jit
def bump(x, n, step, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + step, at < n)


def case(shape, device):
    x, step = torch.rand(shape["n"], device=device), int(pathlib.Path("step.txt").read_text())
    grid = lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)
    return Case(args=(x, len(x), step), grid=grid, output=x, expected=x + step)


BUMP = Kernel(bump, case)
"""

AUTOTUNED_SCRIPT = """
import sys, torch, triton, triton.language as tl

times = iter([3.0, 1.0, 1.0, 2.0])


def do_bench(launch, quantiles):
    launch()
    return [next(times)] * 3


configs = [triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 64}, num_warps=2)]


@triton.autotune(configs, key=["n"], do_bench=do_bench)
@triton.jit
def fill(out, n, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), 1.0, tl.arange(0, BLOCK) < n)


for n in (int(sys.argv[1]), 9, 9):
    fill[(1,)](torch.empty(n), n)
"""


TUNES_WITHOUT_A_GPU = not older("triton", "3.4")
needs_tritons_autotuner = pytest.mark.skipif(
    not TUNES_WITHOUT_A_GPU, reason="this Triton's autotuner needs a GPU"
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "kernels.py").write_text(KERNELS + SQUARE * TUNES_WITHOUT_A_GPU)


def launches(folder):
    path = folder / "launches"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def test_bad_candidates_are_recorded_and_skipped_and_a_bad_shape_costs_no_other(tmp_path):
    run = document(
        *("tune", "--kernel", "kernels.py:DOUBLE", "--grid", "n=-1,40"),
        *("--candidates", "FAULT=abort,hang,none,idle,wrong"),
        *("--strategy", "exhaustive", "--timeout", "6"),
        code=1,
    )
    (row,) = run["table"]
    assert (row["kernel"], row["config"]) == ("double", {"BLOCK": 16, "FAULT": "none"})
    causes = {failure["config"]["FAULT"]: failure["cause"] for failure in row["failures"]}
    assert "signal 6" in causes["abort"]
    assert causes["hang"] == "hung: stopped after 6 s"
    assert "40 of them unwritten" in causes["idle"]
    assert causes["wrong"] == "wrong result: 40 of 40 values differ from PyTorch's"
    assert len({pid for pid, *_ in launches(tmp_path)}) == 3
    assert "cannot make its inputs" in run["failed"][0]["cause"]
    assert run["measurements"] == 6


def test_no_shape_gets_a_winner_while_a_hung_card_hides_its_other_configs(tmp_path):
    stopped = document(
        *("tune", "--kernel", "kernels.py:double", "--grid", "n=10,20,30"),
        *("--candidates", "BLOCK=16..64*2", "--strategy", "exhaustive", "--env", "WEDGES_AT=64"),
        code=1,
    )
    assert ("--reset-command" in stopped["reason"], stopped["table"]) == (True, [])
    (tmp_path / "wedged").rename(tmp_path / "mended")
    resumed = document("resume", stopped["run"])
    assert [(row["measurements"], row["failures"]) for row in resumed["table"]] == [(3, [])] * 3


def test_a_card_that_hangs_at_the_last_config_stops_the_run_and_an_edit_bars_its_resume(tmp_path):
    stopped = document(
        *("tune", "--kernel", "kernels.py:double", "--grid", "n=10"),
        *("--candidates", "BLOCK=16,64", "--strategy", "exhaustive", "--env", "WEDGES_AT=64"),
        code=1,
    )
    assert ("--reset-command" in stopped["reason"], stopped["table"]) == (True, [])
    (tmp_path / "wedged").rename(tmp_path / "mended")
    (tmp_path / "kernels.py").write_text(KERNELS.replace("3 if FAULT", "4 if FAULT"))
    assert (
        "has changed since this run began" in document("resume", stopped["run"], code=2)["reason"]
    )


def test_restore_value_pruning_and_a_cases_data_file_count(tmp_path):
    (tmp_path / "in_place.py").write_text(IN_PLACE)
    for step in ("1", "2"):
        (tmp_path / "step.txt").write_text(step)
        run = document(
            "tune", "--kernel", "in_place.py", "--grid", "n=40", "--strategy", "exhaustive"
        )
        (row,) = run["table"]
        assert [(each["config"]["BLOCK"], each["cause"]) for each in row["failures"]] == [
            (8, "dropped: the kernel's own pruning rules it out")
        ]
        assert (run["measurements"], run["reused"], row["module"]) == (3, 0, "in_place")


def test_a_resume_repeats_no_measurement(tmp_path):
    (tmp_path / "hang-99").touch()
    run = document(
        *("tune", "--kernel", "kernels.py:double", "--grid", "n=10,30,99"),
        *("--candidates", "BLOCK=16..64*2", "--detach"),
    )
    wait_for(lambda: ["99"] in [launch[1:2] for launch in launches(tmp_path)])
    os.kill(run["pid"], signal.SIGKILL)
    wait_for(lambda: control.open_run(run["run"]).status == "interrupted")
    before = launches(tmp_path)
    (tmp_path / "hang-99").unlink()
    resumed = document("resume", run["run"])
    assert len(resumed["table"]) == 3
    finished = {(n, block) for _, n, block in before if n != "99"}
    assert finished
    assert not finished & {(n, block) for _, n, block in launches(tmp_path)[len(before) :]}
    assert resumed["measurements"] == len({(n, block) for _, n, block in launches(tmp_path)})


@needs_tritons_autotuner
def test_configs_that_the_compiler_or_shared_memory_rule_out_are_dropped():
    run = document("tune", "--kernel", "kernels.py:SQUARE", "--arch", "sm86")
    (row,) = run["table"]
    assert row["config"]["K"] == 16
    causes = {failure["config"]["K"]: failure["cause"] for failure in row["failures"]}
    assert causes[512] == "dropped: needs 131,072 bytes of shared memory, of 101,376"
    assert "power of 2" in causes[24]


@needs_tritons_autotuner
@pytest.mark.parametrize("arch", ["sm100", "sm120", "gfx90a", "gfx950"])
def test_a_compiled_winner_has_its_registers_and_spills(arch):
    run = document("tune", "--kernel", "kernels.py:DOUBLE", "--grid", "n=40", "--arch", arch)
    (row,) = run["table"]
    assert (0 < row["registers"] < 64, row["spills"]) == (True, 0)


def test_hooks_heuristics_and_several_outputs_work_as_under_tritons_autotuner(tmp_path):
    (tmp_path / "hooked.py").write_text(HOOKED)
    run = document(
        *("tune", "--kernel", "hooked.py", "--grid", "n=40", "--candidates", "BLOCK=32"),
        *("--table", "tuned.py", "--force"),
    )
    (row,) = run["table"]
    assert (row["config"]["BLOCK"], row["config"]["SLIP"]) == (32, 0)
    assert [failure["cause"][-10:] for failure in row["failures"]] == ["(output 2)"]
    if TUNES_WITHOUT_A_GPU:
        example = (
            "import hooked; from tuned import *; case = hooked.case({'n': 40}, 'cpu');"
            "[out.zero_() for out in case.output];"
            "untuned(hooked.both)[case.grid](*case.args, **lookup(n=50).all_kwargs());"
            "print(case.output[0].item())"
        )
        assert subprocess.check_output([sys.executable, "-c", example]) == b"1560\n"


def test_a_new_candidate_is_all_that_is_measured_until_the_source_changes(tmp_path):
    def tune(blocks, *options):
        kernel = "--kernel", "kernels.py:DOUBLE", "--grid", "n=10,30", "--force"
        run = document("tune", *kernel, "--candidates", f"BLOCK={blocks}", *options)
        return run["measurements"], run["reused"]

    assert tune("16,32", "--table", "t.csv") == (4, 0)
    assert tune("16,32,64", "--table", "t.csv") == (2, 4)
    assert tune("64,16") == (0, 4)
    (tmp_path / "kernels.py").write_text(KERNELS.replace("3 if FAULT", "4 if FAULT"))
    assert tune("16,32", "--table", "t.csv") == (4, 0)


def test_a_file_that_cannot_be_loaded_is_bad_input(tmp_path):
    (tmp_path / "broken.py").write_text("import absent_module")
    said = mpconsole("tune", "--kernel", "broken.py", code=2).stderr
    assert "No module named 'absent_module'" in said.splitlines()[-1]


@needs_tritons_autotuner
def test_the_installed_tritons_own_stream_is_understood(tmp_path):
    (tmp_path / "script.py").write_text(AUTOTUNED_SCRIPT)
    run = document("tune", "--command", "{python} script.py 5", "--strategy", "observe")
    found = [
        (row["kernel"], row["config"]["BLOCK"], row["config"]["num_warps"]) for row in run["table"]
    ]
    assert found == [("fill", 64, 2), ("fill", 16, 4)]
    assert run["timing"] == "interpreted"


def test_without_triton_it_says_what_to_install(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['triton'] = None")
    run = document("tune", "--in-features", 64, "--env", f"PYTHONPATH={tmp_path}", code=2)
    assert run["reason"].endswith("lacks: pip install triton")
