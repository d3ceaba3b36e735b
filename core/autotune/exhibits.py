"""A tuning's tables and chart, and what its report says."""

from mpconsole.core.autotune.plan import TableRow, kernel_names
from mpconsole.core.autotune.results import RowHistory, TuningResults, milliseconds
from mpconsole.core.autotune.table_formats import essentials
from mpconsole.core.points import label
from mpconsole.core.quantities import plural
from mpconsole.core.runs.exhibits import Bars, Description, Table


def tuning_tables(results: TuningResults) -> list[Table]:
    """A command has told of each row as it came, so it prints none of these."""
    named = _named(results)
    winners = [(name, line) for name, line in named if line.row.has_winner]
    baselines = list(dict.fromkeys(each for _, line in winners for each in line.row.speedups))
    rows = [
        (
            name,
            label(essentials(line.row.config or {})),
            milliseconds(line.row.ms),
            *(_speedup(line.row, baseline) for baseline in baselines),
            "kept" if line.row.status == "kept" else f"{len(line.tries):,}",
        )
        for name, line in winners
    ]
    speedups = [f"speed-up over {baseline}" for baseline in baselines]
    failed = [(name, line.row.detail) for name, line in named if line.row.status == "failed"]
    tables = [
        Table(
            f"Winners, {results.plan.origin.timing}",
            ("shape", "fastest config", "ms", *speedups, "configs tried"),
            rows,
            brief=0,
        ),
        Table("Shapes with no winner", ("shape", "cause"), failed, brief=0),
    ]
    return [table for table in tables if table.rows]


def tuning_chart(results: TuningResults) -> Bars:
    times = [
        (name, line.row.ms) for name, line in _named(results) if line.row.has_winner and line.row.ms
    ]
    return Bars(f"each winner's time, {results.plan.origin.timing}", "ms", times)


def describe_tuning(results: TuningResults) -> Description:
    if not (rows := results.rows):
        return Description()
    won, origin = sum(row.has_winner for row in rows), results.plan.origin
    verdict = (
        f"The tuning chose a config for {won} of {len(rows)} {plural('shape', len(rows))}: "
        f"the fastest of those that it tried. The times were {origin.label}."
    )
    versions = [f"Triton, where the kernels ran: {origin.triton}"] if origin.triton else []
    return Description(verdict, versions=versions)


def _named(results: TuningResults) -> list[tuple[str, RowHistory]]:
    """By its shape and key, after its kernel where there are several."""
    kernels, named = kernel_names(results.rows), []
    are_several = len(set(filter(None, kernels.values()))) > 1
    for line in results.lines:
        row = line.row
        kernel = kernels[row.module, row.kernel]
        words = (kernel if are_several else "", label(row.shape), row.key)
        named.append((" ".join(filter(None, words)) or kernel, line))
    return named


def _speedup(row: TableRow, baseline: str) -> str:
    return f"{row.speedups[baseline]:.3g}x" if baseline in row.speedups else ""
