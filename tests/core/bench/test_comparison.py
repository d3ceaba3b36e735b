"""Verdicts and the gate, on runs whose journals are written here."""

import json
from pathlib import Path

import msgspec
import pytest

from mpconsole.core.bench.builtin import builtins
from mpconsole.core.bench.changes import Criteria, SeveralFigures, default_margin
from mpconsole.core.bench.comparison import compare, gate_document, passes, side_by_side
from mpconsole.core.bench.metrics import builtin_metrics, reported_metrics, round_of_each_step
from mpconsole.core.bench.protocol import Reported, Timed
from mpconsole.core.bench.results import SKIPPED, FurtherRound, case_results, round_name
from mpconsole.core.bench.spec import BenchSpec, SweepFile
from mpconsole.core.errors import InputError
from mpconsole.core.runs.folder import RunFolder
from mpconsole.core.runs.journal import Noted, Trial
from mpconsole.core.runs.state import RunState
from support.sweeps import entry

FAILED = {"outcome": "crashed", "detail": "ValueError"}
UNFIT = {"outcome": "no_result", "result": SKIPPED, "detail": "skipped: too large"}


def note(state, name, value):
    state.apply(Noted(name=name, value=msgspec.Raw(msgspec.json.encode(value))))


def measured(metrics):
    return {"outcome": "measured", "result": msgspec.json.decode(msgspec.json.encode(metrics))}


@pytest.fixture
def run_of(tmp_path):
    def make(sweep_entry, *trials, **settings):
        spec = BenchSpec(config="sweep.yaml", **settings)
        state = RunState(RunFolder(tmp_path / "1"), msgspec.to_builtins(spec))
        note(state, "source", SweepFile("", json.dumps({"benchmarks": [sweep_entry]}), ()))
        for number, trial in enumerate(trials):
            state.apply(Trial(label=f"case {number}", point=number, **trial))
        return state

    return make


@pytest.fixture
def own(run_of):
    def make(*results, sizes=None, **settings):
        trials = [
            each if "outcome" in each else measured(reported_metrics({}, Reported({}, each)))
            for each in results
        ]
        sizes = sizes or list(range(len(results)))
        return run_of(entry("own.step", {"n": sizes}), *trials, **settings)

    return make


@pytest.fixture
def transfer(run_of):
    def make(first, *rounds, device="cpu"):
        """Each of its visits has the times of an upload and of a download."""
        case, builtin = {"data_size_mib": 1}, builtins()["host_device"]
        work = builtin.problem(case, 1).work()

        def timed(times):
            steps = [[ms, ms * 1.01, ms * 1.02] for ms in times]
            return Timed(times_ms=steps, implementation="", emulated=False, device=device, error=0)

        row = builtin_metrics(case, builtin.columns, work, timed(first))
        state = run_of(entry("host_device", case), measured(row))
        for place, times in enumerate(rounds):
            further = FurtherRound(device, round_of_each_step(work, timed(times)))
            note(state, round_name(case_results(state)[0], place), further)
        return state

    return make


def verdicts(before, after, **criteria):
    return [change.verdict for change in compare(before, after, Criteria(**criteria))]


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ({"time_s": 0.01}, {"time_s": 0.1}, "slower"),
        ({"latency_us": 1e4}, {"latency_us": 1e5}, "slower"),
        ({"elapsed": 3}, {"elapsed": 3}, "same"),
        ({"time_s": 0.01}, {"latency_us": 1e4}, "same"),
        ({"time_s": 1}, {"time_ms": 1}, "faster"),
        ({"tokens_per_s": 100}, {"tokens_per_s": 10}, "slower"),
        ({"tokens_per_s": 10}, {"tokens_per_s": 100}, "faster"),
        ({"load_images_s": 1}, {"load_images_s": 10}, "unclear"),
        ({"train_images_s": 10}, {"train_images_s": 1}, "slower"),
        ({"times_ms": [1, 1, 9, 9]}, {"times_ms": [1, 40, 40, 90]}, "unclear"),
        ({"time_ms": 10}, {"time_ms": 13}, "unclear"),
        ({"p50_ms": 5, "p99_ms": 9}, {"p50_ms": 5.05, "p99_ms": 9}, "same"),
        ({"p50_ms": 5, "p99_ms": 9}, {"p50_ms": 10, "p99_ms": 18}, "slower"),
        ({"p50_ms": 5, "p99_ms": 9}, {"p50_ms": 5, "p99_ms": 27}, "unclear"),
        ({"times_ms": [100, 100, 101]}, {"times_ms": [110, 110, 111]}, "unclear"),
        ({"times_ms": [95, 100, 105]}, {"times_ms": [100, 106, 110]}, "same"),
        ({"duration_s": 60, "qps": 100}, {"duration_s": 60, "qps": 70}, "unclear"),
        ({"time_ms": 10, "qps": 100}, {"time_ms": 10.4, "qps": 100 / 1.04}, "same"),
        ({"time_ms": 1}, {"time_ms": float("nan")}, "unreadable"),
        ({"time_ms": 0}, {"time_ms": 0}, "unreadable"),
        ({"loss": 1}, {"loss": 1}, "unreadable"),
        ({"time_ms": 1}, {}, "unreadable"),
        ({"time_ms": 1}, {"time": 1}, "unreadable"),
        ({"time_ms": 1}, {"fps": 1}, "unreadable"),
        ({"step_ms": 1}, {"compile_ms": 1}, "unreadable"),
        ({"p99_ms": 1}, {"p50_ms": 1}, "unreadable"),
        ({"time_ms": 1}, FAILED, "broke"),
        (FAILED, FAILED, "failed"),
        (FAILED, {"time_ms": 1}, "fixed"),
        ({"time_ms": 1}, UNFIT, "missing"),
        (UNFIT, UNFIT, "missing"),
    ],
    ids=str,
)
def test_only_same_and_faster_pass(own, before, after, verdict):
    runs = own({"ms": 1}, before), own({"ms": 1}, after)
    passed = verdict in ("same", "faster")

    document = gate_document(compare(*runs, Criteria()), Criteria())

    assert [case["verdict"] for case in document["cases"]] == [verdict, "same"]
    assert document["passed"] is passed
    parts = side_by_side(runs).parts
    assert parts["verdict"][0].values == [None, passed]
    shown = [line.changes[1].split()[0].lower() for line in parts["cases"][1:]]
    assert shown == [verdict] or (verdict, shown) == ("same", [])


def test_a_case_that_a_run_lacks_or_never_reached_does_not_pass(own):
    one, two, stopped = own({"ms": 1}), own({"ms": 1}, {"ms": 1}), own({"ms": 1}, sizes=[0, 1])
    for pair in ((one, two), (two, one), (two, stopped), (stopped, stopped)):
        assert verdicts(*pair) == ["missing", "same"]
    assert passes(compare(one, own({"ms": 1}, sizes=[0, 1], cases="0"), Criteria()))
    apart = own({"ms": 1}, sizes=[7])
    with pytest.raises(InputError, match="no case in common"):
        verdicts(one, apart)
    parts = side_by_side([one, apart, one]).parts
    assert parts["verdict"][0].values == [None, False, True]
    assert parts["cases"][0].texts == ["", "2 missing", "1 same"]


def test_of_several_times_the_user_is_asked_which(own):
    results = [{"compile_ms": 900, "step_time_ms": ms} for ms in (10, 100)]
    runs = [own(each) for each in results]
    with pytest.raises(SeveralFigures, match=r"several times \(compile_ms, step_time_ms\)"):
        verdicts(*runs)
    assert verdicts(*runs, metrics=("step_time_ms",)) == ["slower"]
    assert verdicts(*runs, metrics=("compile_ms",)) == ["same"]
    assert verdicts(*runs, metrics=("compile_ms", "step_time_ms")) == ["slower"]
    assert verdicts(runs[0], own(results[1], metric=("step_time_ms",))) == ["slower"]
    with pytest.raises(InputError, match="did you mean 'step_time_ms'"):
        verdicts(*runs, metrics=("step_tme_ms",))


def test_a_number_of_unknown_meaning_passes_only_as_the_same(own):
    runs = [own({"score": score}) for score in (10, 10, 1, 100)]
    found = [verdicts(runs[0], later, metrics=("score",)) for later in runs[1:]]
    assert found == [["same"], ["unclear"], ["slower"]]


def test_stored_runs_still_compare():
    golden = Path(__file__).parents[2] / "golden" / "runs"
    first, second = (RunState.load(RunFolder(golden / name)) for name in ("v1-bench", "v2-bench"))
    changes = {c.label: c for c in compare(first, second, Criteria())}
    assert changes["add m=8 n=8"].times_ms == [0.010776, 0.006432]
    assert changes["add m=8 n=8"].ratio.high == pytest.approx(0.79, abs=0.03)


def test_the_margin_and_the_tolerance(own):
    runs = [own({"times_ms": [ms, ms, ms]}) for ms in (100, 103, 150)]
    assert verdicts(*runs[:2]) == ["same"]
    assert verdicts(*runs[:2], margin=2) == ["unclear"]
    assert verdicts(*runs[::2]) == ["slower"]
    assert verdicts(*runs[::2], tolerance=100, margin=100) == ["same"]


def test_a_lower_tolerance_lets_less_pass_for_the_same(own):
    runs = [own({"time_ms": ms}) for ms in (100, 101, 105)]
    assert [default_margin(tolerance) for tolerance in (2, 5, 20, 50)] == [16, 40, 40, 50]
    strict = {"tolerance": 2, "margin": default_margin(2)}
    assert [verdicts(runs[0], later, **strict) for later in runs[1:]] == [["same"], ["unclear"]]


def test_a_row_names_a_figure_that_is_not_in_ms_and_says_how_to_settle_it(own):
    (change,) = compare(own({"qps": 100}), own({"qps": 80}), Criteria())
    assert (change.texts, change.note) == (["100 qps", "80.0 qps"], "run both with --rounds 5")


def test_rounds_outweigh_a_disturbed_first_visit_and_every_step_counts(transfer):
    before = transfer((1, 1), *[(1, 1)] * 5)
    assert verdicts(before, transfer((8, 8), (9, 9), (9, 9), *[(1, 1)] * 3)) == ["same"]
    (change,) = compare(before, transfer((1, 1), *[(1, 2)] * 5), Criteria())
    assert (change.verdict, change.note, change.times_ms) == ("slower", "download", [1, 2])


def test_a_run_without_rounds_is_compared_by_its_rows(transfer):
    stored = transfer((1, 1))
    assert verdicts(stored, transfer((1, 1), *[(0.5, 0.5)] * 5)) == ["same"]
    assert verdicts(stored, transfer((2, 2))) == ["slower"]
    assert verdicts(stored, transfer((1, 2))) == ["unclear"]


def test_a_narrow_column_keeps_the_verdict(own):
    line = side_by_side([own({"time_ms": 1}), own({"time_ms": 3})]).parts["cases"][-1]
    assert [line.brief(0), line.brief(1)] == ["1.00 ms", "SLOWER +200.0 %"]
