"""The config with the greatest expected gain by the posterior, while that is worth a trial."""

import math
from collections.abc import Collection

import numpy as np

from mpconsole.core.measure.protocol import Effort
from mpconsole.core.search.ladder import BASELINE, LadderPoint
from mpconsole.core.search.model.damage import PARTICLES
from mpconsole.core.search.model.posterior import Posterior
from mpconsole.core.search.samplers.knapsack import Knapsack, Need
from mpconsole.core.search.samplers.sampler import Sampler, bracket, promising_steps
from mpconsole.core.search.study import Config, ladder_steps
from mpconsole.core.search.verdicts import Verdict, Verdicts

# A further trial must be expected to add this much to the share so far, or take this much off
# the cost.
_SHARE_GAIN = {"quick": 0.06, "normal": 0.016, "thorough": 0.002}
_COST_GAIN = {"quick": 0.02, "normal": 0.005, "thorough": 0.001}
_LEAST_SHARE = 0.06  # what counts as the share so far, while that is less
_LOSS_FOR_COST = 10  # where the loss is what is minimised, the bar is so many times higher
_LAST_ATTEMPTS = 2  # under --max-trials, as a probe pays only through a later attempt
_USUAL_READINGS = 3  # that a config takes to be proved on a noisy card
USUAL_TRIALS = {"quick": 4, "normal": 5, "thorough": 8}


class UpTheLadder(Sampler):
    """Where the ladder's order is the best guess, only its steps are candidates."""

    def __init__(self, posterior: Posterior, effort: Effort) -> None:
        self._posterior, self._effort = posterior, effort

    def propose(self, verdicts: Verdicts, pending: Collection[LadderPoint]) -> LadderPoint | None:
        study, posterior, leader = verdicts.study, self._posterior, self.leader(verdicts)
        low, high = bracket(verdicts)
        shares = np.array(study.ladder.shares())
        steps = np.arange(len(shares))
        chance = posterior.model.chance_within(posterior.ladder_damage(), posterior.limits())

        # Nothing tells where within the bracket a device starts to crash, or a model to fit.
        way = np.clip((steps - low) / (high - low), 0, 1)
        if high in ladder_steps(config for config in study.configs if config.fault):
            chance *= 1 - way
        if any(config.windows for config in study.measured):
            chance[high:] = 0  # on the same windows, a pass above a failure would not count
        if study.too_large and leader is None:
            chance *= way

        # A step gains only where it passes and no pending step above it does.
        best = study.ladder.share(leader.point if leader else BASELINE)
        floor, rival = np.full(len(steps), best), np.zeros(len(steps))
        for step in sorted(point.step for point in pending):
            floor[step:] = np.maximum(floor[step:], shares[step])
            rival[:step] = np.maximum(rival[:step], chance[step])
        gain = np.maximum(shares - floor, 0) * np.maximum(chance - rival, 0)
        gain[ladder_steps(study.configs)] = 0

        bar = _SHARE_GAIN[self._effort] * max(best, _LEAST_SHARE) * _invested(verdicts, leader)
        return LadderPoint(int(gain.argmax())) if gain.max() > bar else None

    def leader(self, verdicts: Verdicts) -> Config | None:
        """On the emulator, a higher step leads only if it is worth the windows that it lacks."""
        price = _SHARE_GAIN[self._effort]

        def worth(config: Config) -> float:
            share = verdicts.study.ladder.share(config.point)
            if not (config.windows and config.point.rungs) or verdicts.of(config) is Verdict.PASS:
                return share
            looks = verdicts.evidence.looks(config)
            chance = self._posterior.chance_to_pass(config)
            return share * (
                1 - price * (looks[-1] - chance * len(config.windows)) / looks[0] / chance
            )

        return max(promising_steps(verdicts), key=worth, default=None)

    def expected_trials(self) -> int:
        return USUAL_TRIALS[self._effort]


class AnyConfig(Sampler):
    """Where the trials have to tell what each group harms and saves, its level is free."""

    def __init__(self, posterior: Posterior, effort: Effort, max_configs: int | None) -> None:
        self._posterior, self._effort = posterior, effort
        self._max_configs = max_configs or math.inf

    def propose(self, verdicts: Verdicts, pending: Collection[LadderPoint]) -> LadderPoint | None:
        study, posterior, leader = verdicts.study, self._posterior, self.leader(verdicts)
        goal, moves = study.goal, posterior.moves
        bar = _COST_GAIN[self._effort] * _invested(verdicts, leader)
        if goal.objective.cost:
            objective, limits = posterior.savings(goal.objective), posterior.limits()
        elif leader and not leader.point.rungs:
            return None  # the baseline is small enough, and loses nothing
        else:
            objective, bar = None, bar * _LOSS_FOR_COST
            limits = np.full(PARTICLES, posterior.loss(leader) if leader else np.inf)
        knapsack = Knapsack(
            moves,
            posterior.model,
            study.ladder.scored,
            limits,
            objective,
            [
                Need(posterior.savings(each.figure, exact=True), posterior.needed_saving(each))
                for each in goal.costs
            ],
            best=moves.depths(leader.point) if leader else None,
            tried=posterior.depths([config.point for config in study.configs]),
            failures=posterior.depths(
                [
                    c.point
                    for c in study.configs
                    if c.point.rungs and not verdicts.may_be_accurate(c)
                ]
            ),
            pending=posterior.depths(list(pending)),
        )
        configs_left = self._max_configs - len(study.configs) - len(pending)
        chosen = knapsack.choose(bar, may_probe=configs_left > _LAST_ATTEMPTS)
        return None if chosen is None else moves.point(chosen)

    def leader(self, verdicts: Verdicts) -> Config | None:
        """A time is judged by all the trials, so that luck does not win."""
        posterior, objective = self._posterior, verdicts.study.goal.objective
        promising = list(filter(verdicts.is_promising, verdicts.study.measured))
        if not (objective.cost and promising):
            return max(
                promising, key=lambda c: objective.sign * c.values[objective.name], default=None
            )
        savings = posterior.savings(objective)
        taken = posterior.moves.taken(posterior.depths([config.point for config in promising]))
        best = int((taken @ savings.mean).argmax())
        baseline = verdicts.study.baseline
        return (
            baseline
            if baseline in promising and not savings.is_real(taken[best])
            else promising[best]
        )

    def expected_trials(self) -> int:
        posterior = self._posterior
        return 7 if posterior.ladder.scored else round(4 * math.log2(posterior.moves.groups + 1))


def _invested(verdicts: Verdicts, leader: Config | None) -> float:
    """The trials that a rival would take to become the result. On the emulator that is all its
    windows, on a noisy card some readings, and on a steady card one."""
    if leader is None or not leader.point.rungs:
        return 1.0
    evidence = verdicts.evidence
    if leader.windows:
        return evidence.looks(leader)[-1] / evidence.looks(leader)[0]
    is_noisy = evidence.noise(verdicts.study.figure.name).deviation > 0
    return max(evidence.size(leader), _USUAL_READINGS) if is_noisy else 1.0
