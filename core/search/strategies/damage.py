"""What each rung does to accuracy, as the trials so far allow: a sample of possible devices.

Damage adds up. Most of it is a background, which follows the scores or the formats, and which
each level, role, layer and group may defy. A few sensitive groups add a spike that nothing
foretold. A config's *loss* is a power of its damage, levels off, and is 1 at the threshold.

The sample is kept by sequential Monte Carlo, with a fixed seed, so a resume goes the same way.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpconsole.core.search.ladder import Ladder
from mpconsole.core.search.strategies.moves import Array, Indices, Moves

PARTICLES = 240

_SLOTS = 12  # for spikes
_SPIKES = {True: 1.0, False: 3.0}  # how many are expected, with scores and without
_USUAL_DAMAGE = {True: 3.0, False: 1.0}  # of the whole background
_TEMPERATURES = (0.3, 0.5, 0.75, 1.0, 1.0)
_SWEEPS = 5  # at each
_NEWTON_STEPS = 4


@dataclass(frozen=True)
class Observation:
    depths: tuple[int, ...]
    loss: float | None  # None if it is only known to be too much


def _squeezed(loss: Array | float) -> Array:
    """Errors are absolute for a small loss, and relative for a large one."""
    squeezed: Array = np.arcsinh(2 * np.asarray(loss))
    return squeezed


_AT_THRESHOLD = _squeezed(1.0)


class Devices:
    """All parameters are standard normal under the prior, but for the spikes' groups."""

    def __init__(self, ladder: Ladder, moves: Moves) -> None:
        self._moves, self._random = moves, np.random.default_rng(0)
        prior = np.array([rung.damage for rung in ladder.rungs])
        prior = np.maximum(prior, 1e-6 * prior.mean() + 1e-300)
        self._log_prior = np.log(prior * _USUAL_DAMAGE[ladder.scored] / prior.sum())
        doubt = 0.35 if ladder.in_nats else 0.6
        effects = [  # the id that each rung has, and the effect's deviation in logs
            (np.zeros_like(moves.level), 1.5),
            (moves.level, 0.7 if ladder.in_nats else 1.2),
            (moves.role[moves.group_of], doubt),
            (moves.layer[moves.group_of], doubt),
            (moves.group_of, doubt),
        ]
        rows = [np.eye(ids.max() + 1)[:, ids] * size for ids, size in effects]
        # Scores may be too flat or too steep, and at each level in its own way.
        at_level = rows[1] > 0
        density = np.log(prior / [rung.share for rung in ladder.rungs]) * at_level
        centred = density - (density.sum(axis=1) / at_level.sum(axis=1))[:, None] * at_level
        rows.append(0.6 * doubt * centred.clip(-6, 6))
        self._design = np.vstack(rows)
        self._kind = np.repeat(range(len(rows)), [len(each) for each in rows])
        self._spiking = min(_SPIKES[ladder.scored], 0.2 * moves.groups) / _SLOTS
        normal = self._random.standard_normal
        self._state: dict[str, np.ndarray] = {
            "effects": normal((PARTICLES, len(self._design))),
            "link": normal((PARTICLES, 4)),
            "spike": normal((PARTICLES, _SLOTS, 2)),
            "group": self._spike_groups((PARTICLES, _SLOTS)),
        }
        self.scored = ladder.scored
        self.seen: list[Observation] = []
        self.resolution = 0.0  # of a reading, as a loss

    def learn(self, observations: Sequence[Observation]) -> None:
        """From those beyond what it has `seen`."""
        for observation in observations[len(self.seen) :]:
            self.seen.append(observation)
            self._depths = np.array([each.depths for each in self.seen])
            self._taken = self._moves.taken(self._depths).T
            losses = np.array([each.loss or 0.0 for each in self.seen])
            # A stepped figure only places the loss within an interval.
            self._read = _squeezed(losses + self.resolution * np.array([[-0.5], [0.5]]))
            self._censored = np.array([each.loss is None for each in self.seen])
            self._anneal()

    def background(self) -> Array:
        """[particle, rung]"""
        return self._background(self._state["effects"])

    def spikes(self) -> Array:
        """[particle, rung]"""
        moves, rows = self._moves, np.arange(PARTICLES)[:, None]
        added = np.zeros((PARTICLES, moves.groups + 1, moves.deepest.max() + 1))
        group = self._state["group"]
        for depth in range(1, added.shape[-1]):
            left = np.append(moves.deepest, 0)[group] - depth
            np.add.at(added[..., depth], (rows, group), _spike(self._state["spike"], left))
        return np.diff(added)[:, moves.group_of, moves.depth_of - 1]

    def readings(self, damage: Array) -> Array:
        """What a trial might read for each [particle, config], in an order-keeping scale."""
        expected, spread = self._expected(damage, self._state["link"])
        luck = np.random.default_rng(0).standard_normal((PARTICLES, 1))
        return expected + (spread + 0.3 * self.resolution) * luck

    def chance_to_pass(self, damage: Array, limits: Array) -> Array:
        """For each config, that it is within each particle's limit: by a reading, and in truth."""
        expected, spread = self._expected(damage, self._state["link"])
        margin = (_squeezed(limits)[:, None] - expected) / spread
        chance: Array = ((0.5 + 0.5 * np.tanh(0.85 * margin)) * (margin > 0)).mean(axis=0)
        return chance

    def _expected(self, damage: Array, link: Array) -> tuple[Array, Array]:
        floor, power, ceiling, noise = np.exp(link * (1.5, 0.4, 2.0, 1.0)).T[:, :, None]
        floor, power, ceiling = 0.1 * floor, 0.8 * power, 1.3 + 30 * ceiling
        loss = ((floor + damage) ** power - floor**power) / ((floor + 1) ** power - floor**power)
        loss = loss * ceiling / (ceiling + loss - 1)
        expected = _squeezed(loss)
        # Far beyond the threshold, the curve's shape is anyone's guess.
        beyond = 0.05 * np.maximum(expected - _AT_THRESHOLD, 0)
        return expected, 0.01 + 0.03 * noise + beyond

    def _likelihood(self, damage: Array, link: Array) -> Array:
        expected, spread = self._expected(damage, link)
        # Student's t, since one reading may be false.
        lowest, highest = self._read
        miss = np.maximum(np.maximum(lowest - expected, expected - highest), 0)
        each = -3 * np.log1p((miss / spread) ** 2 / 5) - np.log(spread + 0.38 * (highest - lowest))
        if self._censored.any():
            failing = np.log(0.51 + 0.49 * np.tanh((expected - _AT_THRESHOLD) / spread))
            each = np.where(self._censored, failing, each)
        total: Array = each.sum(axis=1)
        return total

    def _anneal(self) -> None:
        """Warmed first, so that a surprise can overturn what the earlier trials suggested."""
        state = self._state
        state["from background"] = self.background() @ self._taken
        state["from spikes"] = self._from_spikes(state["spike"], state["group"]).sum(axis=1)
        state["fit"] = self._likelihood(
            state["from background"] + state["from spikes"], state["link"]
        )
        before = _TEMPERATURES[0] / 2
        for temperature in _TEMPERATURES:
            self._resample((temperature - before) * state["fit"])
            self._temperature = before = temperature
            for _ in range(_SWEEPS):
                self._move_background()
                for _ in range(3):
                    self._accept({"link": self._nudged(state["link"])})
                    self._move_spikes()
            if temperature == 1:
                self._redraw_background()

    def _resample(self, log_weights: Array) -> None:
        weights = np.exp(log_weights - log_weights.max()).cumsum()
        rows = np.searchsorted(weights, (np.arange(PARTICLES) + 0.5) / PARTICLES * weights[-1])
        for name, values in self._state.items():
            self._state[name] = values[rows]

    def _move_background(self) -> None:
        for kind in range(self._kind.max() + 1):
            effects, chosen = self._state["effects"].copy(), self._kind == kind
            effects[:, chosen] = self._nudged(effects[:, chosen])
            self._accept_effects(effects)

    def _redraw_background(self) -> None:
        """Afresh from the prior, and then bent by Gauss-Newton to the sums that it had.

        Small steps cannot cross so many dimensions, and particles that stay alike are too sure.
        """
        state = self._state
        drawn, effects = self._random.standard_normal(state["effects"].shape), state["effects"]
        others = state["from spikes"] + 0.02
        wanted = np.log(state["from background"] + others)
        for _ in range(_NEWTON_STEPS):
            parts = self._background(effects)[:, None] * self._taken.T
            sums = parts.sum(axis=2) + others
            slopes = (parts.reshape(-1, parts.shape[2]) @ self._design.T).reshape(*sums.shape, -1)
            slopes /= sums[..., None]
            missing = (wanted - np.log(sums))[..., None] + slopes @ (effects - drawn)[..., None]
            among = slopes @ slopes.transpose(0, 2, 1) + 0.01**2 * np.eye(len(self.seen))
            effects = drawn + (slopes * np.linalg.solve(among, missing)).sum(axis=1).clip(-8, 8)
        self._accept_effects(effects)

    def _accept_effects(self, effects: Array) -> None:
        sums = self._background(effects) @ self._taken
        self._accept({"effects": effects, "from background": sums})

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

    def _background(self, effects: Array) -> Array:
        background: Array = np.exp(self._log_prior + effects @ self._design)
        return background

    def _spike_groups(self, shape: tuple[int, ...]) -> Indices:
        """One past the last group is an empty slot."""
        groups = self._moves.groups
        there = self._random.random(shape) < self._spiking
        return np.where(there, self._random.integers(0, groups, shape), groups)

    def _from_spikes(self, spikes: Array, where: Indices) -> Array:
        """What each adds to each observation, along a new last axis."""
        depths = np.pad(self._depths.T, ((0, 1), (0, 0)))[where]
        left = np.append(self._moves.deepest, 0)[where][..., None] - depths
        return _spike(spikes[..., None, :], left) * (depths > 0)


def _spike(spikes: Array, levels_left: Indices) -> Array:
    """Its damage at the last level, and some times less at each level above."""
    log_size, log_ratio = 1.1 + 1.6 * spikes[..., 0], 2.2 + 1.4 * spikes[..., 1]
    damage: Array = np.exp(log_size - np.abs(log_ratio) * np.maximum(levels_left, 0))
    return damage
