"""Real programs, unmodified, in Triton's interpreter. Their own timers make up the times."""

import json
import os
import subprocess
import sys

import pytest

from support.commands import document, mpconsole

PROGRAM = """
import json, math, os, sys, time, torch, triton, triton.language as tl

ran = {}
SIZES = (16, 32, 64, 128)
WARPS = (2, 4, 8)


def note(name, *words):
    with open(name, "a") as file:
        print(*words, file=file)


def before(args):
    ran.update(args)


def do_bench(launch, quantiles):
    launch()
    n, a, b, warps = (ran[name] for name in ("n", "A", "B", "num_warps"))
    note("timed", n, a, b, warps)
    if os.environ.get("ABORTS") == f"{a} {b}":
        os.abort()
    while os.environ.get("HANGS") == f"{a} {b}":
        time.sleep(0.05)
    best = 16 if n < 64 else 32 if n < 512 else 64
    apart = (math.log2(a / best), math.log2(b / 64), math.log2(warps / 4))
    return [n * (1 + sum(w * d**2 for w, d in zip((0.3, 0.2, 0.1), apart)))] * 3


def prune(configs, args, **keywords):
    return [c for c in configs if args["n"] >= 16 or c.kwargs["A"] > 16]


configs = [
    triton.Config({"A": a, "B": b}, num_warps=warps, pre_hook=before)
    for a in SIZES for b in SIZES for warps in WARPS
]


@triton.heuristics({"SCALE": lambda args: 2})
@triton.autotune(
    configs,
    key=["n"],
    reset_to_zero=["total"],
    prune_configs_by={"early_config_prune": prune},
    do_bench=do_bench,
)
@triton.heuristics({"STEP": lambda args: args["A"] * args["B"]})
@triton.jit
def add_up(x, total, n, SCALE: tl.constexpr, A: tl.constexpr, B: tl.constexpr, STEP: tl.constexpr):
    at = tl.program_id(0) * STEP + tl.arange(0, STEP)
    tl.atomic_add(total, SCALE * tl.sum(tl.load(x + at, at < n, 0.0)))


for n in map(int, sys.argv[1:]):
    total = torch.zeros(1)
    add_up[lambda meta: (triton.cdiv(n, meta["STEP"]),)](torch.ones(n), total, n)
    assert total.item() == 2 * n, total
    note("used", n, ran["A"], ran["B"], ran["num_warps"])
"""

SMALL = PROGRAM.replace("(16, 32, 64, 128)", "(16, 64)").replace("(2, 4, 8)", "(4,)")
KEYS = {32: 16, 64: 32, 128: 32, 256: 32, 512: 64, 1024: 64}

PLAIN = """
import os
os.environ["TRITON_INTERPRET"] = "1"
import torch, triton, triton.language as tl


@triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 32)], key=["n"])
@triton.jit
def count(out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(out + at, at < n) + 1, at < n)


count[(1,)](torch.zeros(32), 32)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    (tmp_path / "program.py").write_text(SMALL)


def tune(arguments, *options, **expected):
    return document("tune", "--command", f"{{python}} program.py {arguments}", *options, **expected)


def taken(folder, name):
    """The lines that the program has noted since they were last taken."""
    (path := folder / name).touch()
    lines = [tuple(map(int, line.split())) for line in path.read_text().splitlines()]
    path.unlink()
    return lines


def winners(run):
    return [(row["config"]["A"], row["config"]["B"]) for row in run["table"]]


def deployed(*arguments, first=()):
    path = [*first, "pinned", *filter(None, [os.environ.get("PYTHONPATH")])]
    command = [sys.executable, "program.py", *map(str, arguments)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
    return subprocess.run(command, env=env, check=True, capture_output=True, text=True).stderr


def test_a_program_is_steered_in_a_third_of_the_timings_and_then_times_nothing(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    run = tune(" ".join(map(str, KEYS)), "--strategy", "guided")
    right = [(n, a, 64, 4) for n, a in KEYS.items()]
    assert taken(tmp_path, "used") == right
    assert winners(run) == [(a, 64) for a in KEYS.values()]
    assert len(taken(tmp_path, "timed")) == run["measurements"] + run["retimings"] <= 48 * 6 / 3
    assert (run["timing"], run["retuning"], run["warnings"]) == ("interpreted", {}, [])

    assert "--force" in mpconsole("export", run["run"], "--format", "pinned", code=2).stderr
    mpconsole("export", run["run"], "--format", "pinned", "--force")
    assert not deployed(*KEYS, 700, 8)
    # The nearest key to 8 is 32, whose winner the kernel prunes there.
    assert taken(tmp_path, "used") == [*right, (700, 64, 64, 4), (8, 32, 64, 4)]
    assert taken(tmp_path, "timed") == []


def test_pinned_winners_give_way_on_another_device_or_source(tmp_path):
    run = tune("37 50 100")
    assert run["retuning"] == {"add_up": {"n": [37, 50, 100]}}
    assert "tunes again for every new n" in mpconsole("show", run["run"]).stdout
    mpconsole("export", run["run"], "--format", "pinned", "--force")
    taken(tmp_path, "timed")
    (tmp_path / "program.py").write_text("# A remark moves every line.\n" + SMALL)
    assert not deployed(37) and not taken(tmp_path, "timed")

    (tmp_path / "program.py").write_text(SMALL.replace("SCALE * tl.sum", "2 * tl.sum"))
    assert deployed(37, 50).count("has changed since it was pinned") == 1
    assert len(taken(tmp_path, "timed")) == 8

    (tmp_path / "program.py").write_text(SMALL)
    file = tmp_path / "pinned" / "winners.json"
    file.write_text(file.read_text().replace('"cpu"', '"NVIDIA H100"'))
    assert deployed(37, 50).count("has no winners for cpu") == 1
    assert len(taken(tmp_path, "timed")) == 8
    mpconsole("export", run["run"], "--format", "pinned", "--force")
    assert [each["device"] for each in json.loads(file.read_text())["kernels"]] == [
        "NVIDIA H100",
        "cpu",
    ]


def test_a_new_candidate_costs_only_its_own_timings_even_with_a_table(tmp_path):
    options = "--grid", "n=32,128", "--table", "t.csv", "--force", "--strategy", "guided"
    assert winners(tune("{n}", *options))[0] == (16, 64)
    taken(tmp_path, "timed")
    assert {row["status"] for row in tune("{n}", *options)["table"]} == {"kept"}

    run = tune("{n}", *options, "--candidates", "A=32 B=64")
    assert taken(tmp_path, "timed") == [(32, 32, 64, 4), (128, 32, 64, 4)]
    assert (run["measurements"], winners(run)) == (2, [(16, 64), (32, 64)])
    assert run["reused"] > 2
    assert ",32,64,4," in (tmp_path / "t.csv").read_text()
    mpconsole("export", run["run"], "--format", "pinned", "--force")
    taken(tmp_path, "used")
    deployed(128)
    assert (taken(tmp_path, "used"), taken(tmp_path, "timed")) == ([(128, 32, 64, 4)], [])
    run = tune("32", "--fresh", "--candidates", "C=1")
    assert run["measurements"] == 4
    assert run["warnings"][0].startswith("--candidates has C, and the configs only A, B")


def test_a_candidate_that_aborts_or_hangs_is_skipped_on_the_relaunch(tmp_path):
    faults = "--env", "ABORTS=16 16", "--env", "HANGS=64 16", "--candidate-timeout", "5"
    run = tune("32 512", *faults, "--retries", "0")
    assert winners(run) == [(16, 64), (64, 64)]
    aborted, hung = (failure["cause"] for failure in run["table"][0]["failures"])
    assert "signal 6" in aborted
    assert "hung" in hung
    timed = [(a, b) for _, a, b, _ in taken(tmp_path, "timed")]
    assert timed.count((16, 16)) == timed.count((64, 16)) == 1


def test_ranks_share_one_winner_and_the_users_sitecustomize_still_runs(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("open('customised', 'a').write('1\\n')")
    rank = f"{sys.executable} program.py 32"
    run = document("tune", "--command", f"PYTHONPATH=site sh -c '{rank} & {rank}; wait'")
    assert winners(run) == [(16, 64)]
    assert taken(tmp_path, "used") == [(32, 16, 64, 4)] * 2
    assert len(taken(tmp_path, "timed")) == 4
    assert len(taken(tmp_path, "customised")) == 2


def test_a_script_needs_no_timer_and_a_wrong_config_cannot_win(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    (tmp_path / "program.py").write_text(PLAIN)
    run = tune("", "--candidates", "BLOCK=16", "--table", "t.csv")
    (row,) = run["table"]
    (failure,) = row["failures"]
    assert failure["config"]["BLOCK"] == 16
    assert failure["cause"].startswith("wrong result: 16 of the 32 values of out")
    assert run["timing"] == "interpreted"
    assert not (tmp_path / "t.csv").exists()

    run = tune("", "--check-outputs", "--candidates", "BLOCK=16,8")
    assert run["measurements"] == 1
    assert [failure["config"]["BLOCK"] for failure in run["table"][0]["failures"]] == [16, 8]


def test_an_autotuner_with_ways_of_its_own_is_only_observed(tmp_path):
    own = """
class Own(triton.runtime.Autotuner):
    def run(self, *args, **keywords):
        self.nargs = dict(zip(self.arg_names, args))
        best = min(self.configs, key=lambda c: self._bench(*args, config=c, **keywords))
        return self.fn.run(*args, **keywords, **best.all_kwargs())

count.__class__ = Own
count[(1,)]"""
    (tmp_path / "program.py").write_text(PLAIN.replace("\ncount[(1,)]", own))
    run = tune("", "--strategy", "guided")
    assert run["measurements"] == 2
    assert run["warnings"] == [
        "the autotuner Own chooses in a way of its own, and was only observed"
    ]
    refused = mpconsole("export", run["run"], "--format", "pinned", "--force", code=2)
    assert "this run has none" in refused.stderr
