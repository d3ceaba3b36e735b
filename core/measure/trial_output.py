"""What the output of the user's test amounts to: a reading, a failing config, or no result."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mpconsole.core.errors import InputError
from mpconsole.core.measure.figures import (
    PATTERN,
    SPEED,
    TOP_FIGURES,
    figure_named,
    top_figures,
)
from mpconsole.core.measure.reading import Fault, Reading
from mpconsole.core.measure.spec import TrialSpec
from mpconsole.core.runs.attempt import Report, Watch
from mpconsole.core.runs.run import Failure, Run
from mpconsole.core.streams.accuracy import Top1, Top5, Unusable
from mpconsole.core.streams.events import Recogniser
from mpconsole.core.streams.failures import (
    Asserted,
    FailureRecogniser,
    MarkedFailed,
    NotRun,
    OutOfMemory,
)
from mpconsole.core.streams.figures import (
    FigureRecogniser,
    Matched,
    OwnFigures,
    PatternRecogniser,
    last_values,
)

_PYTEST_FOUND_NOTHING = (4, 5)
_BEFORE_TOP1 = (SPEED, "ttft_ms")  # tt-xla prints them first


@dataclass(frozen=True)
class TrialOutput:
    run: Run
    spec: TrialSpec
    needed: tuple[str, ...]  # figures, of which the first decides. With none, any will do
    pattern: str | None = None
    strict: bool = False  # whether an error after the result fails the config, as in a gate

    @property
    def wants_top1(self) -> bool:
        return not self.needed or not set(self._standard).isdisjoint(TOP_FIGURES)

    def watch(self) -> Watch:
        last = Top5 if any(name.startswith("top5") for name in self.needed) else Top1
        settled_by = (last,) if self._ends_with_top1 else ()
        return Watch(self._recognisers, settled_by=settled_by, linger=self.spec.linger)

    def result(self, report: Report) -> Reading | Failure | None:
        """None leaves the cause to the engine, which knows crashes and timeouts."""
        printed, fault = self.printed(report), self._fault(report)
        rejected = fault is not None and fault.cause == "rejected"
        figures = {name: value for name, value in printed.items() if math.isfinite(value)}
        needed = self.needed or tuple(figures)[:1]
        # An assertion cuts the output short, and the config has failed whatever was to follow.
        expected = needed[:1] if rejected else needed
        missing = [name for name in expected if name not in figures]
        if missing or not (needed and (report.ok or rejected or self._ends_with_top1)):
            return self._failure(report, printed, missing)
        if len(set(report.all(Top1))) > 1:
            self.run.warn("a trial printed several TOP1 lines, and the last one counts")
        for own in report.all(OwnFigures):
            for name in sorted(set(own.varying).intersection(needed)):
                self.run.warn(f"a trial printed several values of {name}, and the last one counts")
        if self.strict and fault and fault.cause == "crashed":
            fault = Fault("rejected", fault.detail)
        return Reading(figures=figures, fault=fault)

    @property
    def _standard(self) -> list[str]:
        return [name for name in self.needed if name not in self.spec.figure]

    @property
    def _ends_with_top1(self) -> bool:
        """Any other figure may be a running one, so only the command's end settles it."""
        final = set(self._standard) & {*TOP_FIGURES, *_BEFORE_TOP1}
        return bool(self.needed) and self.wants_top1 and final == set(self.needed)

    def _recognisers(self) -> Iterator[Recogniser]:
        yield FailureRecogniser()
        if self.pattern:
            yield PatternRecogniser(self.pattern)
        if self.spec.figure:
            yield FigureRecogniser(self.spec.figure)

    def printed(self, report: Report) -> dict[str, float]:
        figures: dict[str, float] = {}
        top1, top5 = _last(report, Top1), report.all(Top5)
        # With a minimum alone, tt-xla's line was cut short or garbled.
        if isinstance(top1, Top1) and not (top1.min is not None and top1.p5 is None):
            figures = top_figures(top1, top5[-1] if top5 else None)
        if isinstance(matched := _last(report, Matched), Matched):
            figures[PATTERN] = matched.value
        return figures | last_values(report.events)

    def _fault(self, report: Report) -> Fault | None:
        """How the test ended, unless it ended well."""
        code = report.exit.code
        if report.ok and code == 0:
            return None
        if assertions := report.all(Asserted):
            return Fault("rejected", assertions[0].line)
        explained = not report.stopped and code is not None and code > 0
        if report.all(MarkedFailed) and not explained:
            return Fault("rejected", "pytest marked it FAILED")
        if report.ok:  # a log that outlived its runner, with no sign of a failure
            return None
        detail = report.failure()[1]
        if report.stopped:
            return Fault("hung", detail)
        if code is not None and code < 0:
            return Fault("signal", detail, code)
        # A script that checks its own figures says no more than `sys.exit(1)`.
        silent = code == 1 and not (report.error_line or report.all(OutOfMemory))
        if silent and not self._ends_with_top1:
            return Fault("rejected", detail)
        return Fault("crashed", detail, code)

    def _failure(
        self, report: Report, printed: dict[str, float], missing: list[str]
    ) -> Failure | None:
        last = _last(report, Matched if self.pattern else Top1)
        if isinstance(last, Unusable) and (self.pattern or self.wants_top1):
            return Failure(f"it printed {last.figure} for its figure")
        if broken := [name for name in missing if name in printed]:
            return Failure(f"it printed {printed[broken[0]]} for {broken[0]}")
        unread = {name: text for own in report.all(OwnFigures) for name, text in own.unread.items()}
        if report.ok and (name := next((name for name in missing if name in unread), None)):
            return Failure(f"it printed {unread[name][:40]!r} for {name}, which is not a number")
        if report.ok and (not_run := report.all(NotRun)):
            how, reason = not_run[-1].how, not_run[-1].reason or "it gives no reason"
            return Failure(f"the test {'was ' if how == 'skipped' else ''}{how}: {reason}")
        if not report.ok and (lines := report.all(OutOfMemory)):
            fault = Fault("out_of_memory", f"it ran out of memory: {lines[-1].line}")
            return Failure(fault.detail, "crashed", Reading(fault=fault))
        if self.spec.test and report.exit.code in _PYTEST_FOUND_NOTHING:
            causes = [f"it was skipped: {event.reason}" for event in report.all(NotRun)]
            cause = causes[-1] if causes else report.failure()[1]
            raise InputError(f"pytest could not run {self.spec.test}: {cause}")
        # A test that prints an accuracy works, so it is the goal that names the wrong figure.
        works = any(not figure_named(name).cost for name in printed)
        ended = report.ok or not set(printed).isdisjoint(TOP_FIGURES)
        if missing and works and ended and not any(t.measured for t in self.run.state.trials):
            raise InputError(self._not_printed(missing[0], printed))
        return None

    def _not_printed(self, name: str, printed: dict[str, float]) -> str:
        said = f"the device printed no {name}, only {', '.join(printed)}"
        if name in self.spec.figure:
            return f"{said}: no line matches {self.spec.figure[name]!r}"
        if name in TOP_FIGURES and "top1_mean" in printed:
            return f"{said}: use --metric mean, or --require one of those"
        return f"{said}: name one of those in the goal, or read it with --figure {name}=REGEX"


def _last(report: Report, kind: type[Matched | Top1]) -> Matched | Top1 | Unusable | None:
    return next((e for e in reversed(report.events) if isinstance(e, (kind, Unusable))), None)
