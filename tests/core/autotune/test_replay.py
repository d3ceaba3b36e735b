import pytest

from mpconsole.core.autotune.kind import KIND
from mpconsole.core.autotune.results import tuning_results
from mpconsole.core.runs import control
from support.commands import document
from support.tuning import made_up_recording, write_recording


@pytest.fixture
def recording():
    return made_up_recording()


def test_exhaustive_finds_each_best_and_starts_no_process(tmp_path, recording):
    path = write_recording(tmp_path / "made-up.csv", recording)
    run = document("tune", "--replay", path, "--strategy", "exhaustive")
    assert (run["measurements"], run["timing"], run["over_best"]) == (1200, "replayed", 1)
    assert [row["shape"] for row in run["table"]] == recording.shapes
    assert [row["ms"] for row in run["table"]] == [recording.best_ms(n) for n in range(16)]
    assert not control.open_run(run["run"]).jobs


def test_a_table_follows_its_file_of_timings(tmp_path):
    for timings, winner in (("1,16,1\n1,32,2", 16), ("1,16,3\n1,32,2", 32)):
        (tmp_path / "times.csv").write_text(f"m,BLOCK,ms\n{timings}\n")
        options = "--replay", "times.csv", "--strategy", "exhaustive", "--table", "t.csv"
        document("tune", *options, cwd=tmp_path)
        (_, line) = (tmp_path / "t.csv").read_text().splitlines()
        assert line.startswith(f"times,1,,{winner},")


def test_guided_is_the_default_and_reports_only_what_it_measured(tmp_path, recording):
    recording.timings[3] = dict.fromkeys(range(10))
    run = document("tune", "--replay", write_recording(tmp_path / "t.csv", recording), code=1)
    assert [failed["shape"] for failed in run["failed"]] == [recording.shapes[3]]
    assert run["measurements"] == 10 + sum(row["measurements"] for row in run["table"]) < 300
    assert len(run["table"]) == 15
    for row in run["table"]:
        timings = recording.timings[recording.shapes.index(row["shape"])]
        assert timings[recording.configs.index(row["config"])] == row["ms"]


def test_a_summary_shares_a_views_results_and_leaves_it_the_changes(tmp_path, recording):
    path = write_recording(tmp_path / "t.csv", recording)
    run = document("tune", "--replay", path, "--strategy", "exhaustive")["run"]
    state = control.open_run(run)
    last = state.trials.pop()
    results = tuning_results(state)
    assert results.take_changes() == set(range(16))
    KIND.summary(control.open_run(run))  # as a list of runs does, between two redraws
    state.apply(last)
    assert KIND.summary(state)[0].startswith("16 of 16 tuned")
    assert results.counts() == {"done": 16}
    assert results.take_changes() == {last.point["task"]}
    assert results.take_changes() == set()


@pytest.mark.parametrize("table", ["other.csv", "other.py"])
def test_another_devices_winners_are_tried_first(tmp_path, recording, table):
    path, table = write_recording(tmp_path / "t.csv", recording), tmp_path / table
    document("tune", "--replay", path, "--strategy", "exhaustive", "--table", table)
    run = document("tune", "--replay", path, "--start-from", table, "--budget", "1%")
    assert (run["measurements"], run["over_best"]) == (16, 1)
