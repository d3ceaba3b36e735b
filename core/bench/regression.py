"""`bench --against`: whether a case is slower than in an earlier run, or has broken.

The verdicts are those of `bench --compare`. That gate asks for proof that each case is the same;
this one fails only on proof that one is worse, as a nightly on a shared host must.
"""

from mpconsole.core.bench.changes import CaseChange, Criteria, default_margin
from mpconsole.core.bench.comparison import case_key, compare
from mpconsole.core.bench.results import case_results
from mpconsole.core.bench.rounds import Passes
from mpconsole.core.bench.spec import BenchSpec
from mpconsole.core.bench.sweep import Sweep
from mpconsole.core.errors import InputError
from mpconsole.core.runs import against
from mpconsole.core.runs.against import Change, Verdict
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.state import RunState

_VERDICTS: dict[str, Verdict] = {"faster": "better", "same": "same", "unclear": "unclear"}


def check_against(spec: BenchSpec, sweep: Sweep) -> None:
    """Before a run exists."""
    if (yardstick := against.find_yardstick(spec)) is None:
        return
    with against.refusing(spec, yardstick):
        measured = {case_key(r.case) for r in case_results(yardstick) if r.trial.measured}
        if not measured:
            raise InputError(f"has no result: it is {yardstick.status}, with no case measured")
        if measured.isdisjoint(case_key(sweep.case(n)) for n in sweep.select(spec.cases)):
            raise InputError("measured none of this sweep's cases")
    # Beside itself, it shows whether its results can be read at all.
    if not any(change.ratio for change in compare(yardstick, yardstick, _criteria(spec))):
        raise InputError(
            f"--against: run {yardstick.id} reports no time: name a column with --metric"
        )


async def judge_against(spec: BenchSpec, run: Run, passes: Passes) -> None:
    if spec.against is None:
        return
    if (yardstick := against.kept_yardstick(run.state)) is None:
        against.note_first_night(run, spec)
        return
    cases = compare(yardstick, run.state, _criteria(spec))
    await passes.look_again([c.after for c in cases if c.after and c.verdict == "slower"])
    against.note_changes(run, yardstick, changes_since(spec, yardstick, run.state), "")


def changes_since(spec: BenchSpec, yardstick: RunState, state: RunState) -> list[Change]:
    """Of the cases that this run has, the gravest first."""
    criteria = _criteria(spec)
    was_timed = {case.label for case in compare(yardstick, yardstick, criteria) if case.ratio}
    cases = [case for case in compare(yardstick, state, criteria) if case.after]
    return [_change(case, case.label in was_timed) for case in cases]


def _criteria(spec: BenchSpec) -> Criteria:
    return Criteria(spec.tolerance, default_margin(spec.tolerance), spec.metric)


def _change(case: CaseChange, was_timed: bool) -> Change:
    verdict = _VERDICTS.get(case.verdict, "not compared")
    # A case that is now skipped, or gives no time, must not slip through the gate.
    if case.regressed or (was_timed and case.verdict in ("missing", "unreadable")):
        verdict = "worse"
    _, change_text, interval_text, before_text, now_text, *_ = case.cells()
    document = case.document()
    return Change(
        name=case.label,
        verdict=verdict,
        before=document["before_ms"],
        now=document["after_ms"],
        change_percent=document["change_percent"],
        interval_percent=document["interval_percent"],
        note=case.note or ("" if case.before else "it is new"),
        label=case.title,
        before_text=before_text,
        now_text=now_text,
        change_text=change_text,
        interval_text=interval_text,
    )
