"""One share and one time left for a whole run."""

import pytest

from mpconsole.core.runs.folder import RunFolder
from mpconsole.core.runs.journal import Advanced
from mpconsole.core.runs.progress import UNKNOWN, whole_progress
from mpconsole.core.runs.state import RunState

SCHEDULE = {"scoring": 10.0, "trials": 70.0, "last checks": 20.0}


@pytest.fixture
def progress(tmp_path, monkeypatch):
    """At a time, after moves that are each (time, label, done, total)."""

    def at(now, *moves, schedule=SCHEDULE):
        state = RunState(RunFolder(tmp_path))
        for when, label, done, total in moves:
            state.apply(Advanced(at=when, label=label, done=done, total=total))
        monkeypatch.setattr("time.time", lambda: now)
        return whole_progress(schedule, state.stages, now)

    return at


def scored(seconds):
    return (0, "scoring", 0, 5), (seconds, "scoring", 5, 5), (seconds, "trials", 0, 7)


def test_before_any_stage_the_whole_schedule_is_left(progress):
    shown = progress(0)
    assert (shown.label, shown.share) == ("scoring (1 of 3)", 0)
    assert shown.time_left == "about 01:40 left"


def test_a_run_that_keeps_its_schedule_counts_down_between_moves(progress):
    moves = *scored(10), (30, "trials", 2, 7)
    for now in (30, 35):
        shown = progress(now, *moves)
        assert (shown.seconds_left, shown.share) == pytest.approx((100 - now, now / 100))
        assert shown.label == "trials (2 of 3)"


def test_a_slow_stage_lengthens_those_that_follow(progress):
    assert 90 < progress(20, *scored(20)).seconds_left < 2 * 90


def test_a_cached_stage_is_neither_waited_for_nor_taken_for_speed(progress):
    assert progress(0, (0, "trials", 0, 7)).seconds_left == pytest.approx(90)


def test_a_part_of_a_stage_does_not_start_the_bar_again(progress):
    moves = *scored(10), (10, "measuring", 0, 4), (11, "measuring", 1, 4)
    assert progress(11, *moves) == progress(11, *scored(10))


def test_a_stage_that_is_visited_again_does_not_bring_back_those_that_are_done(progress):
    schedule = {"scoring": 10.0, "rounding": 100.0, "trials": 30.0}
    moves = *scored(10)[:2], (10, "rounding", 0, 1), (110, "rounding", 1, 1), (110, "scoring", 0, 5)
    assert progress(110, *moves, schedule=schedule).seconds_left == pytest.approx(40)


def test_the_time_of_the_users_test_is_a_least_until_a_trial_has_run(progress):
    schedule = {"scoring": 10.0, "trials": UNKNOWN}
    assert progress(0, schedule=schedule).time_left == "over 00:10 left"
    shown = progress(70, *scored(10), (70, "trials", 1, 7), schedule=schedule)
    assert shown.time_left == "about 06:00 left"


def test_a_run_that_overstays_shows_no_time_and_is_not_done(progress):
    shown = progress(500, *scored(10), (80, "trials", 7, 7), (80, "last checks", 0, 1))
    assert (shown.time_left, shown.share) == ("", 0.99)


def test_without_a_schedule_the_longest_count_is_the_bar(progress):
    moves = (0, "shapes", 0, 10), (10, "shapes", 1, 10), (10, "steps", 0, 2), (11, "steps", 1, 2)
    shown = progress(11, *moves, schedule={})
    assert (shown.label, shown.share, shown.seconds_left) == ("shapes", 0.1, pytest.approx(89))
    assert progress(11, (0, "shapes", 1, 1), schedule={}) is None
