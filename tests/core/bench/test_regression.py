"""`bench --against`."""

import math
import random
import re
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from mpconsole.core.bench.changes import Criteria
from mpconsole.core.bench.kind import KIND
from mpconsole.core.bench.regression import check_against
from mpconsole.core.bench.rounds import USUAL_ROUNDS
from mpconsole.core.bench.spec import BenchSpec, read_sweep_file
from mpconsole.core.bench.sweep import sweep_of
from mpconsole.core.bench.timings import Ratio, Round, Timing
from mpconsole.core.errors import InputError
from mpconsole.core.runs import control, results
from support.commands import mpconsole
from support.quick_search import ended
from support.stored_runs import stored_run
from support.sweeps import entry, write_sweep

GOLDEN = Path(__file__).parents[2] / "golden" / "runs"

# Case n takes 10 ms, or what the file `n` says: a time for each call, the last for all later ones.
MODULE = """
import pathlib

def step(n, trace_dir):
    script = pathlib.Path(__file__).with_name(str(n))
    first, *later = script.read_text().split() if script.exists() else ["10"]
    if later:
        script.write_text(" ".join(later))
    return {"time_ms": float(first)}
"""


def test_a_nightly_sweep(tmp_path):
    (tmp_path / "own.py").write_text(MODULE)
    sweep = write_sweep(tmp_path, entry("own.step", {"n": [1, 2, 3, 4]}))
    spec = BenchSpec(workdir=str(tmp_path), config=sweep.name, against="previous", retries=0)
    first = ended(control.start(spec))
    assert first.status == "done", first.reason
    assert results.document(first)["against"]["run"] is None

    # A burst outlasts all the rounds of case 1, and the sweep has gained a case.
    (tmp_path / "1").write_text("30 " * 6 + "10")
    write_sweep(tmp_path, entry("own.step", {"n": [1, 2, 3, 4, 5]}))
    second = ended(control.rerun(first))
    verdicts = [case["verdict"] for case in results.document(second)["against"]["figures"]]
    assert (second.status, verdicts) == ("done", ["not compared", *["same"] * 4])
    assert KIND.tables(second)[0].title == "No worse than run 1"

    for case, times in {"2": "20", "3": "broken", "4": "nan", "5": "14"}.items():
        (tmp_path / case).write_text(times)
    words = ("--config", sweep, "--against", "previous", "--tolerance", "50", "--retries", "0")
    done = mpconsole("bench", *words, code=3, cwd=tmp_path)
    assert re.findall(r"^WORSE .* own.step n=(\d)", done.stdout, re.M) == ["3", "2", "4"]
    assert "worse than run 2: own.step n=3 went from 10.0 ms to failed" in done.stderr
    assert "own.step n=2 went from 10.0 ms to 20.0 ms (+100.0 %)" in done.stderr


@pytest.mark.parametrize("name", ["v1-bench", "v2-bench"])
def test_a_yardstick_of_any_release_must_have_measured_a_case_of_the_sweep(
    tmp_path, private_home, name
):
    shutil.copytree(GOLDEN / name, private_home / "runs" / "1")
    spec = BenchSpec(workdir=str(tmp_path), config="sweep.yaml", against="1")

    def check(spec, m):
        write_sweep(tmp_path, entry("add", {"m": m, "n": 8}))
        check_against(spec, sweep_of(read_sweep_file(spec)))

    check(spec, 16)
    with pytest.raises(InputError, match="run 1 measured none of this sweep's cases"):
        check(spec, 32)
    with pytest.raises(InputError, match="run 2 has no result"):
        check(replace(spec, against=stored_run(spec, "failed").id), 16)


@pytest.mark.parametrize(("slowed", "least", "most"), [(1, 0, 0.05), (1.5, 0.95, 1), (2, 0.99, 1)])
def test_how_often_a_sweep_on_a_shared_host_has_a_slower_case(slowed, least, most):
    """Of 20 cases, one is `slowed`. Each is off by 5 % for a whole night, and a burst spoils a
    round in five. The further rounds that a slower case gets are left out."""
    draw = random.Random(0)

    def night(ms):
        ms *= math.exp(draw.gauss(0, 0.05))
        bursts = (draw.uniform(1, 3) if draw.random() < 0.2 else 1 for _ in range(USUAL_ROUNDS))
        times = [ms * burst * math.exp(draw.gauss(0, 0.02)) for burst in bursts]
        return Timing.of_rounds([Round(time, time) for time in times])

    def has_a_slower_case():
        ratios = [Ratio.between(night(1), night(ms)) for ms in (slowed, *[1] * 19)]
        return "slower" in map(Criteria().verdict, ratios)

    rate = sum(has_a_slower_case() for _ in range(400)) / 400
    print(f"one case of 20 takes {slowed} times as long: {rate:.1%}")
    assert least <= rate <= most
