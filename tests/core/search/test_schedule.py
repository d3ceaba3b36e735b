"""The windows that a search expects to measure, against those that it does."""

from mpconsole.core.search.schedule import windows_done, windows_left
from support.searching import Search, made_up_model
from support.windows import TabledEmulator, made_up_tables

LADDER, TRUTH = made_up_model(21, groups=60)


def test_the_windows_are_counted_as_the_emulator_counts_them():
    emulator = TabledEmulator(made_up_tables(LADDER, TRUTH, seed=0), 0)
    run = Search(LADDER, emulator, checked=False, relative=0.9)
    assert windows_done(run.study) == emulator.windows_measured

    # The winner, the baseline and the unrounded model take the last look, and half of a rival.
    goal = run.spec.goal
    assert windows_left(goal, 32, 2) == 3 * 160 + 64
    assert len(run.strategy.winner.windows) == 160
    assert windows_left(goal, 32, 1, run.study, run.strategy.winner) == 32
