"""Learn from the shapes measured so far which few configs are worth trying on the rest.

A survey visits every shape, far-flung ones first. Then each measurement goes to whichever shape
stands to gain most, until none stands to gain enough, or a budget is spent.
"""

import heapq
import math
from collections import Counter, defaultdict, deque

import numpy as np

from mpconsole.core.autotune.features import spread_order
from mpconsole.core.autotune.gaussian_process import Indices
from mpconsole.core.autotune.strategies import LOOKAHEAD, Proposal, TuningSpace, TuningStrategy
from mpconsole.core.autotune.surrogate import Surrogate

_SURVEY_GAIN = 3  # a survey moves on at this many times the least gain
_BUDGETED_GAIN, _SURVEY_SHARE = 0.1, 0.8  # or at this gain, or once it has had this of a budget
_CLOSE_ENOUGH = 0.8  # of the largest gain known, which may be out of date
_SHORTLIST, _SHORTLIST_USES = 192, 8
_PATIENCE = 32  # failures on a shape where nothing has run, before it is given up
_TOO_FEW_TO_CHOOSE, _SMALL_SPACE = 2, 64  # configs
_NEWS, _TOLD = 1.05, 8  # a config this much faster than its shape's best is news to so many near it

_ASSUMED_GAIN, _ASSUMED_TRIES = 0.025, 6  # a first try's, for each doubling of the configs
_NO_GAIN, _LARGE_GAIN = 0.01, 0.25


class TrackRecord:
    """What a try has really gained, after so many in a row on its shape that gained nothing.

    The model may be sure, and wrong. This keeps a shape open for as long as such tries pay.
    """

    def __init__(self, configs: int) -> None:
        self._assumed = _ASSUMED_GAIN * math.log2(configs)
        self._misses: Counter[int] = Counter()  # by shape
        self._gains: defaultdict[int, float] = defaultdict(float)  # by the misses before them
        self._tries: Counter[int] = Counter()

    def add(self, shape: int, gain: float) -> None:
        misses = self._misses[shape]
        self._tries[misses] += 1
        self._gains[misses] += min(gain, _LARGE_GAIN)
        self._misses[shape] = 0 if gain > _NO_GAIN else misses + 1

    def expected_gain(self, shape: int) -> float:
        misses = self._misses[shape]
        gains = _ASSUMED_TRIES * self._assumed / (1 + misses) + self._gains[misses]
        return gains / (_ASSUMED_TRIES + self._tries[misses])


class GuidedTuning(TuningStrategy):
    def __init__(self, space: TuningSpace, least_gain: float, share: float | None = None) -> None:
        """A config is tried if it is expected to add `least_gain` to a shape's speed.

        With a `share` of all the measurements, it takes that many instead.
        """
        super().__init__(space)
        self._model = Surrogate(space)
        order = [shape for shape in spread_order(self._model.shapes) if shape in self._open]
        pairs = sum(map(len, space.offered))
        self._budget = None if share is None else max(len(order), int(share * pairs))
        # In a larger space, more of the gain lies several tries away, where no estimate sees it.
        depth = max(1.0, math.log2(len(space.configs)) / math.log2(_SMALL_SPACE))
        self._least_gain = least_gain / depth if share is None else 0.0
        self._survey = deque(order)
        self._queue: list[tuple[float, int]] = []  # by gain when last looked at, largest first
        self._gains: dict[int, float] = {}  # the queue's other entries are out of date
        self._few = {n for n, left in enumerate(self._untried) if len(left) <= _TOO_FEW_TO_CHOOSE}
        self._tries: Counter[int] = Counter()
        self._spent = 0
        self._record = TrackRecord(len(space.configs))
        self._shortlists: dict[int, tuple[int, Indices]] = {}

    @property
    def expected(self) -> int:
        surveyed = len(self.space.tasks) - len(self._survey) + 1
        guess = self.measurements * len(self.space.tasks) // surveyed + len(self._open)
        return self._budget or guess

    def _learn(self, shape: int, config: int, ms: float | None) -> None:
        had_winner = self._model.has_winner(shape)
        if had_winner:
            self._record.add(shape, max(0, self._model.best_ms(shape) / (ms or math.inf) - 1))
        if had_winner and ms and ms * _NEWS < self._model.best_ms(shape):
            for other in self._model.nearest(shape)[1 : _TOLD + 1]:
                if other in self._gains and config in self._untried[other]:
                    self._enqueue(other, 1.0)
        self._model.add(shape, config, ms)
        self._tries[shape] += 1
        if self._model.has_winner(shape):  # a hopeless shape takes nothing from the others
            self._spent += 1 if had_winner else self._tries[shape]
        elif self._tries[shape] >= max(_PATIENCE, math.sqrt(len(self.space.offered[shape]))):
            self._finish(shape)

    def _choose(self) -> Proposal | None:
        return self._next_in_survey() or self._most_promising()

    def _next_in_survey(self) -> Proposal | None:
        busy, proposal = [], None
        while self._survey and proposal is None:
            shape = self._survey.popleft()
            if shape in self._in_flight:
                busy.append(shape)
            elif shape in self._open:
                best, gain = self._best_for(shape)
                if self._needs_survey(shape, gain):
                    busy.append(shape)
                    proposal = best
                else:
                    self._enqueue(shape, gain)
        self._survey.extendleft(reversed(busy))
        return proposal

    def _needs_survey(self, shape: int, gain: float) -> bool:
        if self._budget is None:
            return gain >= _SURVEY_GAIN * self._least_gain
        has_room = self._spent + len(self._survey) < _SURVEY_SHARE * self._budget
        return (has_room and gain >= _BUDGETED_GAIN) or not self._model.has_winner(shape)

    def _most_promising(self) -> Proposal | None:
        busy, proposal = [], None
        while self._queue and proposal is None and not self._closing_soon():
            entry = heapq.heappop(self._queue)
            if (shape := entry[1]) in self._in_flight:
                busy.append(entry)
            elif shape in self._open and self._gains[shape] == -entry[0]:
                proposal = self._look_again(shape)
        for entry in busy:
            heapq.heappush(self._queue, entry)
        return proposal

    def _enqueue(self, shape: int, gain: float) -> None:
        self._gains[shape] = gain
        heapq.heappush(self._queue, (-gain, shape))

    def _closing_soon(self) -> bool:
        """A finished shape is reported before more are looked at, so that the table grows."""
        return any(shape not in self._in_flight for shape in self._closing)

    def _look_again(self, shape: int) -> Proposal | None:
        if self._budget is not None and self._spent + len(self._in_flight) >= self._budget:
            self._finish(shape)
            return None
        proposal, gain = self._best_for(shape)
        if gain < self._least_gain:
            self._finish(shape)
            return None
        self._enqueue(shape, gain)
        return proposal if gain >= _CLOSE_ENOUGH * -self._queue[0][0] else None

    def _best_for(self, shape: int) -> tuple[Proposal, float]:
        """In a large space, look at every config only now and then, and at the best between."""
        untried = self._untried[shape]
        first = untried if shape in self._few else self.space.hints.get(shape, ())
        if musts := [config for config in first if config in untried]:
            return Proposal(shape, musts[0], tuple(musts[1:])), math.inf
        made_at, shortlist = self._shortlists.get(shape, (0, np.empty(0, np.intp)))
        configs = np.array([config for config in shortlist if config in untried], np.intp)
        stale = self._tries[shape] - made_at >= min(_SHORTLIST_USES, made_at)
        if renew := stale or not configs.size:
            configs = np.fromiter(untried, np.intp)
        gains = self._model.promise(shape, configs)
        ranked = configs[np.argsort(-gains, kind="stable")]
        if renew:
            self._shortlists[shape] = self._tries[shape], ranked[:_SHORTLIST].copy()
        config, *following = ranked[:LOOKAHEAD].tolist()
        gain = max(float(gains.max()), self._record.expected_gain(shape))
        gain = gain if self._model.can_judge(shape) else math.inf
        return Proposal(shape, config, tuple(following)), gain
