"""A tuning run in words, and as JSON."""

import statistics
from typing import Any

from mpconsole.core.autotune.plan import HINDSIGHT, Hindsight, Row
from mpconsole.core.autotune.points import label
from mpconsole.core.autotune.sheet import Line, Sheet
from mpconsole.core.autotune.tables.layout import essentials


def milliseconds(ms: float | None) -> str:
    return "" if ms is None else f"{ms:.4g}" if ms < 1000 else f"{ms:.0f}"


def document(sheet: Sheet) -> dict[str, Any]:
    origin, hindsight = sheet.plan.origin, sheet.state.fact(HINDSIGHT, Hindsight)
    known = bool(sheet.plan.tasks)
    return {
        "timing": origin.timing if known else None,
        "device": origin.device or None,
        "measurements": sheet.measurements,
        "shapes": len(sheet.plan.tasks),
        "table": [_winner(line) for line in sheet.lines if line.row.has_winner],
        "failed": [
            {"kernel": row.kernel or None, "shape": row.shape, "cause": row.detail}
            for row in sheet.rows
            if row.status == "failed"
        ],
        "table_path": sheet.plan.table,
        "recorded": hindsight.recorded if hindsight else None,
        "over_best": hindsight.over_best if hindsight else None,
    }


def summary(sheet: Sheet) -> list[str]:
    if not sheet.plan.tasks:
        return []
    counts, plan = sheet.counts(), sheet.plan
    tallies = [f"{counts['done']} of {counts.total()} tuned"]
    tallies += [f"{counts[status]} {status}" for status in ("kept", "failed") if counts[status]]
    lines = [f"{', '.join(tallies)}; {sheet.measurements:,} measurements, {plan.origin.label}"]
    hindsight = sheet.state.fact(HINDSIGHT, Hindsight)
    if hindsight and hindsight.over_best:
        share = sheet.measurements / hindsight.recorded
        lines.append(
            f"{hindsight.over_best - 1:.2%} slower than the best recorded (geometric mean), "
            f"with {share:.2%} of the {hindsight.recorded:,} recorded measurements"
        )
    if speedups := _mean_speedups(sheet.rows):
        lines.append(f"speed-up (geometric mean, {plan.origin.timing}): {speedups}")
    if plan.table:
        lines.append(f"table: {plan.table}")
    return lines


def winner_text(row: Row) -> str:
    time = f"{milliseconds(row.ms)} ms with " if row.ms else ""
    winner = f"best is {time}{label(essentials(row.config))}" if row.config else row.detail
    return f"{' '.join(filter(None, (row.kernel, row.key)))}: {winner}"


def _winner(line: Line) -> dict[str, Any]:
    row = line.row
    return {
        "kernel": row.kernel or None,
        "shape": row.shape,
        "key": row.key or None,
        "config": row.config,
        "ms": row.ms,
        "speedups": row.speedups,
        "status": row.status,
        "measurements": len(line.tries),
        "failures": [
            {"config": tried.config, "cause": tried.failure}
            for tried in line.tries
            if tried.failure
        ],
    }


def _mean_speedups(rows: list[Row]) -> str:
    ratios: dict[str, list[float]] = {}
    for row in rows:
        for name, ratio in row.speedups.items():
            ratios.setdefault(name, []).append(ratio)
    return ", ".join(
        f"{statistics.geometric_mean(values):.3g}x over {name}" for name, values in ratios.items()
    )
