"""Why a search has no result, or why its result is not the trial that looks best."""

from mpconsole.core.measure.figures import SHARE, figure_named, known_figure
from mpconsole.core.search.results import SearchResults
from mpconsole.core.search.study import Config, Row


def why_unmet(results: SearchResults) -> str:
    goal, study = results.goal, results.study
    baseline, figure = study.baseline, goal.figure
    unmet = f"the threshold of {figure.text(results.threshold or 0)} cannot be met"
    if baseline and (results.is_unproven(baseline) or not study.looks_accurate(baseline)):
        missed = [each for each in study.missed(baseline.values) if not each.figure.cost]
        if goal.leading in missed:
            cause = f"{figure.label} is {figure.text(baseline.values[figure.name])}"
        else:
            unmet, cause = "the goal cannot be met", results.misses(baseline)[-1]
        said = f"{unmet}: with nothing lowered, {cause}"
        if name := next((r.figure.name for r in missed if not known_figure(r.figure.name)), None):
            said += f" ({name} counts as an accuracy: name a speed NAME_per_s, or a time NAME_ms)"
        if levels := results.wider_levels:
            said += f". `mpconsole rerun {results.state.id} --set levels={levels}` starts higher"
        return said
    if not study.measured or not (baseline or goal.costs or results.spec.max_trials):
        return f"{unmet} by any config that fits the device's memory"

    def distance(config: Config) -> tuple[bool, bool, float]:
        is_baseline = not config.point.rungs  # which is seldom what the user was after
        shortfalls = (r.shortfall(config.values, study.baseline_values) for r in goal.requirements)
        return is_baseline, not study.looks_accurate(config), sum(shortfalls)

    nearest = min(study.measured, key=distance)
    cause = " and ".join(results.misses(nearest))
    return f"no config that was tried meets the goal: in trial {nearest.row.number}, {cause}"


def why_not_the_best_looking(results: SearchResults) -> str:
    """A sentence, or none where no trial that shows a pass looks better than the result."""
    best, objective = results.best, results.goal.objective
    if best is None or results.state.status != "done":
        return ""
    if objective.name not in best.values:  # a port's modules have no sizes
        objective = figure_named(SHARE)

    def merit(row: Row) -> float:
        return objective.sign * objective.printed(results.values(row)[objective.name])

    own = max(map(merit, best.measured))
    passing = (row for row in results.rows if results.passed(row) and row not in best.rows)
    rival = max(passing, key=merit, default=None)
    if rival is None or merit(rival) <= own:
        return ""
    config = results.study.config(rival.point)
    assert config
    return f"trial {rival.number} looks better, but {_flaw(results, config)}"


def _flaw(results: SearchResults, config: Config) -> str:
    if config.fault and config.fault.cause == "missed_elsewhere":
        return config.fault.detail
    if config.fault:
        return f"another trial of it failed: {config.fault.detail}"
    if missed := results.study.misses(config):
        return f"on all its {config.basis}, {missed[0]}"
    if results.is_unproven(config):
        return f"its {config.basis} cannot show with 95 % confidence that it meets the goal"
    if results.goal.objective in results.goal.timed:
        return (
            "that is within the noise of one timing: by all the timings together, it is no faster"
        )
    return "a config that lowers less has failed, so its pass is probably luck"
