"""How the checkpoint did on each task, as a run stores it and as people read it."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from mpconsole.core.quantities import plural
from mpconsole.core.runs.exhibits import Table
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.facts import Fact

Verdict = Literal["worse", "passes", "too_few", "not_judged"]

_VERDICTS: dict[Verdict, str] = {
    "worse": "worse",
    "passes": "passes",
    "too_few": "too few",
    "not_judged": "not judged",
}
_NO_FILTER = "none"  # lm-eval's name
_NAMED_IN_A_LINE = 3


class TaskScore(msgspec.Struct, frozen=True, kw_only=True):
    """One metric of a task, or of a group's pooled documents. A stored format."""

    task: str
    metric: str
    filter: str = _NO_FILTER
    subtasks: int = 1
    documents: int
    # As lm-eval gives them, so an accuracy is from 0 to 1. None for what is no finite number.
    original: float | None
    checkpoint: float | None
    higher_is_better: bool | None = None
    verdict: Verdict = "not_judged"
    lost: int | None = None  # documents that got worse: right to wrong
    won: int | None = None
    first_lost: tuple[tuple[str, int], ...] = ()  # a few of them: the task, and lm-eval's doc_id
    unit: Literal["points", "%"] = "points"  # of the next three; % is of the original's score
    change: float | None = None
    interval: tuple[float, float] | None = None  # 95 %
    tolerance: float | None = None
    test: Literal["mcnemar", "sign_flip"] | None = None
    p: float | None = None  # of a loss beyond the tolerance, adjusted for the other scores

    @property
    def name(self) -> str:
        filtered = "" if self.filter == _NO_FILTER else f" ({self.filter})"
        return f"{self.task} {self.metric}{filtered}"

    @property
    def scores_text(self) -> str:
        scores = (self.original, self.checkpoint)
        is_fraction = self.test and self.unit == "points" and max(s or 0 for s in scores) <= 1
        texts = (
            "NaN" if each is None else f"{100 * each:.1f}" if is_fraction else f"{each:.4g}"
            for each in scores
        )
        return " → ".join(texts)

    @property
    def change_text(self) -> str:
        if self.change is None:
            return ""
        text = _signed(self.change) + (" %" if self.unit == "%" else "")
        if self.interval:
            text += f" ({_signed(self.interval[0])} to {_signed(self.interval[1])})"
        return text

    @property
    def miss(self) -> str:
        if self.change is None:
            return f"{self.name} is not a finite number on the checkpoint"
        allowed = f", where it may lose {self.tolerance:g}" if self.tolerance else ""
        return (
            f"{self.name} is worse by {abs(self.change):.3g} {self.unit}{allowed} "
            f"({self.lost:,} documents lost, {self.won:,} won)"
        )


class TaskResults(msgspec.Struct, frozen=True, kw_only=True):
    """A stored format."""

    lm_eval: str  # its version
    backend: str
    dtype: str
    original_cached: bool  # whether the original's samples are an earlier run's
    scores: list[TaskScore]

    def having(self, verdict: Verdict) -> list[TaskScore]:
        return [each for each in self.scores if each.verdict == verdict]

    def cautions(self) -> Iterator[str]:
        if unsure := self.having("too_few"):
            yield f"too few documents to rule out a loss on {_listed(unsure)}"
        if left_out := self.having("not_judged"):
            yield (
                f"no verdict on {_listed(left_out)}: a paired test needs a score for each "
                "document, and its direction"
            )


TASKS = Fact("tasks", TaskResults)


def task_misses(state: RunState) -> list[str]:
    results = TASKS.of(state)
    worse = results.having("worse") if results else []
    misses = [each.miss for each in worse[:_NAMED_IN_A_LINE]]
    if more := len(worse) - len(misses):
        misses.append(f"so {'is' if more == 1 else 'are'} {more} more task {plural('score', more)}")
    return misses


def task_tables(state: RunState) -> list[Table]:
    if not (results := TASKS.of(state)):
        return []
    title = f"Tasks, in lm-eval {results.lm_eval} ({results.backend}, {results.dtype})"
    # What matters most is to the left, where a narrow screen still shows it.
    headings = ("task", "verdict", "change (95 %)", "score", "lost", "won", "of", "may lose", "p")
    note = (
        "Scores go from the original to the checkpoint. Lost and won count the documents that got "
        "worse and better. p is for a loss beyond what it may lose, and allows for the other rows."
    )
    return [Table(title, headings, list(map(_row, results.scores)), note)]


def task_document(state: RunState) -> dict[str, Any]:
    return {"tasks": msgspec.to_builtins(TASKS.of(state))}


def _row(score: TaskScore) -> list[str]:
    flips = ["" if count is None else f"{count:,}" for count in (score.lost, score.won)]
    p = "" if score.p is None else "<0.001" if score.p < 0.001 else f"{score.p:.2g}"
    outcome = [_VERDICTS[score.verdict], score.change_text, score.scores_text]
    return [score.name, *outcome, *flips, f"{score.documents:,}", f"{score.tolerance or 0:g}", p]


def _signed(change: float) -> str:
    return f"{change:+.1f}" if abs(change) < 1e4 else f"{change:+.1e}"


def _listed(scores: list[TaskScore]) -> str:
    names = ", ".join(each.name for each in scores[:_NAMED_IN_A_LINE])
    more = len(scores) - _NAMED_IN_A_LINE
    return f"{names} and {more} more" if more > 0 else names
