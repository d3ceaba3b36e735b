"""The one posterior of a search: its study in the units of the damage and timing models."""

import math
from functools import cached_property

import numpy as np

from mpconsole.core.measure.figures import PLAN_FIGURES, SHARE, SIZE, Figure
from mpconsole.core.search.evidence import Estimate, Evidence
from mpconsole.core.search.goal import Goal, Requirement
from mpconsole.core.search.ladder import Ladder, LadderPoint
from mpconsole.core.search.model import priors
from mpconsole.core.search.model.damage import PARTICLES, Conditions, DamageModel, Observation
from mpconsole.core.search.model.moves import Array, Indices, Moves
from mpconsole.core.search.model.timing import Savings, learn_savings
from mpconsole.core.search.study import Config, Study

_LARGEST_LOSS = 1e4  # where the goal allows none, any loss is endless
_SURPRISE = 0.005  # a loss with less chance than this may be the device's fault
# Margins on a noisy card, over one reading's noise. A result must pass its own gate, which can
# tell a config from its bound only at two standard errors of its 24 readings. And the search must
# be sure of that, which takes two standard errors of the three or so readings that it can afford.
_GATE_MARGIN = 2 / math.sqrt(24)
_NOISE_MARGIN = _GATE_MARGIN + 2 / math.sqrt(3)


class Posterior:
    """It is fitted when first asked, and goes on from its last fit as the study grows."""

    def __init__(self, ladder: Ladder, goal: Goal) -> None:
        self.ladder, self._goal = ladder, goal
        self.moves = Moves(ladder)
        # With two levels, scores and no times to learn, the ladder's order is the best guess.
        self.on_ladder = ladder.scored and ladder.has_two_levels and not goal.timed
        self._model: DamageModel | None = None
        self._timings: dict[Figure, tuple[object, Savings]] = {}

    def update(self, study: Study, evidence: Evidence) -> None:
        self._study, self._evidence = study, evidence
        for stale in ("model", "_units", "_observed"):
            vars(self).pop(stale, None)

    @cached_property
    def model(self) -> DamageModel:
        observations = [self._observation(config) for config in self._observed]
        seen = [each.depths for each in self._model.seen] if self._model else []
        if not seen or seen != [each.depths for each in observations[: len(seen)]]:
            self._model = DamageModel(
                self.ladder, self.moves, self._whole_damage(), on_ladder=self.on_ladder
            )
        assert self._model
        self._model.learn(observations, self._conditions())
        return self._model

    def depths(self, points: list[LadderPoint]) -> Indices:
        depths = [self.moves.depths(point) for point in points]
        return np.array(depths, dtype=np.int64).reshape(len(points), self.moves.groups)

    def ladder_damage(self) -> Array:
        """[particle, step]"""
        damage = self.model.background() + self.model.spikes()
        return np.pad(damage.cumsum(axis=1), ((0, 0), (1, 0)))

    def loss(self, config: Config) -> float:
        """0 at the baseline's accuracy, and 1 at the nearest bound."""
        losses = (self._loss(config, each, unit).value for each, unit in self._units.items())
        return min(max(losses), _LARGEST_LOSS)

    def limits(self) -> Array:
        """For each particle, the most loss that would get a verdict of a pass."""
        study = self._study
        accepted = [self.loss(config) for config in study.measured if study.looks_accurate(config)]
        highest = max(accepted, default=0.0)
        # A test's own assertion may be stricter than the goal.
        rejected = [self.loss(config) for config in study.measured if config.fault]
        lowest = min((loss for loss in rejected if loss > highest), default=math.inf)
        most = np.linspace(highest, lowest, PARTICLES) if lowest <= 1 else np.ones(PARTICLES)
        return np.minimum(most, 1 - self._needed_margin())

    def chance_to_pass(self, config: Config) -> float:
        """That more windows or readings of a measured config would bring it a pass."""
        return self._chance(config, 1 - self._needed_margin())

    def chance_to_hold(self, config: Config) -> float:
        """That a measured config is truly accurate enough, by as much as a gate can tell."""
        return self._chance(config, 1 - _GATE_MARGIN * self._noise_of_margins())

    def has_seen(self, config: Config) -> bool:
        return config in self._observed

    def was_surprised(self) -> bool:
        """Whether the first loss of some config was far beyond all that had seemed possible."""
        return min(self.model.surprises[1:], default=1.0) < _SURPRISE

    def curve(self) -> tuple[Array, Array]:
        """The goal's figure at each step of the ladder, and one standard deviation of it."""
        figure = self._goal.figure
        unit = next(unit for each, unit in self._units.items() if each.figure == figure)
        falls = unit * self.model.losses(self.ladder_damage())
        values = np.clip(self._origin(figure) - figure.sign * falls, None, figure.top or np.inf)
        if figure.percent:
            values = values.clip(min=0)
        return np.median(values, axis=0), values.std(axis=0)

    def savings(self, figure: Figure, *, exact: bool = False) -> Savings:
        """Unless `exact`, a size counts only the weights that can be lowered."""
        rungs = self.ladder.rungs
        if figure.name == SIZE and exact:
            return Savings(np.array([rung.bytes for rung in rungs]) / (self.ladder.bytes or 1))
        if figure.name in PLAN_FIGURES:
            return Savings(np.array([rung.share for rung in rungs]) / self.ladder.whole)
        # First readings only, or each repeat of the leader could crown another, to repeat in turn.
        timed = [
            (config.point, value)
            for config in self._study.measured
            for value in config.repeats(figure.name)[:1]
        ]
        if figure not in self._timings or self._timings[figure][0] != timed:
            savings = learn_savings(
                self.moves,
                np.array([rung.seconds for rung in rungs]),
                self.moves.taken(self.depths([point for point, _ in timed])),
                np.array([self._cost(figure, value) for _, value in timed]),
                timed=self.ladder.timed,
            )
            self._timings[figure] = timed, savings
        return self._timings[figure][1]

    def needed_saving(self, requirement: Requirement) -> float:
        """In the units of its figure's exact `savings`, with the margin that noise calls for."""
        study, figure = self._study, requirement.figure
        bound = requirement.bound(study.baseline_values) or 0.0
        if figure.name == SHARE:
            return (bound - self.ladder.start_share) / self.ladder.whole
        if figure.name not in PLAN_FIGURES:
            bound += figure.sign * _NOISE_MARGIN * self._evidence.noise(figure.name).deviation
        return 1 - self._cost(figure, bound)

    def _cost(self, figure: Figure, value: float) -> float:
        """Over the baseline's. Times add up and rates do not, so a rate is turned over."""
        start = self._origin(figure)
        if figure.higher and min(start, value) > 0:
            return start / value
        return max(1 - figure.sign * (value - start) / (abs(start) or 1.0), 1e-3)

    def _origin(self, figure: Figure) -> float:
        """The baseline's figure or, where that is not measured, the best that it could be."""
        study = self._study
        if study.baseline:
            return self._evidence.estimate(study.baseline, figure).value
        if figure.name in PLAN_FIGURES:
            return self.ladder.sizes(LadderPoint(0))[figure.name]
        if figure.top is not None or not figure.higher:
            return figure.top or 0.0
        bound = max((r.value for r in self._goal.accuracy if r.figure == figure), default=0.0)
        return next((top for top in (1.0, 100.0) if bound < top), 2 * bound)

    @cached_property
    def _units(self) -> dict[Requirement, float]:
        """For each requirement on accuracy, the fall from the baseline that is a loss of 1."""
        study, goal = self._study, self._goal
        if not goal.objective.cost:  # the least loss is sought, so any unit will do
            origin = self._origin(goal.figure)
            values = (self._evidence.estimate(c, goal.figure).value for c in study.lowered)
            unit = next(filter(None, (abs(origin - value) for value in values)), 1.0)
            sign = ">=" if goal.figure.higher else "<="
            return {Requirement(goal.figure, sign, origin - goal.figure.sign * unit): unit}
        units = {}
        for each in goal.accuracy:
            origin = self._origin(each.figure)
            if study.baseline:
                allowed = self._evidence.margin(study.baseline, each).value
            else:
                allowed = each.figure.sign * (origin - each.value)
            units[each] = max(allowed, 1e-6 * abs(origin), 1e-12)
        return units

    def _loss(self, config: Config, requirement: Requirement, unit: float) -> Estimate:
        margin = self._evidence.margin(config, requirement)
        if math.isinf(margin.value):  # an assertion has cut the output short
            return Estimate(0.0)
        return Estimate(1 - margin.value / unit, margin.error / unit)

    @cached_property
    def _observed(self) -> list[Config]:
        """A config that does not fit says nothing of damage. On the ladder, nor does a crash."""
        study = self._study
        configs = study.measured if self.on_ladder else study.configs
        return [
            config for config in configs if config.point.rungs and config not in study.too_large
        ]

    def _observation(self, config: Config) -> Observation:
        study, evidence = self._study, self._evidence
        depths = tuple(self.moves.depths(config.point).tolist())
        if not config.measured:
            return Observation(depths, None)
        loss = self.loss(config)
        if config.fault and not self.on_ladder:
            accepted = (self.loss(c) for c in study.measured if study.looks_accurate(c))
            if loss <= min(max(accepted, default=0.0), 1):  # so its figures do not show the cause
                return Observation(depths, None)
        if config.windows:
            # What matters is its figure at the last look, of which these windows are a part.
            unseen = 1 - evidence.size(config) / evidence.looks(config)[-1]
            error = max(self._loss(config, *each).error for each in self._units.items())
            variance, shared = max(unseen, 0) * error**2, priors.WINDOW_CORRELATION
            own_error, shared_error = (math.sqrt(part * variance) for part in (1 - shared, shared))
            return Observation(depths, loss, 1, own_error, shared_error)
        relative = (
            each.value * evidence.estimate(study.baseline, each.figure).error / unit
            for each, unit in self._units.items()
            if each.relative and study.baseline
        )
        return Observation(depths, loss, len(config.measured), 0.0, max(relative, default=0.0))

    def _conditions(self) -> Conditions:
        units = self._units.items()
        step = max(self._evidence.step(each.figure) / unit for each, unit in units)
        noises = [(self._evidence.noise(each.figure.name), unit) for each, unit in units]
        noise, freedom = max((each.deviation / unit, each.freedom) for each, unit in noises)
        return Conditions(step, noise, freedom if noise else 0, self._study.baseline is not None)

    def _whole_damage(self) -> priors.LogNormal:
        """Scores in nats say how many budgets the whole ladder is, for a percentage or for KL."""
        budgets = []
        baseline = self._study.baseline
        for each, unit in self._units.items() if baseline and self._goal.objective.cost else ():
            if each.figure.name == "kl":
                budgets.append(unit)
            elif each.figure.percent and each.figure.name.startswith("top1") and baseline:
                missed = max(100 - self._origin(each.figure), 1.0)
                nats = baseline.figures.get("kl") or (missed / priors.POINTS_PER_ROOT_NAT) ** 2
                budgets.append(nats * ((1 + unit / missed) ** 2 - 1))
        whole = sum(rung.damage for rung in self.ladder.rungs)
        if self.ladder.in_nats and budgets and whole > 0:
            return priors.LogNormal(whole / min(budgets), priors.DAMAGE_SPREAD_IN_NATS)
        usual = priors.USUAL_DAMAGE[self.ladder.scored]
        falls = [unit / (abs(self._origin(r.figure)) or 1) for r, unit in self._units.items()]
        is_accuracy = self._goal.objective.cost and self._goal.figure.higher
        if self.on_ladder and is_accuracy and min(falls) > priors.LEAST_FALL:
            usual = (priors.USUAL_FALL / min(falls)) ** (1 / priors.POWER.median)
            return priors.LogNormal(usual, priors.DAMAGE_SPREAD_BY_FALL)
        return priors.LogNormal(usual, priors.DAMAGE_SPREAD)

    def _needed_margin(self) -> Array:
        """For each particle, how far inside the bound a loss must lie for a verdict of a pass."""
        emulated = [config for config in self._study.measured if config.windows]
        if not emulated:
            return _NOISE_MARGIN * self._noise_of_margins()
        lowered = [config for config in emulated if config.point.rungs] or emulated
        nearest = min(lowered, key=lambda config: abs(self.loss(config) - 1))
        margins = (
            self._evidence.final_allowance(nearest, each) / unit
            for each, unit in self._units.items()
        )
        return np.full(PARTICLES, min(max(margins), 1.0))

    def _noise_of_margins(self) -> Array:
        """For each particle. A relative bound is as noisy as the figure that is held to it."""
        is_relative = any(each.relative for each in self._units)
        return self.model.noise()[:, 0] * (math.sqrt(2) if is_relative else 1)

    def _chance(self, config: Config, limits: Array) -> float:
        return self.model.chance_of_seen(self._observed.index(config), limits)
