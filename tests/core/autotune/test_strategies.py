import asyncio
import random
from collections import Counter

import pytest

from mpconsole.core.autotune.method import Method
from mpconsole.core.autotune.plan import ConfigTiming, KernelResult, Step, TableRow
from mpconsole.core.autotune.replay import fastest, over_best, replay
from mpconsole.core.autotune.results import RowHistory
from mpconsole.core.autotune.strategies import TuningSpace
from mpconsole.core.autotune.timings_file import TimingsFile, read_timings
from mpconsole.core.runs.journal import Trial
from support.tuning import made_up_recording

both = pytest.mark.parametrize("name", ["guided", "exhaustive"])


def judged(recording, share=None):
    """Guided's time over the best, and its count of measurements."""
    told = {}
    strategy = Method("guided", budget=share).strategy(recording.space())
    asyncio.run(replay(strategy, recording, told.setdefault))
    found = [fastest(told[shape]) for shape in sorted(told)]
    assert len(found) == len(recording.shapes)
    return over_best(found, recording), sum(map(len, told.values()))


def tell(strategy, step, recording):
    result = KernelResult(recording.timings[step.task].get(step.config))
    strategy.tell(step, Trial(label="", point=step, outcome="measured", result=result))


def drive(strategy, recording, slots=1, limit=None):
    """The pairs that it asked for, and the shapes that it finished."""
    asked, finished, in_flight, order = [], [], [], random.Random(0)
    while len(asked) != limit:
        while len(in_flight) < slots and (step := strategy.ask()):
            assert step.task not in [other.task for other in in_flight]
            in_flight.append(step)
        if not in_flight:
            break
        step = in_flight.pop(order.randrange(len(in_flight)))
        if step.config is None:
            finished.append(step.task)
        else:
            asked.append((step.task, step.config))
        tell(strategy, step, recording)
    return asked, finished


def ragged():
    """Some configs were never recorded for some shapes, and on the first every config fails."""
    recording, chance = made_up_recording(sizes=(64, 512, 4096)), random.Random(1)
    timings = [
        {c: ms for c, ms in row.items() if chance.random() < 0.7} for row in recording.timings
    ]
    timings[0] = dict.fromkeys(timings[0])
    return TimingsFile(recording.shapes, recording.configs, timings)


@both
@pytest.mark.parametrize("slots", [1, 4, 50])
def test_every_shape_is_finished_once_and_nothing_is_asked_twice(name, slots):
    recording = ragged()
    strategy = Method(name).strategy(recording.space())
    asked, finished = drive(strategy, recording, slots)
    assert len(set(asked)) == len(asked)
    assert sorted(finished) == list(range(9))
    assert {shape for shape, config in asked if recording.timings[shape][config]} == {*range(1, 9)}
    if name == "exhaustive":
        assert len(asked) == sum(map(len, recording.timings))
    else:
        assert Counter(shape for shape, _ in asked)[0] == 32
        assert len(asked) < sum(map(len, recording.timings)) / 2


@both
def test_a_resumed_strategy_repeats_nothing_and_keeps_its_budget(name):
    recording = made_up_recording(sizes=(64, 512, 4096))
    method = Method(name, budget=0.1)
    before, _ = drive(method.strategy(recording.space()), recording, limit=40)
    resumed = method.strategy(recording.space())
    for shape, config in before:
        tell(resumed, Step(shape, config), recording)
    tell(resumed, Step(8), recording)
    after, _ = drive(resumed, recording)
    assert after
    assert not set(before) & set(after)
    assert 8 not in {shape for shape, _ in after}
    assert len(before) + len(after) <= resumed.expected


@pytest.mark.parametrize(
    "recording",
    [
        TimingsFile([{"m": 1}], [{"b": 1}], [{0: 1.0}]),
        TimingsFile([{"m": 0}, {"m": -5}], [{"b": None}, {"b": (1, 2)}], [{0: 2.0, 1: 1.0}] * 2),
        TimingsFile([{}], [{"b": b} for b in range(20)], [dict.fromkeys(range(20), 1.0)]),
    ],
)
def test_guided_copes_with_odd_spaces(recording):
    assert judged(recording)[0] == pytest.approx(1)


def test_guided_nears_the_best_of_a_made_up_device_with_a_tenth_of_the_measurements():
    recording = made_up_recording(sizes=(64, 128, 256, 512, 1024, 2048, 4096))
    ratio, count = judged(recording)
    assert ratio < 1.03
    assert count <= 0.1 * 49 * 75


def test_guided_measures_less_where_shapes_agree_and_with_less_effort():
    def count(recording, effort="normal"):
        return len(drive(Method("guided", effort).strategy(recording.space()), recording)[0])

    varied = made_up_recording(sizes=[round(64 * 1.5**n) for n in range(11)])
    alike = TimingsFile(varied.shapes, varied.configs, varied.timings[-1:] * 121)
    assert count(alike) < 0.8 * count(varied)
    assert count(varied, "quick") < count(varied) < count(varied, "thorough")


def test_a_lucky_time_does_not_win_and_a_clear_winner_is_timed_once():
    times = {(0, 0): [0.99, 1.1], (0, 1): [1.0], (1, 0): [1.0], (1, 1): [2.0]}
    shapes, configs = [{"m": 1}, {"m": 2}], [{"b": 1}, {"b": 2}]
    space = TuningSpace(shapes, configs, [[0, 1]] * 2, [0, 1], noisy=True)
    strategy = Method("exhaustive").strategy(space)
    lines = [RowHistory(task, TableRow(kernel="k", shape={})) for task in (0, 1)]
    while step := strategy.ask():
        if step.config is not None:
            ms = times[step.task, step.config].pop(0)
            strategy.record(step.task, step.config, ms)
            lines[step.task].add(ConfigTiming(space.configs[step.config], ms, times=(ms,)))
    assert [line.row.config for line in lines] == [{"b": 2}, {"b": 1}]
    assert not any(times.values())


def test_a_budget_can_be_set():
    assert judged(made_up_recording(), share=0.05)[1] == 60


@pytest.mark.parametrize(
    ("name", "ratio", "share"),
    [("a100-transformer-shapes", 1.01, 0.15), ("a100-large-space", 1.05, 0.01)],
)
def test_guided_on_recorded_a100_timings(shared_data, name, ratio, share):
    recording = read_timings(shared_data / "timings" / f"{name}.csv.gz")
    reached, count = judged(recording)
    assert reached <= ratio
    assert count <= share * sum(map(len, recording.timings))
