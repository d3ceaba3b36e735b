"""Searches driven in memory, against devices that are plain functions."""

import itertools
import math
import random

from msgspec import to_builtins

from mpconsole.core.errors import RunError
from mpconsole.core.measure.reading import Fault, Reading
from mpconsole.core.runs.journal import Trial
from mpconsole.core.search.checks import Advice
from mpconsole.core.search.ladder import Ladder, Rung
from mpconsole.core.search.spec import EvalSpec, SearchSpec
from mpconsole.core.search.strategy import SearchStrategy

TOKEN = 100 / 64
_CLOCK = itertools.count()


class Search:
    """`device(point, call)` gives the goal's figure, all figures, a Reading, or a bare Fault."""

    spec_type = SearchSpec

    def __init__(self, ladder, device, width=1, checked=True, applied=False, **settings):
        self.ladder, self.device, self.width = ladder, device, width
        self.checked, self.applied = checked, applied
        self.spec = self.spec_type(model="model", **settings)
        self.trials, self.warnings, self.void = [], [], set()
        self.resume()

    def resume(self):
        kept = [trial for trial in self.trials if trial.measured]  # as the engine resumes
        self.strategy = SearchStrategy(
            self.ladder,
            self.spec.goal,
            self.spec.options,
            Advice("1", "") if self.checked else None,
            self.warnings.append,
            void=self.void,
            earlier_jobs=len(self.trials),
        )
        self.void, self.error = self.strategy.void, ""
        for trial in kept:
            self.strategy.tell(trial.point, trial)
        try:
            while points := [p for _ in range(self.width) if (p := self.strategy.ask())]:
                for point in points:
                    self.trials.append(self._trial(point))
                    self.strategy.tell(point, self.trials[-1])
                assert len(self.trials) < 200
        except RunError as error:
            self.error = str(error)
        return self

    @property
    def study(self):
        return self.strategy.study

    @property
    def winner(self):
        winner = None if self.error else self.strategy.winner
        return winner and winner.point

    @property
    def share(self):
        return self.ladder.share(self.winner) if self.winner else 0.0

    def _trial(self, point):
        answer = self.device(point, len(self.trials) + 1)
        if isinstance(answer, int | float):
            answer = {self.spec.goal.figure.name: answer}
        if isinstance(answer, dict):
            answer = Reading(figures=answer, applied=self.applied)
        return _trial_of(point, answer, job=len(self.trials) + 1)


class Gate(Search):
    """An eval of the config that `device` knows as step 1. Step 2 has everything lowered."""

    spec_type = EvalSpec

    def __init__(self, device, **settings):
        rungs = (Rung("config", (), 0.5, 0.0), Rung("rest", (), 0.5, 0.0))
        super().__init__(Ladder(rungs), device, **settings)


def _trial_of(point, answer, job):
    common = {
        "label": f"{len(point.rungs)} weights",
        "point": point,
        "at": next(_CLOCK),
        "job": job,
    }
    if isinstance(answer, Fault):
        result = to_builtins(Reading(fault=answer))
        return Trial(outcome="crashed", detail=answer.detail, result=result, **common)
    return Trial(outcome="measured", result=to_builtins(answer), **common)


def search(ladder, device, width=1, **settings):
    """With no checks, on a `device(point)` that always says the same."""
    return Search(ladder, lambda point, _: device(point), width, checked=False, **settings)


def in_tokens(accuracy):
    """As a device with one prompt of 64 scored tokens prints it."""
    return round(max(0, min(64, round(accuracy / TOKEN))) * TOKEN, 2)


def made_up_model(seed, groups=150, error=0.4, scores=lambda score, rank: score):
    """A ladder, and each rung's true damage, which the scores miss by a factor of e**error."""
    draw = random.Random(seed)
    sizes = [draw.choice([3, 5, 8, 8, 8]) for _ in range(groups)]
    densities = sorted(draw.lognormvariate(0, 0.8) for _ in sizes)
    shares = [size / sum(sizes) for size in sizes]
    rungs = tuple(
        Rung(f"g{rank}", (f"w{rank}",), share, scores(density, rank) * share)
        for rank, (share, density) in enumerate(zip(shares, densities, strict=True))
    )
    truth = [s * d * draw.lognormvariate(0, error) for s, d in zip(shares, densities, strict=True)]
    return Ladder(rungs), [damage / sum(truth) for damage in truth]


def root_law(truth, baseline=96.9, drop=33.0, noise=0.0, seed=0):
    """TOP1 falls with the root of the damage, in whole tokens."""

    def device(point):
        damage = sum(truth[index] for index in point.rungs)
        fallen = drop * (math.sqrt(0.01 + damage) - 0.1) / (math.sqrt(1.01) - 0.1)
        scatter = random.Random(f"{seed} {point.rungs}").gauss(0, noise) if point.rungs else 0
        return in_tokens(baseline - fallen + scatter)

    return device
