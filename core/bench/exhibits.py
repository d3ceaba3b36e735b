"""A sweep's tables and chart, and what its report says."""

from collections import Counter

from mpconsole.core.bench.results import (
    SKIPPED,
    CaseResult,
    case_counts,
    case_label,
    case_results,
    headline_text,
    parameters_text,
    results_by_entry,
)
from mpconsole.core.bench.spec import SweepFile
from mpconsole.core.files import cache
from mpconsole.core.runs.against import Judgement
from mpconsole.core.runs.exhibits import Bars, Code, Description, Line, Table
from mpconsole.core.runs.state import RunState


def sweep_tables(state: RunState) -> list[Table]:
    """One for each benchmark. A command has told of each case as it came, so it prints none."""
    return [
        Table(
            f"Cases of {results[0].case.entry.name}",
            ("case", "parameters", "result"),
            [
                (str(each.case.number), parameters_text(each.case.parameters), _outcome(each))
                for each in results
            ],
            brief=0,
        )
        for results in results_by_entry(state).values()
    ]


def sweep_chart(state: RunState) -> Bars:
    """Of rates if all cases have one in the same unit, and else of times."""
    measured = [each for each in case_results(state) if each.trial.measured]
    units = Counter(each.headline.unit for each in measured if each.headline.rate is not None)
    is_one_benchmark = len({each.case.entry.name for each in measured}) == 1
    has_times = any(each.headline.ms is not None for each in measured)
    title, unit = "median time", "ms"
    for commonest, count in units.most_common(1):
        if count == len(measured) or not has_times:
            title, unit = "rate", commonest
    values = []
    for each in measured:
        headline = each.headline
        rate = headline.rate if headline.unit == unit else None
        if (value := rate if title == "rate" else headline.ms) is not None:
            name = parameters_text(each.case.parameters) if is_one_benchmark else ""
            mark = " (emulated)" if headline.emulated else ""
            values.append(((name or case_label(each.case)) + mark, value))
    of = measured[0].case.entry.name if is_one_benchmark else "each case"
    return Bars(f"{title} of {of}", unit, values)


def describe_sweep(state: RunState) -> Description:
    measured = [each for each in case_results(state) if each.trial.measured]
    # Only a built-in's metadata is ours, and so known to name its device.
    built_in = (each.measurement.metadata for each in measured if each.case.entry.builtin)
    devices = ", ".join(dict.fromkeys(str(each["device"]) for each in built_in if "device" in each))
    inputs: list[Line] = []
    if source := state.fact("source", SweepFile):
        sweep, digest = Code(state.values["config"]), Code(cache.digest(source)[:12])
        inputs.append(("The sweep: ", sweep, ", with the digest ", digest))
    verdict = f"The sweep finished, with {case_counts(state)}."
    if (judgement := Judgement.of(state)) and judgement.run and not judgement.worse:
        verdict += f" None is clearly worse than in run {judgement.run}."
    return Description(
        verdict,
        versions=[f"The built-in benchmarks ran on {devices}"] if devices else [],
        inputs=inputs,
    )


def _outcome(result: CaseResult) -> str:
    if result.trial.measured:
        return headline_text(result.headline)
    return f"{result.status.replace('_', ' ')}: {result.trial.detail.removeprefix(f'{SKIPPED}: ')}"
