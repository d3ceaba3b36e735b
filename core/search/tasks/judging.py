"""From both sides' samples to a verdict on each score."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
from msgspec.structs import replace

from mpconsole.core.errors import RunError
from mpconsole.core.search.tasks.paired import Array, flips_loss, graded_loss, holm
from mpconsole.core.search.tasks.results import TaskScore
from mpconsole.core.search.tasks.samples import Metric, Samples, Scale, score

RISK = 0.05  # of calling an equal checkpoint worse, on any score at all
# Without a tolerance, a pass must rule out a loss of this many points, or percent. That is about
# what a good 4-bit checkpoint loses, and what a task of a thousand documents can show.
_RESOLUTION = 2.0
_FEWEST_TO_PASS = 20  # fewer graded documents say little about how the rest would vary
_DRAWS_A_SCORE = 1000  # of the sign-flip test, whose least p must stay far below RISK / scores
_FEWEST_DRAWS = 10_000
_LOST_NAMED = 10


@dataclass(frozen=True)
class _Part:
    """One task's metric, on both sides."""

    task: str
    numbers: Mapping[str, int]  # lm-eval's, by document
    original: Metric
    checkpoint: Metric

    def paired(self) -> list[str]:
        """A task may leave a document out of a metric, and do so on one side only."""
        return [each for each in self.original.values if each in self.checkpoint.values]


@dataclass(frozen=True)
class _Units:
    """Turns changes in the documents' mean into what people read, and back."""

    scale: Scale
    mean: float  # the original's
    in_points: bool

    def change(self, shift: float) -> float:
        if self.in_points:
            return 100 * shift
        before = score(self.scale, self.mean)
        return 100 * (score(self.scale, self.mean + shift) - before) / abs(before)

    def margin(self, tolerance: float) -> float:
        if self.in_points:
            return tolerance / 100
        if self.scale == "perplexity":
            return math.log1p(tolerance / 100)
        return abs(self.mean) * tolerance / 100


def judge(
    original: Samples, checkpoint: Samples, tolerances: Mapping[str, float | None]
) -> list[TaskScore]:
    check_same_documents(original, checkpoint)
    outermost = original.outermost()
    rows = [
        (name, parts, _tolerance(outer, outermost, tolerances))
        for outer in outermost
        for name, parts in _pools(outer, original, checkpoint)
    ]
    draws = max(_FEWEST_DRAWS, _DRAWS_A_SCORE * len(rows))
    scores = [_compared(name, parts, tolerance, draws) for name, parts, tolerance in rows]
    tested = {place: each.p for place, each in enumerate(scores) if each.p is not None}
    for place, p in zip(tested, holm(list(tested.values())), strict=True):
        verdict = "worse" if p <= RISK else scores[place].verdict
        scores[place] = replace(scores[place], p=p, verdict=verdict)
    return scores


def check_same_documents(original: Samples, checkpoint: Samples) -> None:
    for name in sorted(original.tasks.keys() | checkpoint.tasks.keys()):
        first, second = (
            side.tasks[name].documents.keys() if name in side.tasks else set[str]()
            for side in (original, checkpoint)
        )
        if first != second:
            raise RunError(
                f"lm-eval did not ask both models the same in {name}: of the original's "
                f"{len(first):,} documents and the checkpoint's {len(second):,}, "
                f"{len(first & second):,} have the same prompt and answer"
            )


def _tolerance(
    name: str, outermost: list[str], tolerances: Mapping[str, float | None]
) -> float | None:
    if name in tolerances:
        return tolerances[name]
    entries = [glob for glob in tolerances if fnmatchcase(name, glob)]
    # It came from a tag, and lm-eval does not say from which.
    entries = entries or [
        tag for tag in tolerances if not any(fnmatchcase(each, tag) for each in outermost)
    ]
    return min((tolerances[each] for each in entries), key=lambda each: each or 0, default=None)


def _pools(name: str, original: Samples, checkpoint: Samples) -> Iterator[tuple[str, list[_Part]]]:
    """For each metric and filter, all of a group's tasks together if they score it alike."""
    pools: dict[tuple[str, str], list[_Part]] = defaultdict(list)
    for leaf in original.leaves(name):
        theirs = {(each.name, each.filter): each for each in checkpoint.tasks[leaf].metrics}
        for metric in original.tasks[leaf].metrics:
            key = metric.name, metric.filter
            other = theirs.get(key) or replace(metric, reported=None, scales=[], values={})
            pools[key].append(_Part(leaf, original.tasks[leaf].documents, metric, other))
    for parts in pools.values():
        if _common_scale(parts):
            yield name, parts
        else:
            yield from ((part.task, [part]) for part in parts)


def _common_scale(parts: list[_Part]) -> Scale | None:
    """None where no paired test can be made of them all."""
    metrics = [metric for part in parts for metric in (part.original, part.checkpoint)]
    directions = {metric.higher_is_better for metric in metrics}
    if directions not in ({True}, {False}) or not all(part.paired() for part in parts):
        return None
    shared = (scale for scale in metrics[0].scales if all(scale in m.scales for m in metrics))
    return next(shared, None)


def _compared(name: str, parts: list[_Part], tolerance: float | None, draws: int) -> TaskScore:
    """With the p-value of this score alone, and the verdict that it gets if it is not worse."""
    first = parts[0].original
    untested = TaskScore(
        task=name,
        metric=first.name,
        filter=first.filter,
        subtasks=len(parts),
        documents=len(parts[0].numbers),
        original=first.reported,
        checkpoint=parts[0].checkpoint.reported,
        higher_is_better=first.higher_is_better,
        tolerance=tolerance,
    )
    if not (scale := _common_scale(parts)):
        is_broken = untested.original is not None and untested.checkpoint is None
        return replace(untested, verdict="worse" if is_broken else "not_judged")

    documents = [(part, document) for part in parts for document in part.paired()]
    before, weights = np.array([part.original.values[each] for part, each in documents]).T
    after, their_weights = np.array([part.checkpoint.values[each] for part, each in documents]).T
    after = np.where(their_weights == weights, after, after * weights / their_weights.clip(1))
    mean_before, mean_after = (float(each.sum() / weights.sum()) for each in (before, after))

    rises_with_mean = scale in ("mean", "percent")
    gain = 1 if rises_with_mean == first.higher_is_better else -1  # of a rise in the mean
    losses = gain * (before - after)
    lost, won = int((losses > 0).sum()), int((losses < 0).sum())
    is_share = rises_with_mean and _is_share(before, weights) and _is_share(after, weights)
    units = _Units(scale, mean_before, in_points=is_share or score(scale, mean_before) == 0)
    margin = units.margin(tolerance or 0)
    is_binary = is_share and (weights == 1).all() and np.isin([before, after], (0, 1)).all()
    if is_binary:
        loss = flips_loss(lost, won, len(documents), margin)
    else:
        loss = graded_loss(losses, weights, margin, draws, is_share)

    ends = sorted(units.change(-gain * end) for end in (loss.low, loss.high))
    has_interval = len(documents) > 1 or is_share
    is_enough = is_share or len(documents) >= _FEWEST_TO_PASS
    passes = is_enough and loss.high <= units.margin(tolerance or _RESOLUTION)
    worst_first = (documents[place] for place in np.argsort(-losses, kind="stable")[:lost])
    first_lost = [(part.task, part.numbers[each]) for part, each in worst_first][:_LOST_NAMED]
    return replace(
        untested,
        documents=len(documents),
        original=score(scale, mean_before),
        checkpoint=score(scale, mean_after),
        verdict="passes" if passes else "too_few",
        lost=lost,
        won=won,
        first_lost=tuple(first_lost),
        unit="points" if units.in_points else "%",
        change=units.change(mean_after - mean_before),
        interval=(ends[0], ends[1]) if has_interval else None,
        test="mcnemar" if is_binary else "sign_flip",
        p=loss.p,
    )


def _is_share(totals: Array, weights: Array) -> bool:
    return bool(((totals >= 0) & (totals <= weights)).all())
