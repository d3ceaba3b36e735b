"""Candidates that leave the ladder, and what each is worth, as a share of the best cost yet.

Each is one of two kinds. An *attempt* is the knapsack's answer, and is worth its chance to pass
times its gain. A *probe* lowers a part of the name hierarchy, as in group testing, and is worth
what its reading would add to the knapsack's value.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from mpconsole.core.search.model.damage import PARTICLES, DamageModel, normal_chance
from mpconsole.core.search.model.moves import Array, Indices, Moves
from mpconsole.core.search.model.timing import Savings

_FATAL = 4.0  # budgets that a fatal spike counts as, since no share of one can be afforded
_OUTCOMES = 4  # of a probe, that are told apart
_NORMAL = ((-2.334, 0.046), (-0.742, 0.454), (0.742, 0.454), (2.334, 0.046))  # Gauss-Hermite
_FILLS = 6
_FIRST_STEP = 0.2  # of the bar: a probe worth less leads nowhere, whatever is at stake
_ATTEMPT_WEIGHT = 0.5  # beside a probe: what an attempt gains now, a later one could gain too


@dataclass(frozen=True)
class Need:
    """A requirement on a cost."""

    savings: Savings
    least: float


@dataclass(frozen=True)
class Knapsack:
    moves: Moves
    model: DamageModel
    scored: bool
    limits: Array  # the most loss that passes or, without an objective, that is better than `best`
    objective: Savings | None  # None to lose least
    needs: list[Need]
    best: Indices | None
    tried: Indices  # [config, group]
    failures: Indices
    pending: Indices

    def choose(self, bar: float, *, may_probe: bool) -> Indices | None:
        """The depths of the next trial, or None if nothing is worth `bar`."""
        attempts = self._open(np.array(list(self._attempts())))
        gains = self._gain(self.moves.taken(attempts)) * self._novelty(attempts)
        attempt = attempts[gains.argmax()] if len(gains) and gains.max() > bar else None
        if not may_probe or not (self.objective or self.best is not None):
            return attempt
        probes = self._open(np.array([*attempts, *self._probes()]), even_failing=True)
        if not len(probes):
            return attempt
        gain = self._gain(self.moves.taken(probes)) * ~self._doomed(probes)
        worth = (self._knowledge(probes) + _ATTEMPT_WEIGHT * gain) * self._novelty(probes)
        # What a probe teaches takes a second trial to use.
        worthwhile = worth.max() > 2 * bar
        if not worthwhile and attempt is None and worth.max() > _FIRST_STEP * bar:
            worthwhile = self._open_question(bar)
        return probes[worth.argmax()] if worthwhile else attempt

    @cached_property
    def _background(self) -> Array:
        return self.model.background()

    @cached_property
    def _spikes(self) -> Array:
        return self.model.spikes()

    @cached_property
    def _damage(self) -> Array:
        return self._background + self._spikes

    @cached_property
    def _budget(self) -> float:
        if self.objective or self.best is None:
            return float(np.clip(self.limits.mean(), 1e-3, 1))
        return max(float(np.median(self._damage @ self._taken_by_best)), 1e-3)

    @cached_property
    def _risks(self) -> Array:
        """Spikes, as a knapsack should count them."""
        return np.where(self._spikes > 0.7 * self._budget, _FATAL * self._budget, self._spikes)

    @cached_property
    def _taken_by_best(self) -> Array:
        return self.moves.taken(
            np.zeros(self.moves.groups, int) if self.best is None else self.best
        )

    @cached_property
    def _blocks(self) -> Indices:
        """An id for each group. No trial has told those of one block apart."""
        signatures = np.vstack([self.tried, self.moves.deepest]).T
        return np.unique(signatures, axis=0, return_inverse=True)[1].ravel()

    def _pooled(self, risks: Array, blocks: Indices) -> Array:
        """Each rung's mean over its block, or chance gaps in the sample would look like safety."""
        ids = blocks[self.moves.group_of] * (self.moves.deepest.max() + 1) + self.moves.depth_of
        counts = np.maximum(np.bincount(ids), 1)
        return np.array([(np.bincount(ids, row) / counts)[ids] for row in np.atleast_2d(risks)])

    @cached_property
    def _expected_risk(self) -> Array:
        risk: Array = self._pooled(self._risks.mean(axis=0), self._blocks)[0]
        return risk

    def _gain(self, taken: Array) -> Array:
        """Each config's expected gain over the best so far."""
        damage = self._damage @ taken.T
        chance = np.ones(len(taken))
        for need in self.needs:
            margin = taken @ need.savings.mean - need.least + 1e-12
            chance *= normal_chance(margin / (need.savings.spread(taken) + 1e-15))
        if self.objective is None:
            if self.best is None:  # something must pass first, and the less damage the better
                return chance * (1 + 0.1 / (1 + np.median(damage, axis=0)))
            own = (self._damage @ self._taken_by_best)[:, None] + 1e-9
            better: Array = np.maximum(1 - damage / own, 0).mean(axis=0)
            return chance * np.minimum(better, self.model.chance_within(damage, self.limits))
        chance *= self.model.chance_within(damage, self.limits)
        saved = (taken - self._taken_by_best) @ self.objective.mean / self._cost
        return chance * np.maximum(saved + (self.best is None), 0)

    @cached_property
    def _cost(self) -> float:
        saved = self._taken_by_best @ self.objective.mean if self.objective else 0.0
        return max(1 - float(saved), 0.05)

    def _attempts(self) -> Iterator[Indices]:
        """Knapsacks for bold and for wary views of the spikes, from scratch and from the best."""
        background = self._background.mean(axis=0)
        for saving in self._blends():
            for wariness in (0.25, 1.0, 4.0):
                order = self.moves.order(background + wariness * self._expected_risk, saving)
                yield from self._filled(order, np.zeros(len(saving)))
                if self.objective and self.best is not None:
                    yield from self._filled(order, self._taken_by_best)

    def _blends(self) -> Iterator[Array]:
        """The objective's savings, with more and more weight on the costs that are bounded."""
        needed = sum((need.savings.mean for need in self.needs), np.zeros(len(self._taken_by_best)))
        if self.objective is None:
            yield needed
        else:
            weights = (0, 0.3, 1, 3, 30) if self.needs else (0,)
            yield from (self.objective.mean + weight * needed for weight in weights)

    def _filled(self, order: Indices, start: Array) -> Iterator[Indices]:
        """The best run of rungs in this order, and then the best few of those that come next."""
        moves, order = self.moves, order[start[order] == 0]
        runs = np.tile(start, (len(order) + 1, 1))
        runs[1:, order] = np.tri(len(order))
        gains = self._gain(runs) * ~self._doomed(self._depths(runs))
        taken, gain = runs[gains.argmax()], gains.max()
        yield self._depths(taken)
        if self.objective is None and gains.argmax():  # its last rung may be more than is needed
            taken, gain = runs[gains.argmax() - 1], 0.0
        for _ in range(_FILLS):
            free = order[moves.depth_of[order] == self._depths(taken)[moves.group_of[order]] + 1]
            free = free[: max(8, len(free) // 4)]
            runs = np.tile(taken, (len(free), 1))
            runs[np.arange(len(free)), free] = 1
            gains = self._gain(runs) * ~self._doomed(self._depths(runs))
            if not len(free) or gains.max() <= gain:
                return
            taken, gain = runs[gains.argmax()], gains.max()
            yield self._depths(taken)

    def _depths(self, taken: Array) -> Indices:
        depths: Indices = (taken @ self._membership).round().astype(np.int64)
        return depths

    @cached_property
    def _membership(self) -> Array:
        return np.eye(self.moves.groups)[self.moves.group_of]

    def _probes(self) -> list[Indices]:
        """Parts of the model, and of its suspect blocks, at each level."""
        moves, probes = self.moves, {}
        risk = self._expected_risk @ self._membership / self._budget
        blocks = [np.flatnonzero(self._blocks == block) for block in np.unique(self._blocks)]
        suspect = sorted(
            (b for b in blocks if risk[b].sum() > 0.2),
            key=lambda b: -risk[b].sum() * len(b) ** 0.5 * (len(b) > 1),
        )
        doubtful = np.flatnonzero(risk > 0.05)
        parts = [
            *(block[: -(-len(block) // pieces)] for block in suspect[:6] for pieces in (1, 2, 4)),
            *(
                np.concatenate([b[: -(-len(b) // 2)] for b in suspect[:n]])
                for n in (2, 3, 4)
                if suspect
            ),
            *(doubtful[: -(-len(doubtful) // pieces)] for pieces in (1, 2, 4, 8)),
            *(np.flatnonzero(moves.part == part) for part in range(min(moves.part.max() + 1, 6))),
            *(np.flatnonzero(moves.role == role) for role in range(min(moves.role.max() + 1, 8))),
            np.arange(moves.groups),
        ]
        bases = [
            np.zeros(moves.groups, dtype=np.int64),
            *([] if self.best is None else [self.best]),
        ]
        for part in parts:
            for base in bases:
                for above in range(min(moves.deepest.max(), 3)):
                    probe = base.copy()
                    probe[part] = np.maximum(moves.deepest[part] - above, base[part])
                    probes[probe.tobytes()] = probe
        return list(probes.values())

    def _knowledge(self, probes: Indices) -> Array:
        """What knowing each probe's figures would add to the knapsack's value."""
        taken = self.moves.taken(probes)
        ranks = self.model.readings(self._damage @ taken.T).argsort(axis=0).argsort(axis=0)
        outcomes = np.eye(_OUTCOMES)[ranks * _OUTCOMES // PARTICLES] * (_OUTCOMES / PARTICLES)
        # Any split of a sample seems to teach something, so a shuffled one is the zero.
        shuffled = outcomes[np.random.default_rng(0).permutation(PARTICLES)]
        weights = np.concatenate([outcomes, shuffled], axis=2).transpose(1, 2, 0)
        damage = weights @ self._background
        for row, probe, risks in zip(damage, probes, weights @ self._risks, strict=True):
            row += self._pooled(risks, self._blocks * (self.moves.deepest.max() + 1) + probe)
        savings = self.objective or self.needs[0].savings
        values = self._value(damage.reshape(-1, taken.shape[1]), savings.mean[None])
        told, untold = values.reshape(len(probes), 2, _OUTCOMES).mean(axis=2).T
        gain: Array = told - untold
        if savings.covariance is None:
            return gain
        expected = (self._background.mean(axis=0) + self._expected_risk)[None]
        surprise = savings.surprise(taken)
        timed = sum(
            odds * self._value(expected, savings.mean + z * surprise) for z, odds in _NORMAL
        )
        gain += timed - self._value(expected, savings.mean[None])
        return gain

    def _open_question(self, bar: float) -> bool:
        """Whether several probes would pay together, where none does alone.

        Finding the spikes takes a bisection of the groups, and finding what saves time one of the
        roles. Either takes one more trial to use.
        """
        moves, savings = self.moves, self.objective or self.needs[0].savings
        kinds = moves.role[moves.group_of] * len(moves.level) + moves.level
        roles = np.unique(kinds, return_inverse=True)[1]
        members = np.eye(roles.max() + 1)[roles]
        usual = self._background.mean(axis=0)
        expected, saving = (usual + self._expected_risk)[None], savings.mean[None]
        now = self._value(expected, saving)[0]
        # Without scores, how much each role suffers is as open as the spikes are.
        by_role = (self._background @ members / (usual @ members))[:, roles]
        damage = usual * (1 if self.scored else by_role) + self._risks
        if self._value(damage, saving).mean() - now > bar * np.log2(2 * moves.groups):
            return True
        if savings.covariance is None:
            return False
        across = members.T @ savings.covariance
        root = np.linalg.cholesky(across @ members + 1e-12 * np.eye(len(across)))
        luck = np.random.default_rng(0).standard_normal((PARTICLES // 2, len(across)))
        surprises = np.vstack([luck, -luck]) @ np.linalg.solve(root, across)
        at_stake = self._value(expected, saving + surprises).mean() - now
        return bool(at_stake > bar * np.log2(2 * len(across)))

    def _value(self, damage: Array, saving: Array) -> Array:
        damage, saving = np.broadcast_arrays(damage, saving)
        if self.objective:
            return self.moves.most_saving(damage, saving, self._budget) / self._cost
        least = min(self.needs[0].least, 0.999 * np.maximum(saving, 0).sum(axis=1).min())
        return -self.moves.least_damage(damage, saving, least) / self._budget

    def _open(self, configs: Indices, *, even_failing: bool = False) -> Indices:
        """Those that are new, each once."""
        configs = np.unique(configs, axis=0)
        asked = np.vstack([self.tried, self.pending])
        new = ~(configs[:, None] == asked).all(axis=2).any(axis=1)
        return np.compress(new if even_failing else new & ~self._doomed(configs), configs, axis=0)

    def _doomed(self, configs: Indices) -> np.ndarray:
        """Whether each lowers all that some failure did. It could pass by luck alone."""
        least = (configs[:, None] - self.failures).min(axis=2)
        doomed: np.ndarray = least.max(axis=1, initial=-1) >= 0
        return doomed

    def _novelty(self, configs: Indices) -> Array:
        """The share of what each would tell that the trials under way will not."""
        if not (len(self.pending) and len(configs)):
            return np.ones(len(configs))
        damage = self._damage @ self.moves.taken(np.vstack([self.pending, configs])).T
        alike = np.atleast_2d(np.corrcoef(self.model.readings(damage).T))[
            : len(self.pending), len(self.pending) :
        ]
        novelty: Array = (1 - np.nan_to_num(alike) ** 2).min(axis=0)
        return novelty
