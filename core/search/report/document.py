"""A result as a document for a script. Its fields are a promise: see docs/commands.md."""

from typing import Any

from mpconsole.core.measure.blame_report import blame_document
from mpconsole.core.measure.figures import SIZE
from mpconsole.core.precision.plan import Plan
from mpconsole.core.search import facts
from mpconsole.core.search.facts import Paths
from mpconsole.core.search.gate import GIVEN, EvalResults
from mpconsole.core.search.goal import Values
from mpconsole.core.search.ladder import LadderPoint
from mpconsole.core.search.report.reasons import why_not_the_best_looking
from mpconsole.core.search.results import Extent, Results, SearchResults
from mpconsole.core.search.study import Config, Row


def search_document(results: SearchResults) -> dict[str, Any]:
    spec, state, best = results.spec, results.state, results.best
    plan = results.plan(best.point) if best else None
    return {
        **_result(results, best.point if best else None),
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
    given = gate.checkpoint if gate else None
    return {
        **_result(results, GIVEN if gate else None),
        "checkpoint": given.path if given else written and written.folder,
        "method": given and given.method,
        "checkpoint_digest": given and given.digest,
        **blame_document(results.blame),
        "baseline_run": gate.borrowed.run if gate and gate.borrowed else None,
        "misses": results.misses(best) if best and results.state.status == "unmet" else [],
    }


def _result(results: Results, point: LadderPoint | None) -> dict[str, Any]:
    extent = results.extent(point) if point else None
    best, baseline, start = results.best, results.study.baseline, results.start
    estimates = {name: best.values[name] for name in results.estimated} if best else {}
    return {
        "model": results.spec.model or None,
        "emulated": results.spec.emulated,
        "estimated": results.estimated,
        "requirements": [str(each) for each in results.goal.requirements],
        **_headline(results, best.figures if best else {}, extent if best else None),
        "figures": best.figures | estimates if best else {},
        "intervals": results.confidence.intervals,
        "windows": len(best.windows) if best and best.windows else None,
        "readings": len(best.measured) if best and results.spec.has_own_test else None,
        "evidence": results.breakdown,
        "model_bytes": extent.model_bytes if extent else None,
        "baseline_figures": baseline.figures if baseline else {},
        "baseline_bytes": start.model_bytes if start else None,
        "as_device": results.as_device,
        "confirmation": facts.CONFIRMATION.of(results.state),
        "trials": sum(trial.measured for trial in results.state.trials),
        "history": [_history_entry(results, row) for row in results.rows],
    }


def _headline(results: Results, figures: Values, extent: Extent | None) -> dict[str, float | None]:
    top1 = {name: figures.get(name) for name in ("top1_p5", "top1_mean")}
    return {
        **{name: None if value is None else round(value, 2) for name, value in top1.items()},
        "accuracy": results.accuracy(figures),
        "kl": figures.get("kl"),
        "lowered_weights": extent.lowered_weights if extent else None,
        "lowered_share": extent.lowered_share if extent else None,
        "saving": extent.saving if extent else None,
    }


def _levels(plan: Plan) -> list[dict[str, Any]]:
    return [
        {"name": name, "precision": level.short, "weights": len(weights)}
        for level, (name, weights) in zip(plan.levels, plan.by_level().items(), strict=True)
    ]


def _frontier_entry(results: SearchResults, config: Config) -> dict[str, Any]:
    extent, is_judged = results.extent(config.point), results.passed(config.row) is not None
    return {
        "trial": config.row.number,
        "passed": not results.study.misses(config) if is_judged else None,
        **_headline(results, config.figures, extent),
        "figures": config.figures,
        SIZE: extent.model_bytes,
    }


def _history_entry(results: Results, row: Row) -> dict[str, Any]:
    trial, reading = row.trial, row.reading
    extent = results.extent(row.point) if trial.measured else None
    entry: dict[str, Any] = {
        "label": trial.label,
        "outcome": trial.outcome,
        "passed": results.passed(row),
        **_headline(results, reading.figures, extent),
        "seconds": trial.seconds,
        "reused": trial.reused,
    }
    if extent:
        entry |= {"figures": reading.figures, SIZE: extent.model_bytes}
    if reading.windows:
        entry["windows"] = len(reading.windows)
    if row.void:
        entry["void"] = True
    if row.fault:
        entry |= {"cause": row.fault.cause, "detail": row.fault.detail}
    return entry
