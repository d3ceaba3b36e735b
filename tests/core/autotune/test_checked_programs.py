"""Real programs, through tuning and export: in the interpreter, and compiled for a pretend card."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import support
from mpconsole.backends.injected import card
from support.commands import document, mpconsole
from support.versions import older

pytestmark = pytest.mark.skipif(older("triton", "3.2"), reason="its autotuner takes no timer")

HEAD = """
import json, sys, torch, triton, triton.language as tl

ran = {}


def do_bench(launch, quantiles):
    ran.clear()
    launch()
    return [1 / ran["BLOCK"] / ran.get("SPEED", 1)] * 3


def autotune(*blocks, key=(), **fields):
    configs = [triton.Config({"BLOCK": b, **fields}, pre_hook=ran.update) for b in blocks]
    return triton.autotune(configs, key=[*key], do_bench=do_bench)
"""

# A block must divide the length, which is no part of the key.
DOUBLE = """
@autotune(%s)
@triton.jit
def forward(x, out, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at))


def double(n, dtype=torch.float32):
    x, out = torch.ones(n, dtype=dtype), torch.zeros(n, dtype=dtype)
    forward[lambda meta: (n // meta["BLOCK"],)](x, out)
    assert (out == 2).all()
    assert min(forward.configs_timings.values()) <= forward.configs_timings[forward.best_config]
    assert forward.bench_time >= 0 and forward.nargs is None
    return ran["BLOCK"]
"""

BOTH = """
import json, sys, torch, first, second

used = [first.double(128), first.double(96), first.double(128), second.double(96)]
if sys.argv[1:]:
    used.append(second.double(128))
json.dump([used, len(first.forward.configs), len(second.forward.configs)], open("used", "w"))
"""

SUMS = """
@autotune(32, 256, 512, key=["n"])
@triton.jit
def total(x, out, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out, tl.sum(tl.load(x + at, at < n, 0.0)))


@autotune(16, 32, ACC=tl.float32)
@triton.jit
def by_parts(x, parts, out, BLOCK: tl.constexpr, ACC: tl.constexpr):
    part = tl.sum(tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)).to(ACC))
    tl.store(parts + tl.program_id(0), part)
    tl.atomic_add(out, part)


for n in (20, 250):
    total[(1,)](torch.ones(n), torch.zeros(1), n)
out = torch.zeros(1)
by_parts[lambda meta: (64 // meta["BLOCK"],)](torch.ones(64), torch.empty(4), out)
assert out.item() == 64
"""

TMA = """
import torch, triton, triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor
from mpconsole.backends.autotune import Case, Kernel


def set_block(args):
    args["out"].block_shape = [args["BLOCK"], 32]


@triton.autotune([triton.Config({"BLOCK": b}, pre_hook=set_block) for b in (16, 32)], key=["n"])
@triton.jit
def ones(out, n, BLOCK: tl.constexpr):
    out.store([tl.program_id(0) * BLOCK, 0], tl.full((BLOCK, 32), 1.0, tl.float32))


def case(shape, device):
    out = torch.empty(n := shape["n"], 32, device=device)
    args = TensorDescriptor.from_tensor(out, [1, 1]), n
    grid = lambda meta: (n // meta["BLOCK"],)
    return Case(args=args, grid=grid, output=out, expected=torch.ones_like(out))


ONES = Kernel(ones, case)
"""

ON_A_PRETEND_CARD = """
import sys, pretend_triton_driver as driver, tma

case = tma.case({"n": int(sys.argv[1])}, "cpu")
tma.ones[case.grid](*case.args)
print(len(driver.timed), tma.ones.best_config.kwargs["BLOCK"])
"""

# The length reaches only the grid. The winner has a keyword that the first config lacks.
HALVES = """
blocks = {"BLOCK": 32}, {"BLOCK": 32, "SPEED": 2}


@triton.autotune([triton.Config(b, pre_hook=ran.update) for b in blocks], key=[], do_bench=do_bench)
@triton.jit
def fill(out, BLOCK: tl.constexpr, SPEED: tl.constexpr = 1):
    tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1.0)


for n in (128, 96):
    fill[lambda meta: (n // meta["BLOCK"],)](out := torch.zeros(128))
    print(int(out.sum()), *fill.best_config.kwargs.values())
"""

# Each kernel writes something that a wrong config writes too.
UNTELLING = """
@autotune(16, 32)
@triton.jit
def warmed_up(x, out, done, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at))
    tl.store(done, 1.0)


@autotune(16, 32)
@triton.jit
def grouped(addresses, done, BLOCK: tl.constexpr):
    out = tl.load(addresses).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), 1.0)
    tl.store(done, 1.0)


grid, out = lambda meta: (96 // meta["BLOCK"],), torch.zeros(96)
warmed_up[grid](torch.zeros(96), out, torch.zeros(1))
grouped[grid](torch.tensor([out.data_ptr()]), torch.zeros(1))
"""

WITH_DTYPES = """
import pretend_triton_driver, torch, triton, triton.language as tl


@triton.autotune([triton.Config({"ACC": each}) for each in (tl.float32, tl.float16)], key=["n"])
@triton.jit
def rounded(x, n, ACC: tl.constexpr):
    tl.store(x, tl.load(x).to(ACC))


rounded[(1,)](torch.ones(4), 4)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "compiled"))


def pinned(*arguments):
    env = os.environ | {"PYTHONPATH": "pinned"}
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "mpconsole:" not in done.stderr, done.stderr
    return done.stdout


def test_an_added_config_goes_only_to_the_launches_on_which_it_was_checked(tmp_path):
    Path("first.py").write_text(HEAD + DOUBLE % "16, 32")
    Path("second.py").write_text(HEAD + DOUBLE % "8")
    Path("both.py").write_text(BOTH)
    run = document("tune", "--command", "{python} both.py", "--candidates", "BLOCK=64")
    rows = [(row["module"], row["config"]["BLOCK"], len(row["failures"])) for row in run["table"]]
    assert rows == [("first", 64, 0), ("second", 8, 1)]
    assert json.loads(Path("used").read_text()) == [[64, 32, 64, 8], 2, 1]

    mpconsole("export", run["run"], "--format", "pinned", "--force")
    pinned("both.py", "and more")
    assert json.loads(Path("used").read_text()) == [[64, 32, 64, 8, 8], 2, 1]


def test_a_pinned_config_has_all_its_keywords_and_the_grid_that_it_was_checked_on():
    Path("halves.py").write_text(HEAD + HALVES)
    run = document("tune", "--command", "{python} halves.py", "--candidates", "BLOCK=64")
    mpconsole("export", run["run"], "--format", "pinned", "--force")
    assert pinned("halves.py").splitlines() == ["128 64 2", "96 32 2"]


def test_an_added_config_cannot_win_on_zeros_or_by_writing_where_nothing_is_compared():
    Path("untelling.py").write_text(HEAD + UNTELLING)
    run = document("tune", "--command", "{python} untelling.py", "--candidates", "BLOCK=64")
    assert [row["config"]["BLOCK"] for row in run["table"]] == [32, 32]
    zeros, addresses = (row["failures"][0]["cause"] for row in run["table"])
    assert zeros.startswith("wrong result: 32 of the 96 values of out")
    assert addresses.startswith("cannot be checked: the kernel stores to addresses")


@pytest.mark.skipif(older("triton", "3.4"), reason="the pretend driver is a newer Triton's")
def test_a_program_whose_configs_are_not_json_can_be_observed(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    shutil.copy(Path(support.__path__[0], "pretend_triton_driver.py"), tmp_path)
    Path("dtypes.py").write_text(WITH_DTYPES)
    run = document("tune", "--command", "{python} dtypes.py", "--strategy", "observe")
    assert [(row["config"]["ACC"], row["ms"]) for row in run["table"]] == [("fp32", None)]


def test_a_tables_shape_is_run_again_once_a_file_of_settings_changes():
    Path("sized.py").write_text(
        HEAD + DOUBLE % "16, 32" + 'double(64, getattr(torch, json.load(open("model.json"))))'
    )
    tune = "tune", "--command", "{python} sized.py", "--table", "t.csv", "--force"
    for dtype, status in [("float32", "done"), ("float32", "kept"), ("float16", "done")]:
        Path("model.json").write_text(json.dumps(dtype))
        rows = [row for row in document(*tune)["table"] if dtype in row["key"]]
        assert [row["status"] for row in rows] == [status]


def test_a_disputed_key_fails_alone_and_scratch_space_can_be_marked():
    Path("sums.py").write_text(HEAD + SUMS)
    run = document("tune", "--command", "{python} sums.py", "--scratch", "by_parts.parts", code=1)
    assert [row["kernel"] for row in run["table"]] == ["total", "by_parts"]
    (failed,) = run["failed"]
    assert failed["key"].startswith("(250,")
    assert "on out: BLOCK=256 and BLOCK=512 agree; BLOCK=32 stands alone" in failed["cause"]

    export = "export", run["run"], "--force", "--format"
    assert "ACC=fp32, which is not plain data" in mpconsole(*export, "json", code=2).stderr
    assert "configs of total disagree" in mpconsole(*export, "python", code=2).stderr
    assert "disagree on 1 keys" in mpconsole(*export, "pinned").stderr
    total, _ = json.loads(Path("pinned/winners.json").read_text())["kernels"]
    assert [key["n"] for key in total["disputed"]] == [250]


@pytest.mark.skipif(older("triton", "3.5"), reason="its interpreter has no descriptors")
def test_a_hook_sets_a_descriptors_block_before_anything_is_compiled(tmp_path, monkeypatch):
    Path("tma.py").write_text(TMA)
    run = document("tune", "--kernel", "tma.py", "--grid", "n=64", "--arch", "sm90")
    assert (run["table"][0]["failures"], run["measurements"]) == ([], 2)

    monkeypatch.delenv("TRITON_INTERPRET")
    shutil.copy(Path(support.__path__[0], "pretend_triton_driver.py"), tmp_path)
    Path("card.py").write_text(ON_A_PRETEND_CARD)
    cache = f"TRITON_CACHE_DIR={tmp_path / 'compiled'}"
    run = document("tune", "--command", "{python} card.py 64", "--env", cache)
    assert (run["table"][0]["config"]["BLOCK"], run["table"][0]["registers"]) == (16, 42)
    mpconsole("export", run["run"], "--format", "pinned")
    assert pinned("card.py", "128") == "0 16\n"


def test_the_driver_and_the_power_limit_come_from_the_vendors_tool(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho GPU-a, 580.1, 700.00 W\necho GPU-b, 580.1, 350.00 W\n")
    tool.chmod(0o755)
    assert card.driver_and_power.__wrapped__() == "580.1, 350.00 W; 580.1, 700.00 W"
    monkeypatch.setattr(card, "_uuid", lambda: "b")
    assert card.driver_and_power.__wrapped__() == "580.1, 350.00 W"
