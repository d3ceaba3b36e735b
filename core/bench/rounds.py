"""Further rounds of timing, for comparisons: passes over the measured cases, after the sweep.

A case's rounds lie a whole pass apart, so that one burst of interference spoils few of them. They
change no row of a table.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from mpconsole.core.bench.jobs import CaseJob
from mpconsole.core.bench.results import CaseResult, FurtherRound, round_name, rounds_of
from mpconsole.core.bench.timings import Timing
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.strategy import InOrder, run_trials

ROUNDS = "rounds"  # as a stage of the run
LEAST_ROUNDS, USUAL_ROUNDS, MOST_ROUNDS = 5, 8, 16
_MOST_OVERHEAD = 1.0  # seconds, after which a case that has the least rounds gets no more
_LEAST_ROUND_SECONDS = 0.015
_LEAST_PASS_SECONDS = 0.4  # so that the rounds of a short sweep lie apart too


def is_unfinished(rounds: list[FurtherRound]) -> bool:
    """Whether a built-in needs another round: it has few, or its fastest ones disagree."""
    if len(rounds) < LEAST_ROUNDS:
        return True
    if len(rounds) >= MOST_ROUNDS or sum(each.overhead for each in rounds) > _MOST_OVERHEAD:
        return False
    if len(rounds) < USUAL_ROUNDS:
        return True
    steps = ([each.steps[name] for each in rounds] for name in rounds[0].steps)
    return not all(Timing.of_rounds(step).is_steady for step in steps)


@dataclass
class Passes:
    run: Run
    asked: int | None  # rounds for every case, if the user has given a number
    job_of: Callable[[int], CaseJob]  # by the case's number; it writes no output
    own_rounds: int = 0  # for the user's own benchmarks, where no number is asked
    _given_up: set[int] = field(default_factory=set)
    _due: list[CaseResult] = field(default_factory=list)
    _made: int = 0
    _hung: bool = False
    _looks_again: bool = False

    async def look_again(self, results: list[CaseResult]) -> None:
        """As many rounds again as they could have had. Interference only adds time, so this clears
        a case that met a burst, and never one that has become slower."""
        if self.asked is None:
            self._looks_again = True
            await self.make([result for result in results if rounds_of(self.run.state, result)])

    async def make(self, results: list[CaseResult]) -> None:
        """Cases that need the same worker go together, as another takes seconds to start."""
        by_worker = defaultdict(list)
        for result in results:
            if result.trial.measured and self._wants_round(result):
                job = self.job_of(result.case.number).job()
                by_worker[job.argv, job.slots].append(result)
        self._due = [result for group in by_worker.values() for result in group]
        for group in by_worker.values():
            # A round on another kind of device counts for nothing, so there are passes to spare.
            for _ in range(2 * (self.asked or MOST_ROUNDS)):
                await self._pass(list(filter(self._wants_round, group)))

    def _wants_round(self, result: CaseResult) -> bool:
        if self._hung or result.case.number in self._given_up:
            return False
        rounds = rounds_of(self.run.state, result)
        if self.asked is not None:
            return len(rounds) < self.asked
        if self._looks_again:
            return len(rounds) < 2 * (MOST_ROUNDS if result.case.entry.builtin else self.own_rounds)
        # The user's own function may be slow or have effects, and one run asks for no statistics.
        if (builtin := result.case.entry.builtin) is None:
            return len(rounds) < self.own_rounds
        if builtin.runs(result.case.parameters) == 1:
            return False
        return is_unfinished(rounds)

    def _rounds_left(self) -> int:
        """A guess, for the progress bar."""
        usual, wanting = self.asked or USUAL_ROUNDS, filter(self._wants_round, self._due)
        return sum(max(1, usual - len(rounds_of(self.run.state, each))) for each in wanting)

    async def _pass(self, results: list[CaseResult]) -> None:
        if not results:
            return
        total = self._made + self._rounds_left()
        self.run.progress(ROUNDS, self._made, total)

        async def measure(place: int) -> Trial:
            seconds = max(_LEAST_ROUND_SECONDS, _LEAST_PASS_SECONDS / len(results))
            trial = await self._round(results[place], seconds)
            self._made += 1
            self.run.progress(ROUNDS, self._made, total)
            return trial

        places = (place for place in range(len(results)) if not self._hung)
        await run_trials(InOrder(places), measure, lambda: self.run.width)

    async def _round(self, result: CaseResult, seconds: float) -> Trial:
        case_job = self.job_of(result.case.number)
        trial = await self.run.check(case_job.job(seconds), case_job.judge_round)
        if not trial.measured:
            self._given_up.add(result.case.number)
            self._hung |= trial.outcome == "timed_out"
            self.run.warn(
                f"{case_job.label} was measured, but not when timed again: {trial.detail}"
            )
        elif _on_the_same_device(trial, result):
            place = len(rounds_of(self.run.state, result))
            overhead = max(0.0, trial.seconds - seconds)
            self.run.note(round_name(result, place), replace(trial.result, overhead=overhead))
        return trial


def _on_the_same_device(further: Trial, first: CaseResult) -> bool:
    if first.case.entry.builtin:
        return bool(further.result.device == first.measurement.metadata["device"])
    return further.hardware == first.trial.hardware
