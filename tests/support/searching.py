"""Search strategies driven in memory, against devices that are plain functions."""

import itertools
import math
import random
from dataclasses import dataclass

from mpconsole.core.errors import RunError
from mpconsole.core.runs.journal import Trial
from mpconsole.core.search.doubt import Doubting, Voice
from mpconsole.core.search.ladder import Ladder, Rung
from mpconsole.core.search.spec import SearchSpec
from mpconsole.core.search.strategies.choice import strategy_for

TOKEN = 100 / 64
_CLOCK = itertools.count()


def search(ladder, device, width=1, **settings):
    """The strategy after it has asked `device(point)` for all the accuracies that it wants."""
    strategy = strategy_for(ladder, SearchSpec(model="model", **settings))
    while points := [point for _ in range(width) if (point := strategy.ask()) is not None]:
        for point in points:
            assert point not in strategy.measured
            strategy.tell(point, measured(point, device(point)))
    return strategy


def measured(point, accuracy, applied=False):
    reading = {"accuracy": accuracy, "figures": {"p5": accuracy}, "applied": applied, "config": ""}
    share = {"lowered_weights": len(point.rungs), "lowered_share": 0.0, "saving": 0.0}
    label, at = f"{len(point.rungs)} weights", next(_CLOCK)
    return Trial(label=label, point=point, outcome="measured", result=reading | share, at=at)


@dataclass
class Doubted:
    """A search with its checks. `device(point, call)` gives an accuracy, or a failure's cause."""

    ladder: Ladder
    device: object
    settings: dict
    width: int = 1
    applied: bool = False

    def __post_init__(self):
        self.trials, self.warnings, self.void = [], [], set()
        self.resume()

    def resume(self):
        self.strategy = strategy_for(self.ladder, SearchSpec(model="model", **self.settings))
        doubting = Doubting(self.strategy, self.void, Voice(self.warnings.append, "1", ""))
        self.void, self.error = doubting.void, ""
        for trial in self.trials:
            if trial.measured:  # as the engine resumes a failed run
                doubting.tell(trial.point, trial)
        try:
            while points := [p for _ in range(self.width) if (p := doubting.ask()) is not None]:
                for point in points:
                    self.trials.append(self._trial(point))
                    doubting.tell(point, self.trials[-1])
                assert len(self.trials) < 100
        except RunError as error:
            self.error = str(error)
        return self

    @property
    def winner(self):
        return None if self.error else self.strategy.winner

    def _trial(self, point):
        answer = self.device(point, len(self.trials) + 1)
        if isinstance(answer, str):
            return Trial(label="", point=point, outcome="crashed", detail=answer, at=next(_CLOCK))
        trial = measured(point, answer, self.applied)
        trial.result["lowered_share"] = self.ladder.share(point)
        return trial


def won_share(strategy):
    return strategy.ladder.share(strategy.winner) if strategy.winner else 0.0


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
