"""A new run of some of an earlier run's cases."""

from collections.abc import Iterable, Mapping

from mpconsole.core.bench.results import has_failed, outline_of
from mpconsole.core.bench.selection import Selection
from mpconsole.core.bench.sources import read_source, sweep_of
from mpconsole.core.bench.spec import BenchSpec
from mpconsole.core.errors import InputError
from mpconsole.core.runs import control
from mpconsole.core.runs.state import RunState


def failed_cases(state: RunState) -> list[int]:
    return [trial.point for trial in state.trials if has_failed(trial)]


def rerun_cases(
    state: RunState, numbers: Iterable[int], changes: Mapping[str, object] | None = None
) -> RunState:
    """The sweep is read again, so a fix to it counts, as long as its cases keep their numbers."""
    spec = state.spec(BenchSpec)
    now = [(entry.name, entry.count) for entry in sweep_of(read_source(spec)).entries]
    if now != [(entry.name, entry.count) for entry in outline_of(state)]:
        raise InputError(f"{spec.config} has other cases than run {state.id} had: rerun all of it")
    return control.rerun(state, {**(changes or {}), "cases": str(Selection.of(numbers))})
