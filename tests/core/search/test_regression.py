"""`eval --against`."""

import asyncio
import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.measure.breakdown import Slice
from mpconsole.core.measure.reading import Reading
from mpconsole.core.measure.validation import Interval
from mpconsole.core.precision.plan import Plan, StoredPlan
from mpconsole.core.precision.targets import load_target
from mpconsole.core.runs import control, results
from mpconsole.core.runs.against import (
    against_document,
    against_reasons,
    against_tables,
    keep_yardstick,
)
from mpconsole.core.runs.folder import RunFolder
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.run import RunWriter
from mpconsole.core.runs.state import RunState
from mpconsole.core.search import facts
from mpconsole.core.search.gate import GIVEN, EvalResults
from mpconsole.core.search.regression import (
    check_against,
    judge_against,
    why_incomparable,
)
from mpconsole.core.search.spec import EvalSpec
from support.checkout import SMALL
from support.commands import wait_for
from support.inventories import decoder
from support.quick_search import ended, stand_in_search
from support.searching import Gate
from support.stored_evals import MODEL, TEXT, emulated
from support.stored_runs import stored_run

GOLDEN = Path(__file__).parents[2] / "golden" / "runs"

# It prints what `figures.json` says, and waits while a file named `hold` exists.
DEVICE = r"""
import json, os, random, sys, time
while os.path.exists("hold"):
    time.sleep(0.02)
figures = json.load(open("figures.json"))
print(f"Applied 9 weight dtype overrides from {sys.argv[1]}")
print(f"Avg. samples per second: {figures['speed'] * random.uniform(0.995, 1.005)}")
print(f"PCC: {figures['pcc']}")
"""


def measured_by_a_test(*readings, **settings):
    plan = Plan.all_high(MODEL, load_target("tt-xla"))
    trials = [
        Trial(label="config", point=GIVEN, outcome="measured", result=Reading(figures=figures))
        for figures in readings
    ]
    spec = EvalSpec(model=MODEL.model, command="true", against="1", **settings)
    return stored_run(spec, trials=trials, plan=StoredPlan.of(plan))


def judged(before, now):
    """Each figure's verdict."""
    keep_yardstick(now.folder, before)
    writer = RunWriter(now)
    asyncio.run(judge_against(now.spec(EvalSpec), SimpleNamespace(state=now, note=writer.note)))
    return {f["name"]: f["verdict"] for f in against_document(now)["against"]["figures"]}


def test_a_worse_run_is_told_what_got_worse_and_by_how_much():
    before, now = emulated(count=160), emulated(kl=1.5)

    assert judged(before, now) == {"kl": "worse", "top1_mean": "same"}

    (reason,), (table,) = against_reasons(now), against_tables(now)
    assert re.fullmatch(r"worse than run 1: KL went from 0.05\d+ to 0.07\d+ \(\+50.0 %\)", reason)
    assert table.title == "Worse than run 1, paired on 32 windows, emulated"
    assert [row[:2] for row in table.rows] == [("WORSE", "+50.0 %"), ("same", "+0.00 points")]
    shown = results.document(now)["against"]
    assert (shown["run"], shown["passed"]) == ("1", False)
    assert shown["figures"][0]["change_percent"] == pytest.approx(50)


def test_required_figures_and_further_corpora_are_judged_too():
    def corpora(code, notes):
        def text(name, kl, perplexity=20.0):
            figures = {"kl": Interval(kl, 0.9 * kl, 1.1 * kl)}
            return Slice(
                by="corpus", name=name, windows=32, figures=figures, original_perplexity=perplexity
            )

        return [text("a.txt", 0.05), text("code.py", code), text("notes.txt", 0.1, notes)]

    before = emulated(breakdown=corpora(0.1, 20.0))
    now = emulated(settings={"require": ("top1_p5>=50",)}, breakdown=corpora(0.2, 25.0))
    assert judged(before, now) == {
        "kl on code.py": "worse",
        "kl on notes.txt": "not compared",  # the original reads it otherwise, so it has changed
        **dict.fromkeys(("kl", "top1_mean", "top1_p5"), "same"),
    }


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"model": decoder(layers=2)}, "another model"),
        ({"model": replace(MODEL, model="made/Tiny-Instruct", revision="1")}, "another model"),
        ({"model": replace(MODEL, model="/copies/Tiny-Decoder", revision="1")}, "^$"),
        ({"intake": replace(TEXT, name="mine.txt", digest="b")}, "another text: mine.txt$"),
        ({"intake": replace(TEXT, digest="b")}, "which has changed since"),
        ({"settings": {"seed": 7}}, "it had --seed 7"),
        ({"settings": {"command": "true"}}, "by a test of your own, and not by the emulator"),
    ],
)
def test_only_a_run_of_the_same_model_and_text_can_be_a_yardstick(other, cause):
    assert re.search(
        cause, why_incomparable(EvalResults(emulated(**other)), EvalResults(emulated()))
    )


@pytest.mark.parametrize("name", ["v1-eval", "v2-eval-emulated"])
@pytest.mark.parametrize(("kl", "verdict"), [(0.6, "within noise"), (6, "worse")])
def test_a_run_of_an_earlier_release_serves(private_home, name, kl, verdict):
    before = RunState.load(RunFolder(shutil.copytree(GOLDEN / name, private_home / "runs" / "1")))
    model = facts.PLAN.of(before).inventory
    now = emulated(kl, count=20, model=model, settings=SMALL)
    assert judged(before, now)["kl"] == verdict
    assert "unpaired" in against_tables(now)[0].title


def test_own_figures_go_by_the_direction_of_their_bound_and_may_not_vanish():
    own = {"figure": {"stalls": r"stalls: (\S+)"}, "require": ("stalls<=100",)}
    before = measured_by_a_test(*[{"stalls": 10, "pcc": 0.99, "ttft_ms": 5}] * 3, **own)
    now = measured_by_a_test(*[{"stalls": 20, "pcc": 0.99, "top1_mean": 90}] * 3, **own)
    assert judged(before, now) == {
        "stalls": "worse",
        "ttft_ms": "worse",
        "top1_mean": "not compared",
        "pcc": "same",
    }
    with pytest.raises(InputError, match="whether more stalls is better"):
        check_against(replace(now.spec(EvalSpec), require=()))


def test_a_run_with_no_figure_in_common_does_not_pass():
    before = measured_by_a_test({"pcc": 0.99}, require=("pcc>=0.9",))
    with pytest.raises(InputError, match="nothing to compare"):
        judged(before, measured_by_a_test({"ttft_ms": 5}))


def test_a_device_is_read_until_its_noise_is_known():
    def readings(noise, require="pcc>=0.9", **settings):
        def device(point, call):
            return {"pcc": 0.999 - 0.01 * point.step, "tokens_per_second": 50 + noise * call}

        gate = Gate(device, applied=True, require=(require,), **settings)
        return len(gate.study.config(GIVEN).measured)

    assert [readings(0.1), readings(0, against="1"), readings(0.1, against="1")] == [2, 3, 5]
    assert readings(0.1, "pcc>=0.995", against="1") == 2  # it has failed already


def test_a_nightly_on_a_device(tmp_path):
    stand_in_search(tmp_path, layers=1)
    (tmp_path / "device.py").write_text(DEVICE)
    command = f"{sys.executable} -S device.py {{config}}"
    spec = EvalSpec(
        workdir=str(tmp_path),
        model="./Tiny",
        rules="*=LoFi:w=bfp4",
        command=command,
        against="previous",
    )

    def set_device(speed):
        (tmp_path / "figures.json").write_text(json.dumps({"speed": speed, "pcc": 0.99}))

    set_device(100)
    first = ended(control.start(spec))
    assert (first.status, results.document(first)["against"]["run"]) == ("done", None)
    assert "no good run of this spec yet" in first.warnings[-1]

    set_device(70)
    slow = ended(control.rerun(first))
    assert slow.status == "unmet"
    assert re.fullmatch(
        r"worse than run 1: tokens_per_second went .* \(-(29|30).\d %\)", slow.reason
    )

    # The failed night is no yardstick, and the one that is may be deleted before a resume.
    (tmp_path / "hold").touch()
    stopped = control.rerun(slow)
    wait_for(lambda: control.refresh(stopped) is None or stopped.running)
    control.cancel(stopped)
    with pytest.raises(InputError, match=r"^--against: run 3 has no result"):
        control.start(replace(spec, against="3"))
    control.delete(first)
    (tmp_path / "hold").unlink()
    resumed = ended(control.resume(stopped))
    assert (resumed.status, resumed.reason[:17]) == ("unmet", "worse than run 1:")
