import json

import pytest

from mpconsole.core.bench.metrics import Headline
from mpconsole.core.bench.results import CaseResult
from mpconsole.core.bench.spec import SweepFile
from mpconsole.core.bench.sweep import sweep_of
from mpconsole.core.runs.journal import Trial
from mpconsole.tui.console.bench.figures import chart_of
from support.commands import mpconsole
from support.console import console
from support.sweeps import calls, entry, own_sweep, write_sweep

ANY_PARAMETERS = """
def step(**parameters):
    return {"ms": 1.0}

def step_calculate_metrics(ms):
    return {}, {"time_ms": ms}
"""


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


async def pick(c, text):
    await c.press("w")
    await c.shows("type to narrow")
    await c.type(text)
    await c.press("enter")


async def ended(c, id):
    await c.until(lambda: c.view.state and c.view.state.id == id and not c.view.state.active)
    await c.until(lambda: len(c.view.cases.rows) == len(c.view.state.trials))


@pytest.mark.parametrize("size", [(80, 24), (160, 48)])
async def test_the_plan_shows_before_any_run_and_a_bad_sweep_says_why(tmp_path, size):
    (tmp_path / "bad.yaml").write_text("benchmarks: [{benchmark_name: add, num_runs: '[/add]'}]")
    async with console("bench", size=size) as c:
        assert "38 cases" in await c.shows("gemm_multiple_run")
        await pick(c, "bad")
        await c.shows("'[/add]'")


async def test_run_rerun_and_compare(tmp_path):
    own_sweep(tmp_path)
    (tmp_path / "fail-2").touch()
    async with console("bench", size=(80, 24)) as c:
        await pick(c, "sweep.y")
        await c.shows("your own own.step")
        await c.press("s")
        await ended(c, "1")
        assert "6.00  TFLOP/s" in await c.shows("✗ failed")

        (tmp_path / "fail-2").unlink()
        (tmp_path / "calls").unlink()
        await c.press("f")
        await ended(c, "2")
        assert calls(tmp_path) == [2]

        (tmp_path / "slow-1").touch()
        await c.press("<")
        await ended(c, "1")
        c.view.cases.focus()
        await c.press("g", "space", "down", "space", "a")
        await ended(c, "3")
        assert calls(tmp_path) == [2, 1, 3]

        await c.press("C")
        await c.shows("compare run 3 with")
        await c.press("down", "enter")
        assert "+100.0 %" in await c.shows("SLOWER")


async def test_a_comparison_asks_which_of_several_times(tmp_path):
    (tmp_path / "own.py").write_text(
        "import os\ndef step(trace_dir): return {'load_s': 9, 'step_s': float(os.environ['S'])}"
    )
    sweep = write_sweep(tmp_path, entry("own.step", {}))
    for seconds in (1, 1.3):
        mpconsole("bench", "--config", sweep, "--env", f"S={seconds}")
    async with console("bench", size=(80, 24)) as c:
        await ended(c, "2")
        await c.press("C")
        await c.shows("compare run 2 with")
        await c.press("enter")
        await c.shows("compare own.step by")
        await c.press("down", "enter")
        assert "not passed" in await c.shows("unclear +30.0 %")


async def test_a_small_screen_shows_the_values_that_tell_cases_apart(tmp_path):
    (tmp_path / "own.py").write_text(ANY_PARAMETERS)
    sizes = {"a_long_name_that_never_varies": 7, "num_elements": [1048576, 1048577]}
    write_sweep(tmp_path, entry("own.step", sizes | {"another_long_name": ["left", "right"]}))
    async with console("bench", size=(80, 24)) as c:
        await pick(c, "sweep.y")
        await c.press("s")
        await ended(c, "1")
        text = await c.shows("1048577 right")
        assert all(case in text for case in ("1048576 left", "1048576 right", "1048577 left"))


def test_the_chart_has_a_series_and_a_roofline_for_each_dtype():
    sweep = sweep_of(
        SweepFile("", json.dumps({"benchmarks": [entry("own.f", {"n": [0, 1, 2]})]}), ())
    )
    headlines = [
        Headline(rate=1.0, unit="TFLOP/s", roof=2.0, size=100, dtype="bfloat16"),
        Headline(rate=3.0, unit="TFLOP/s", roof=4.0, size=900, dtype="bfloat16"),
        Headline(rate=0.5, unit="TFLOP/s", roof=1.0, size=100, dtype="float8", emulated=True),
    ]
    trials = [
        Trial(label="", point=0, outcome="measured", result={"headline": h}) for h in headlines
    ]

    chart = chart_of([CaseResult(sweep.case(n), trial) for n, trial in enumerate(trials)])

    assert [(s.name, s.line, [(p.x, p.y) for p in s.points]) for s in chart.series] == [
        ("bfloat16", False, [(100, 1e12), (900, 3e12)]),
        ("float8 emulated", False, [(100, 0.5e12)]),
        ("roofline", True, [(100, 2e12), (900, 4e12)]),
        ("", True, [(100, 1e12)]),
    ]
