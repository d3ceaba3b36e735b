"""What each rung does to accuracy, as the trials so far allow: a sample of particles.

Damage adds up. Most of it is a background, which follows the scores or the formats, and which
each level, role, layer and group may defy. A few sensitive groups add a spike that nothing
foretold. A config's *loss* is a power of its damage, levels off, and is 1 at the threshold. A trial
shows that loss, with the config's own luck and the reading's noise.

The sample is kept by sequential Monte Carlo, with a fixed seed, so a resume goes the same way.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mpconsole.core.search.ladder import Ladder
from mpconsole.core.search.model import priors
from mpconsole.core.search.model.moves import Array, Indices, Moves

PARTICLES = 240

_SLOTS = 12  # for spikes
_LINK_MOVES = 3  # in each sweep
_NEWTON_STEPS = 4
_LARGEST_LOG = 30.0  # of a damage, which a Newton step that overshoots must not overflow
_LUCKY = 0.5  # of a config's luck: a pass that needs more would not hold on other text
_LUCK_DEVIATIONS = 1.29  # the standard deviation of Student's t with 5 degrees of freedom

# The link from damage to a reading, with a column of the particles for each of its parameters.
_LINK = (priors.FLOOR, priors.POWER, priors.CEILING, priors.LUCK, priors.READING_NOISE)
_NOISE, _SHARED_ERROR, _OFFSET = len(_LINK) - 1, len(_LINK), len(_LINK) + 1


@dataclass(frozen=True)
class _Schedule:
    """How hard a fit moves the particles."""

    temperatures: tuple[float, ...]
    sweeps: int  # at each temperature
    spike_moves: int  # rounds of them in each sweep


_FULL = _Schedule((0.3, 0.5, 0.75, 1.0, 1.0), sweeps=5, spike_moves=3)
# Trials on the ladder show only sums along it, and so leave far less to explore.
_ALONG_THE_LADDER = _Schedule((0.3, 0.6, 1.0), sweeps=1, spike_moves=1)


@dataclass(frozen=True)
class Observation:
    depths: tuple[int, ...]
    loss: float | None  # None if it is only known to be too much
    readings: int = 1  # that it is the mean of
    error: float = 0.0  # known, and its own: that of its windows
    shared_error: float = 0.0  # known, and the same way for all: the text's, or the baseline's


@dataclass(frozen=True)
class Conditions:
    """What all observations have in common, in losses."""

    step: float = 0.0  # between two values that the figure can have
    noise: float = 0.0  # of one reading, as the repeats show it
    freedom: int = 0  # the degrees of freedom of that
    has_baseline: bool = True  # if not, the baseline's own loss is unknown


def squeezed(loss: Array | float) -> Array:
    """Errors are absolute for a small loss, and relative for a large one."""
    values: Array = np.arcsinh(2 * np.asarray(loss))
    return values


def _slope(loss: Array | float) -> Array:
    """Of `squeezed`."""
    slope: Array = 2 / np.sqrt(1 + 4 * np.square(loss))
    return slope


def normal_chance(deviations: Array) -> Array:
    """The normal distribution function, to within 0.01."""
    return 0.5 + 0.5 * np.tanh(0.85 * deviations)


_AT_THRESHOLD = squeezed(1.0)


class DamageModel:
    """All parameters are standard normal under the prior, but for the spikes' groups."""

    def __init__(
        self, ladder: Ladder, moves: Moves, whole: priors.LogNormal, *, on_ladder: bool
    ) -> None:
        """`whole` is the damage of all the rungs."""
        self._moves, self._random = moves, np.random.default_rng(0)
        self._schedule = _ALONG_THE_LADDER if on_ladder else _FULL
        prior = np.array([rung.damage for rung in ladder.rungs])
        prior = np.maximum(prior, 1e-6 * prior.mean() + 1e-300)
        spread = priors.GROUP_SPREAD[ladder.scored]
        level_spread = priors.LEVEL_SPREAD[ladder.in_nats] if moves.level.any() else 0.0
        effects = [  # the id that each rung has, and the effect's spread
            (np.zeros_like(moves.level), whole.spread),
            (moves.level, level_spread),
            (moves.role[moves.group_of], spread),
            (moves.layer[moves.group_of], spread),
            (moves.group_of, spread),
        ]
        rows = [np.eye(ids.max() + 1)[:, ids] * size for ids, size in effects]
        # Scores may be too flat or too steep, and at each level in its own way.
        at_level = np.eye(moves.level.max() + 1)[:, moves.level]
        density = np.log(prior / [rung.share for rung in ladder.rungs]) * at_level
        centred = density - (density.sum(axis=1) / at_level.sum(axis=1))[:, None] * at_level
        if not ladder.in_nats:  # scores of unknown scale that spread too far are only an order
            spreads = np.sqrt((centred**2).sum(axis=1) / at_level.sum(axis=1))[:, None]
            tamed = centred / np.maximum(spreads / priors.WIDEST_SCORE_SPREAD, 1)
            prior, centred = prior * np.exp((tamed - centred).sum(axis=0)), tamed
        self._log_prior = np.log(prior * whole.median / prior.sum())
        rows.append(priors.STEEPNESS_SPREAD[ladder.in_nats] * centred.clip(-6, 6))
        self._design = np.vstack(rows)
        self._covariance = self._design.T @ self._design  # of the rungs' log damages
        edges = np.cumsum([0, *map(len, rows)])
        self._kinds = [slice(*pair) for pair in pairwise(edges) if self._design[slice(*pair)].any()]
        self._deepest = np.append(moves.deepest, 0)  # one past the last group is an empty slot
        self._spiking = min(priors.SPIKES[ladder.scored], 0.2 * moves.groups) / _SLOTS
        normal = self._random.standard_normal
        self._state: dict[str, np.ndarray] = {
            "effects": normal((PARTICLES, len(self._design))),
            "link": normal((PARTICLES, _OFFSET + 1)),
            "spike": normal((PARTICLES, _SLOTS, 2)),
            "group": self._spike_groups((PARTICLES, _SLOTS)),
        }
        self._state["log background"] = self._log_prior + self._state["effects"] @ self._design
        self.seen: list[Observation] = []
        self.conditions = Conditions()
        self.surprises: list[float] = []  # for each, the chance that it had of so large a loss

    def learn(self, observations: Sequence[Observation], conditions: Conditions) -> None:
        """They begin with the configs that it has `seen`, whose readings may have grown since."""
        known = len(self.seen)
        is_new = (list(observations), conditions) != (self.seen, self.conditions)
        self.conditions = conditions
        if is_new and len(observations) == known > 0:
            self._fit(observations)
        for count in range(known + 1, len(observations) + 1):
            self.surprises.append(self._chance_of_worse(observations[count - 1]))
            self._fit(observations[:count])

    def background(self) -> Array:
        """[particle, rung]"""
        background: Array = np.exp(self._state["log background"])
        return background

    def spikes(self) -> Array:
        """[particle, rung]"""
        moves, rows = self._moves, np.arange(PARTICLES)[:, None]
        added = np.zeros((PARTICLES, moves.groups + 1, moves.deepest.max() + 1))
        group = self._state["group"]
        for depth in range(1, added.shape[-1]):
            left = self._deepest[group] - depth
            np.add.at(added[..., depth], (rows, group), _spike(self._state["spike"], left))
        return np.diff(added)[:, moves.group_of, moves.depth_of - 1]

    def noise(self) -> Array:
        """[particle, 1]: of one reading."""
        return self._noise(self._state["link"])

    def losses(self, damage: Array) -> Array:
        """Each [particle, config]'s, less its luck."""
        return np.sinh(self._expected(damage, self._state["link"])[0]) / 2

    def readings(self, damage: Array) -> Array:
        """What a trial might read for each [particle, config], in an order-keeping scale."""
        expected, luck = self._expected(damage, self._state["link"])
        drawn = np.random.default_rng(0).standard_normal((PARTICLES, 1))
        return expected + (luck + 0.3 * self.conditions.step) * drawn

    def chance_within(self, damage: Array, limits: Array) -> Array:
        """For each config, that it is within each particle's limit, with little help from luck."""
        expected, luck = self._expected(damage, self._state["link"])
        margin = (squeezed(limits)[:, None] - expected) / luck
        chance: Array = (normal_chance(margin) * (margin > -_LUCKY)).mean(axis=0)
        return chance

    def chance_of_seen(self, place: int, limits: Array) -> float:
        """That a config which it has seen is truly within each particle's limit."""
        link = self._state["link"]
        damage = self._state["from background"] + self._state["from spikes"]
        expected, luck = (each[:, place] for each in self._expected(damage, link))
        read = self._read.mean(axis=0)[place] - self._shift(link)[:, place]
        error, luck = self._errors(link)[:, place] + 1e-9, _LUCK_DEVIATIONS * luck
        # Its readings and the curve are two estimates of its loss, each weighed by its precision.
        weight = luck**2 / (luck**2 + error**2)
        loss, spread = expected + weight * (read - expected), np.sqrt(weight) * error
        return float(normal_chance((squeezed(limits) - loss) / spread).mean())

    def _chance_of_worse(self, observation: Observation) -> float:
        if observation.loss is None:
            return 1.0
        damage = (self.background() + self.spikes()) @ self._moves.taken(
            np.array([observation.depths])
        ).T
        expected, luck = self._expected(damage, self._state["link"])
        spread = np.hypot(
            luck, _slope(observation.loss) * (self.noise() + self.conditions.step / 2)
        )
        return float(normal_chance((expected - squeezed(observation.loss)) / spread).mean())

    def _expected(self, damage: Array, link: Array) -> tuple[Array, Array]:
        """The squeezed loss of each [particle, config], and the size of its luck."""
        floor, power, ceiling, luck = (_drawn(_LINK[at], link[:, at, None]) for at in range(4))
        ceiling += 1.3
        loss = ((floor + damage) ** power - floor**power) / ((floor + 1) ** power - floor**power)
        loss = loss * ceiling / (ceiling + loss - 1)
        if not self.conditions.has_baseline:
            loss += (1 - loss) * 0.95 * normal_chance(link[:, _OFFSET, None])
        expected = squeezed(loss)
        beyond = priors.LUCK_BEYOND * np.maximum(expected - _AT_THRESHOLD, 0)
        return expected, priors.LEAST_LUCK + luck + beyond

    def _noise(self, link: Array) -> Array:
        if not self.conditions.noise:
            return np.zeros((PARTICLES, 1))
        return _drawn(priors.READING_NOISE, link[:, _NOISE, None])

    def _errors(self, link: Array) -> Array:
        """Of each [particle, observation], squeezed."""
        variance = self._noise(link) ** 2 / self._readings + self._own_errors**2
        errors: Array = self._slopes * np.sqrt(variance)
        return errors

    def _shift(self, link: Array) -> Array:
        shift: Array = self._slopes * self._shared_errors * link[:, _SHARED_ERROR, None]
        return shift

    def _likelihood(self, damage: Array, link: Array) -> Array:
        expected, spread = self._expected(damage, link)
        if self._has_errors:
            expected, spread = expected + self._shift(link), np.hypot(spread, self._errors(link))
        # Student's t, since one reading may be false.
        lowest, highest = self._read
        miss = np.maximum(np.maximum(lowest - expected, expected - highest), 0)
        each = -3 * np.log1p((miss / spread) ** 2 / 5) - np.log(spread + 0.38 * (highest - lowest))
        if self._censored.any():
            failing = np.log(0.51 + 0.49 * np.tanh((expected - _AT_THRESHOLD) / spread))
            each = np.where(self._censored, failing, each)
        total: Array = each.sum(axis=1)
        if self.conditions.noise:
            ratio = self.conditions.noise / self._noise(link)[:, 0]
            total += (
                priors.WORTH_OF_A_REPEAT * self.conditions.freedom * (np.log(ratio) - ratio**2 / 2)
            )
        return total

    def _fit(self, observations: Sequence[Observation]) -> None:
        self.seen = list(observations)
        depths = np.array([each.depths for each in self.seen])
        self._taken = self._moves.taken(depths).T
        self._depths = np.pad(depths.T, ((0, 1), (0, 0)))  # [group or empty slot, observation]
        losses = np.array([each.loss or 0.0 for each in self.seen])
        # A stepped figure only places the loss within an interval.
        self._read = squeezed(losses + self.conditions.step * np.array([[-0.5], [0.5]]))
        self._slopes = _slope(losses)
        self._censored = np.array([each.loss is None for each in self.seen])
        self._readings = np.array([each.readings for each in self.seen])
        self._own_errors = np.array([each.error for each in self.seen])
        self._shared_errors = np.array([each.shared_error for each in self.seen])
        self._has_errors = bool(self.conditions.noise or self._own_errors.any())
        self._anneal()

    def _anneal(self) -> None:
        """Warmed first, so that a surprise can overturn what the earlier trials suggested."""
        state = self._state
        state["from background"] = self.background() @ self._taken
        state["from spikes"] = self._from_spikes(state["spike"], state["group"]).sum(axis=1)
        state["fit"] = self._likelihood(
            state["from background"] + state["from spikes"], state["link"]
        )
        schedule = self._schedule
        before = schedule.temperatures[0] / 2
        for temperature in schedule.temperatures:
            self._resample((temperature - before) * state["fit"])
            self._temperature = before = temperature
            for _ in range(schedule.sweeps):
                self._move_background()
                for _ in range(_LINK_MOVES):
                    self._accept({"link": self._nudged(state["link"])})
                for _ in range(schedule.spike_moves):
                    self._move_spikes()
            if temperature == 1:
                self._redraw_background()

    def _resample(self, log_weights: Array) -> None:
        weights = np.exp(log_weights - log_weights.max()).cumsum()
        rows = np.searchsorted(weights, (np.arange(PARTICLES) + 0.5) / PARTICLES * weights[-1])
        for name, values in self._state.items():
            self._state[name] = values[rows]

    def _move_background(self) -> None:
        for kind in self._kinds:
            effects = self._state["effects"].copy()
            nudged = self._nudged(effects[:, kind])
            change = (nudged - effects[:, kind]) @ self._design[kind]
            effects[:, kind] = nudged
            self._accept_effects(effects, self._state["log background"] + change)

    def _redraw_background(self) -> None:
        """Afresh from the prior, and then bent by Gauss-Newton to the sums that it had.

        Small steps cannot cross so many dimensions, and particles that stay alike are too sure.
        """
        state = self._state
        drawn = self._random.standard_normal(state["effects"].shape)
        log_drawn, log_background = self._log_prior + drawn @ self._design, state["log background"]
        others = state["from spikes"] + 0.02  # so that a sum near nothing has a finite logarithm
        wanted = np.log(state["from background"] + others)
        for _ in range(_NEWTON_STEPS):
            parts = np.exp(log_background)[:, None] * self._taken.T  # [particle, observation, rung]
            sums = parts.sum(axis=2) + others
            slopes = parts / sums[..., None]
            reach = (slopes.reshape(-1, slopes.shape[2]) @ self._covariance).reshape(slopes.shape)
            offsets = (log_background - log_drawn)[..., None]
            missing = (wanted - np.log(sums))[..., None] + slopes @ offsets
            among = reach @ slopes.transpose(0, 2, 1) + 0.01**2 * np.eye(len(self.seen))
            pulls = np.linalg.solve(among, missing).transpose(0, 2, 1)
            log_background = (log_drawn + (pulls @ reach)[:, 0]).clip(max=_LARGEST_LOG)
        effects = drawn + ((pulls @ slopes)[:, 0] @ self._design.T).clip(-8, 8)
        self._accept_effects(effects, self._log_prior + effects @ self._design)

    def _accept_effects(self, effects: Array, log_background: Array) -> None:
        sums = np.exp(log_background.clip(max=_LARGEST_LOG)) @ self._taken
        self._accept(
            {"effects": effects, "log background": log_background, "from background": sums}
        )

    def _move_spikes(self) -> None:
        random, groups = self._random, self._moves.groups
        for move in ("draw", "size", "anywhere", "draw", "near", "size"):
            spikes, where = self._state["spike"].copy(), self._state["group"].copy()
            odds = random.random(where.shape) + (move != "draw") * (where < groups)
            at = np.arange(PARTICLES), odds.argmax(axis=1)
            old = self._from_spikes(spikes[at], where[at])
            if move == "draw":
                spikes[at] = random.standard_normal((PARTICLES, 2))
                where[at] = self._spike_groups((PARTICLES,))
            elif move == "size":
                spikes[at] = self._nudged(spikes[at])
            else:
                reach = groups if move == "anywhere" else 4
                moved = (where[at] + random.integers(-reach, reach + 1, PARTICLES)) % groups
                where[at] = np.where(where[at] < groups, moved, groups)
            added = self._state["from spikes"] - old + self._from_spikes(spikes[at], where[at])
            self._accept({"spike": spikes, "group": where, "from spikes": np.maximum(added, 0)})

    def _accept(self, changes: dict[str, np.ndarray]) -> None:
        """Metropolis. Every proposal leaves the prior as it is, so only the fit decides."""
        new = self._state | changes
        fit = self._likelihood(new["from background"] + new["from spikes"], new["link"])
        gain = self._temperature * (fit - self._state["fit"])
        accepted = -self._random.exponential(size=PARTICLES) < gain
        for name, values in (changes | {"fit": fit}).items():
            self._state[name][accepted] = values[accepted]

    def _nudged(self, values: Array) -> Array:
        step = np.exp(self._random.uniform(-3.5, 0, (PARTICLES, 1)))
        nudged: Array = np.sqrt(1 - step**2) * values + step * self._random.standard_normal(
            values.shape
        )
        return nudged

    def _spike_groups(self, shape: tuple[int, ...]) -> Indices:
        """One past the last group is an empty slot."""
        groups = self._moves.groups
        there = self._random.random(shape) < self._spiking
        return np.where(there, self._random.integers(0, groups, shape), groups)

    def _from_spikes(self, spikes: Array, where: Indices) -> Array:
        """What each adds to each observation, along a new last axis."""
        depths = self._depths[where]
        left = self._deepest[where][..., None] - depths
        return _spike(spikes[..., None, :], left) * (depths > 0)


def _spike(spikes: Array, levels_left: Indices) -> Array:
    """Its damage at the last level, and some times less at each level above."""
    size, ratio = _drawn(priors.SPIKE, spikes[..., 0]), _drawn(priors.SPIKE_RATIO, spikes[..., 1])
    damage: Array = size * np.exp(-np.abs(np.log(ratio)) * np.maximum(levels_left, 0))
    return damage


def _drawn(prior: priors.LogNormal, normal: Array) -> Array:
    return prior.median * np.exp(prior.spread * normal)
