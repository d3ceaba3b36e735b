"""What a search may change: the model, where it starts from, and which groups are free."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.files.exports import ExportFile
from mpconsole.core.models.inspection import inspect_model
from mpconsole.core.policies.files import load_policy
from mpconsole.core.scores.file import Sensitivity, default_scores_path, read_scores
from mpconsole.core.search.spec import SearchSpec
from mpconsole.core.targets.exporting import render
from mpconsole.core.targets.exports.options import ExportOptions
from mpconsole.core.targets.plan import Plan, some_of
from mpconsole.core.targets.starting import search_start
from mpconsole.core.targets.target import Group, Target


@dataclass(frozen=True)
class Space:
    start: Plan
    free: list[Group]
    sensitivity: Sensitivity | None  # from a file; else the emulator scores the model


def search_space(spec: SearchSpec, target: Target) -> Space:
    policy = load_policy(spec.policy, target.high, spec.workdir) if spec.policy else None
    scores = scores_file(spec, target)
    if spec.emulated or spec.round or spec.corpus or scores is None:
        inventory = spec.emulable_inventory(target)
    else:
        inventory = inspect_model(spec.model, spec.trust_remote_code, spec.workdir)
    start = search_start(target, inventory, policy)
    plan = start.plan
    lowered = {weight.name for weight in plan.lowered}
    pinned = pinned_groups(spec.pin, plan.groups)
    free = [g for g in start.free_groups if g.name not in pinned and g.names[0] not in lowered]
    sensitivity = read_scores(scores, plan) if scores else None
    if sensitivity:
        unscored = [g for g in free if not all(name in sensitivity.scores for name in g.names)]
        free = [group for group in free if group not in unscored]
        if unscored:
            names = some_of([group.name for group in unscored])
            plan = plan.warning(f"{scores} has no score for {names}: left unlowered")
    if not free:
        raise InputError("nothing is left to lower: every weight is pinned, or lowered already")
    return Space(plan, free, sensitivity)


def scores_file(spec: SearchSpec, target: Target) -> Path | None:
    """`--round` leaves other errors than plain rounding, so it takes no file unasked."""
    if spec.scores:
        return spec.path(spec.scores)
    default = spec.path(default_scores_path(spec.model_name, target))
    return default if default.is_file() and not spec.round else None


def config_files(
    spec: SearchSpec, plan: Plan, to: Path, export: str | None = None
) -> list[ExportFile]:
    """A search's own config names each weight; an `export` is shortened with globs."""
    options = ExportOptions(
        globs=export is not None,
        env_prefix=spec.env_prefix or "",
        stats_prefix=spec.stats_prefix or ExportOptions().stats_prefix,
        stats_config=str(spec.path(spec.stats_config)) if spec.stats_config else "",
    )
    return render(plan, export or plan.target.export, to, options)


def pinned_groups(globs: tuple[str, ...], groups: list[Group]) -> set[str]:
    """A pin on one weight holds its whole group."""
    pinned = set()
    for glob in globs:
        matched = {
            group.name
            for group in groups
            for weight in group.weights
            if any(fnmatchcase(name, glob) for name in (weight.name, weight.module, group.name))
        }
        if not matched:
            raise InputError(f"--pin {glob} matches no weight; one is {groups[0].names[0]}")
        pinned |= matched
    return pinned
