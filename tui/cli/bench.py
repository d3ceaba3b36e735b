"""`mpconsole bench`."""

import os
import sys
from typing import Any

import click

from mpconsole.core.bench.changes import DEFAULT_MARGIN, CaseChange, Criteria, default_margin
from mpconsole.core.bench.comparison import (
    compare,
    gate_document,
    gate_line,
    passes,
    verdict_counts,
)
from mpconsole.core.bench.kind import failed_cases, rerun_cases
from mpconsole.core.bench.plan import SweepPlan, plan_sweep
from mpconsole.core.bench.spec import DEFAULT_TOLERANCE, BenchSpec, shipped_sweeps
from mpconsole.core.devices.remote.ray_options import AUTO
from mpconsole.core.errors import InputError
from mpconsole.core.quantities import percentage
from mpconsole.core.runs import control
from mpconsole.core.runs.secrets import BY_FORM
from mpconsole.core.runs.settings import assignments
from mpconsole.core.runs.spec import REMOTE_SETTINGS, build_spec
from mpconsole.tui.cli.output import print_json, print_lines, print_table, say
from mpconsole.tui.cli.start import GroupedCommand, conclude, launch, run_options


@click.command(cls=GroupedCommand)
@run_options(BenchSpec, requires=False)
@click.option("--output", hidden=True)  # as the current dialect's own program calls --output_path
@click.option("--plan", is_flag=True, help="Show case counts and memory needs; run nothing.")
@click.option(
    "--multithreaded",
    type=click.BOOL,
    is_flag=False,
    flag_value=True,
    metavar="[true|false]",
    help="Run on the Ray cluster at $RAY_ADDRESS.",
)
@click.option("--failed", metavar="RUN", help="Run that run's failed cases again.")
@click.option("--compare", "pair", nargs=2, metavar="BEFORE AFTER", help="Compare two runs.")
@click.option(
    "--margin",
    metavar="PERCENT",
    help="With --compare, a case is the same if it has surely changed by less than this."
    f"  [default: {DEFAULT_MARGIN:g}, and less with a lower --tolerance]",
)
def bench(
    output: str | None,
    plan: bool,
    multithreaded: bool | None,
    failed: str | None,
    pair: tuple[str, str] | None,
    margin: str | None,
    **values: Any,
) -> None:
    """Run a sweep of benchmarks, or compare two runs."""
    if sum(map(bool, (values["config"], failed, pair))) != 1 or (plan and not values["config"]):
        raise InputError(
            f"give one of --config (a file, or {' or '.join(shipped_sweeps())}; --plan needs it), "
            "--failed and --compare"
        )
    if values["against"] is not None and (pair or margin):
        flag = "--compare" if pair else "--margin"
        raise InputError(f"--against judges a new run, and {flag} is for two stored ones: give one")
    values["output_path"] = values["output_path"] or output
    if multithreaded and not values["ray"]:
        values["ray"] = AUTO if plan else _ray_address()  # a plan reaches no cluster
    if pair:
        criteria = _criteria(values["tolerance"], margin, values["metric"])
        _compare(*pair, criteria, values["as_json"])
    elif failed:
        _rerun_failed(failed, values)
    elif plan:
        names = ("config", "map", "cases", "ranks", "devices", *REMOTE_SETTINGS)
        spec = build_spec(BenchSpec, {name: values[name] for name in names})
        _show_plan(plan_sweep(spec), values["as_json"])
    else:
        launch(BenchSpec, values)


def _ray_address() -> str:
    if not (address := os.environ.get("RAY_ADDRESS")):
        raise InputError("--multithreaded runs on a Ray cluster: set RAY_ADDRESS, or give --ray")
    return address


def _show_plan(plan: SweepPlan, as_json: bool) -> None:
    for warning in (*plan.warnings, *filter(None, (p.entry.error for p in plan.entries))):
        say(f"warning: {warning}")
    if not as_json:
        print_table(SweepPlan.HEADER, (entry.cells() for entry in plan.entries))
        print_lines([plan.total()])
        return
    rows = [
        {
            "name": p.entry.name,
            "cases": BY_FORM.mask_named([p.entry.parameters(n - p.entry.first) for n in p.cases]),
            "results": [],
            "error": p.entry.error or None,
            "ranks": p.ranks or None,
            "memory_bytes": round(p.memory) or None,
            "skipped": p.skipped,
            "reason": p.reason or None,
        }
        for p in plan.entries
    ]
    print_json({"benchmarks": rows})


def _rerun_failed(run: str, values: dict[str, Any]) -> None:
    as_json, detach, name = values.pop("as_json"), values.pop("detach"), values.pop("name")
    state = control.open_run(run)
    if state.kind != "bench" or not (numbers := failed_cases(state)):
        raise InputError(f"run {state.id} has no failed benchmark cases")
    if values["cases"]:
        raise InputError("--failed chooses the cases, so leave out --cases")
    values["env"] = assignments(values["env"], "--env")
    state = rerun_cases(state, numbers, {key: value for key, value in values.items() if value})
    if name:
        state.folder.rename(name)
    conclude(state, as_json=as_json, detach=detach)


def _criteria(tolerance: str | None, margin: str | None, metrics: tuple[str, ...]) -> Criteria:
    tolerated = DEFAULT_TOLERANCE if tolerance is None else percentage(tolerance, "--tolerance")
    if margin is None:
        return Criteria(tolerated, default_margin(tolerated), metrics)
    return Criteria(tolerated, percentage(margin, "--margin"), metrics)


def _compare(before: str, after: str, criteria: Criteria, as_json: bool) -> None:
    """Exits with 1 unless every case is the same or faster, so that it can guard a build."""
    changes = compare(control.open_run(before), control.open_run(after), criteria)
    if as_json:
        print_json(gate_document(changes, criteria))
    else:
        print_table(CaseChange.HEADER, (change.cells() for change in changes))
        print_lines([verdict_counts(changes), gate_line(changes, criteria)])
    sys.exit(0 if passes(changes) else 1)
