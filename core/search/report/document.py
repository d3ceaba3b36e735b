"""A result as a document for a script. Its fields are a promise: see docs/commands.md."""

from typing import Any

from mpconsole.core.measure.figures import SIZE
from mpconsole.core.precision.plan import Plan
from mpconsole.core.search import facts
from mpconsole.core.search.facts import Paths
from mpconsole.core.search.gate import GIVEN, EvalResults
from mpconsole.core.search.goal import Values
from mpconsole.core.search.report.reasons import why_not_the_best_looking
from mpconsole.core.search.results import Results, SearchResults
from mpconsole.core.search.study import Config, Row


def search_document(results: SearchResults) -> dict[str, Any]:
    spec, state, best = results.spec, results.state, results.best
    plan = results.plan(best.point) if best else None
    return {
        **_result(results, plan),
        "modules": spec.modules,
        "target": spec.target,
        "figure": results.goal.figure.name,
        "objective": results.goal.objective.name,
        "threshold": results.threshold,
        "baseline": results.baseline,
        "reused_trials": sum(trial.reused for trial in state.trials),
        "levels": _levels(plan) if plan else None,
        "kv_cache": plan.target.kv_cache if plan else None,
        "holdout": results.validation,
        "passed_over": why_not_the_best_looking(results) or None,
        **{name: getattr(results.written, name, None) for name in Paths.__struct_fields__},
        "frontier": [_frontier_entry(results, config) for config in results.frontier],
    }


def eval_document(results: EvalResults) -> dict[str, Any]:
    best, gate, written = results.best, results.gate, facts.CHECKPOINT.of(results.state)
    return {
        **_result(results, results.plan(GIVEN) if gate else None),
        "checkpoint": written.folder if written else None,
        "baseline_run": gate.borrowed.run if gate and gate.borrowed else None,
        "misses": results.misses(best) if best and results.state.status == "unmet" else [],
    }


def _result(results: Results, plan: Plan | None) -> dict[str, Any]:
    best, baseline, start = results.best, results.study.baseline, results.start
    estimates = {name: best.values[name] for name in results.estimated} if best else {}
    return {
        "model": results.spec.model or None,
        "emulated": results.spec.emulated,
        "estimated": results.estimated,
        "requirements": [str(each) for each in results.goal.requirements],
        **_headline(results, best.figures if best else {}, plan if best else None),
        "figures": best.figures | estimates if best else {},
        "intervals": results.confidence.intervals,
        "windows": len(best.windows) if best and best.windows else None,
        "readings": len(best.measured) if best and results.spec.has_own_test else None,
        "model_bytes": plan.model_bytes if plan else None,
        "baseline_figures": baseline.figures if baseline else {},
        "baseline_bytes": start.model_bytes if start else None,
        "as_device": results.as_device,
        "confirmation": facts.CONFIRMATION.of(results.state),
        "trials": sum(trial.measured for trial in results.state.trials),
        "history": [_history_entry(results, row) for row in results.rows],
    }


def _headline(results: Results, figures: Values, plan: Plan | None) -> dict[str, float | None]:
    top1 = {name: figures.get(name) for name in ("top1_p5", "top1_mean")}
    return {
        **{name: None if value is None else round(value, 2) for name, value in top1.items()},
        "accuracy": results.accuracy(figures),
        "kl": figures.get("kl"),
        "lowered_weights": len(plan.lowered) if plan else None,
        "lowered_share": plan.lowered_share if plan else None,
        "saving": plan.saving if plan else None,
    }


def _levels(plan: Plan) -> list[dict[str, Any]]:
    return [
        {"name": name, "precision": level.short, "weights": len(weights)}
        for level, (name, weights) in zip(plan.levels, plan.by_level().items(), strict=True)
    ]


def _frontier_entry(results: SearchResults, config: Config) -> dict[str, Any]:
    plan, is_judged = results.plan(config.point), results.passed(config.row) is not None
    return {
        "trial": config.row.number,
        "passed": not results.study.misses(config) if is_judged else None,
        **_headline(results, config.figures, plan),
        "figures": config.figures,
        SIZE: plan.model_bytes,
    }


def _history_entry(results: Results, row: Row) -> dict[str, Any]:
    trial, reading = row.trial, row.reading
    plan = results.plan(row.point) if trial.measured else None
    entry: dict[str, Any] = {
        "label": trial.label,
        "outcome": trial.outcome,
        "passed": results.passed(row),
        **_headline(results, reading.figures, plan),
        "seconds": trial.seconds,
        "reused": trial.reused,
    }
    if plan:
        entry |= {"figures": reading.figures, SIZE: plan.model_bytes}
    if reading.windows:
        entry["windows"] = len(reading.windows)
    if row.void:
        entry["void"] = True
    if row.fault:
        entry |= {"cause": row.fault.cause, "detail": row.fault.detail}
    return entry
