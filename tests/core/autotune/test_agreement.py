"""The choices of steering, with a program that is made up."""

import itertools

import pytest

from mpconsole.core.autotune.agreement import Output
from mpconsole.core.autotune.method import Method
from mpconsole.core.autotune.plan import ConfigTiming, Origin
from mpconsole.core.autotune.steering import NewKey, Steering, SteeringRequest
from mpconsole.core.autotune.timing_cache import Asker

_runners = itertools.count()


class Program:
    """The smaller the block, the faster. `result` says what a block computes, or None to fail."""

    def __init__(self, own, added=(), result=lambda block: 1, written=1):
        self.blocks, self.own = [*own, *added], len(own)
        self._result, self._written, self.timed = result, written, []

    def adopt(self, config):
        self._expected = self._result(self.blocks[config])
        return Output("no room") if self._expected is None else Output(written=self._written)

    def compare(self, config):
        if (result := self._result(self.blocks[config])) is None:
            return Output("no room")
        return Output(differences={} if result == self._expected else {"out": (1, 8)})

    def time(self, config):
        self.timed.append(block := self.blocks[config])
        return ConfigTiming({"B": block}, float(block), times=(float(block),))


def key_of(program, signature="one", setup="driver 1, 700 W"):
    configs = [{"B": block} for block in program.blocks]
    names = dict.fromkeys(("kernel", "module", "file", "source", "printed_key"), "k")
    return NewKey(
        **names,
        origin=Origin(device="H100"),
        setup=setup,
        files=[],
        key={"n": 8},
        elements=8,
        signature=signature,
        conditions=signature,
        configs=configs,
        opaque=[()] * len(configs),
        own=program.own,
    )


def new_run(strategy="exhaustive"):
    asker = Asker(str(next(_runners)), strategy)
    return Steering(SteeringRequest(asker, Method(strategy), 60, [], True, []))


def tuned(program, strategy="exhaustive", **key):
    """The winning block, and what the run records."""
    steering = new_run(strategy)
    winner = steering.verdict(key_of(program, **key), program).winner
    return None if winner is None else program.blocks[winner], steering.tunings[0]


@pytest.mark.parametrize(
    ("result", "account"),
    [
        (lambda block: block > 16, "B=32, B=64 and B=128 agree; B=16 stands alone"),
        (lambda block: block > 32, "B=16 and B=32 agree; B=64 and B=128 agree"),
        (lambda block: min(block, 64), "B=64 and B=128 agree; B=16 stands alone; B=32 stands"),
        (lambda block: block == 64, "B=16, B=32 and B=128 agree; B=64 stands alone"),
    ],
)
def test_own_configs_that_disagree_fail_the_key_on_every_run(result, account):
    for _ in range(2):
        _, tuning = tuned(Program((16, 32, 64, 128), result=result))
        assert f"disagree on out: {account}" in tuning.dispute
        assert tuning.dispute.endswith("--scratch out")
        assert tuning.key.disputed and not any(tried.ms for tried in tuning.timings)


def test_guided_tuning_sees_a_dispute_with_a_config_that_it_would_never_time():
    program = Program(range(1, 65), result=lambda block: block == 64)
    assert "B=64 stands alone" in tuned(program, "guided")[1].dispute
    assert program.timed == []


def test_a_reused_winner_is_checked_on_this_launchs_values():
    assert tuned(Program((32, 64), (8, 16)))[0] == 8
    program = Program((32, 64), (8, 16), result=lambda block: block == 8)
    assert (tuned(program)[0], program.timed) == (16, [])


def test_a_wrong_candidate_that_the_program_adopts_brings_a_dispute():
    def result(block):
        return block == 48

    assert tuned(Program((32, 64), (48,), result))[0] == 32
    assert tuned(Program((32, 48, 64), (), result))[1].dispute


def test_an_added_config_cannot_win_with_nothing_to_hold_it_to():
    winner, tuning = tuned(Program((32, 64), (16,), written=0))
    assert winner == 32
    assert "change none of its tensors" in tuning.timings[-1].failure
    winner, tuning = tuned(Program((32, 64), (16,), lambda block: block == 16 or None), setup="")
    assert winner is None


def test_a_rank_with_other_arguments_gets_the_programs_own_best():
    steering, program = new_run(), Program((64, 32), (16,))
    launches = ("one", "one", "another")
    verdicts = [steering.verdict(key_of(program, each), program) for each in launches]
    assert [program.blocks[verdict.winner] for verdict in verdicts] == [16, 16, 32]


def test_timings_are_reused_only_under_the_same_driver_and_power_limit():
    for setup, timed in [("1, 700 W", 2), ("1, 700 W", 0), ("1, 350 W", 2), ("2, 700 W", 2)]:
        tuned(program := Program((16, 64)), setup=setup)
        assert len(program.timed) == timed
