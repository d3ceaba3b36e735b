"""A plan as a consumer's files, or the reason why it does not fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from mpconsole.core.errors import InputError, located, unknown
from mpconsole.core.files.exports import ExportFile
from mpconsole.core.policies.dtypes import number_format
from mpconsole.core.targets.exports import bionemo, policy, tt_transformers, tt_xla, vllm
from mpconsole.core.targets.exports.options import ExportOptions
from mpconsole.core.targets.plan import Plan, some_of
from mpconsole.core.targets.target import load_target

ANY_PLAN = "policy"


@dataclass(frozen=True)
class ExportFormat:
    suffix: str
    about: str
    render: Callable[[Plan, Path, ExportOptions], list[ExportFile]]


_FORMATS = {
    "tt-xla": ExportFormat(".json", "tt-xla weight dtype config", tt_xla.render),
    "tt-transformers": ExportFormat(".json", "decoder precision config", tt_transformers.render),
    "ttnn": ExportFormat(".yaml", "policy YAML, rule text, shell line", policy.render_for_ttnn),
    "bionemo": ExportFormat(".yaml", "Hydra YAML, overrides, stats config", bionemo.render),
    "vllm": ExportFormat(".yaml", "llm-compressor recipe", vllm.render),
    ANY_PLAN: ExportFormat(".yaml", "mpconsole policy", policy.render),
}


def export_formats() -> dict[str, ExportFormat]:
    return dict(_FORMATS)


def render(
    plan: Plan, export: str, to: Path, options: ExportOptions | None = None
) -> list[ExportFile]:
    """The files of an export. The first is at `to`, and any others are beside it."""
    if export not in _FORMATS:
        raise unknown("export format", export, _FORMATS)
    with located(f"cannot export for {export}"):
        if export not in plan.target.exports:
            plan = replace(plan, target=load_target(export))
        if export != ANY_PLAN:
            _check_fit(plan)
        files = _FORMATS[export].render(plan, to, options or ExportOptions())
    return files[:1] if to.is_char_device() or to.is_fifo() else files


def misfit(plan: Plan) -> str | None:
    """Why the plan cannot be exported for its own target, if it cannot."""
    try:
        render(plan, plan.target.export, Path("plan"), ExportOptions(globs=False))
    except InputError as error:
        return str(error)
    return None


def _check_fit(plan: Plan) -> None:
    target = plan.target
    if not plan.groups:
        raise InputError(f"it can set the format of none of {plan.inventory.name}'s weights")
    for weight in plan.weights:
        precision = plan.precisions[weight.name]
        if reason := target.format_misfit(precision):
            raise InputError(f"{weight.module} does not fit, as {reason}")
        block = number_format(precision.weights).block
        inputs = weight.shape[-1 if weight.layout == "out_in" else -2]
        if target.whole_blocks and block and inputs % block:
            raise InputError(
                f"{weight.module} has {inputs} input features, and {precision.weights} needs a"
                f" multiple of {block}: pin it to another format"
            )
    for group in plan.split_groups():
        kinds = {plan.precisions[name] for name in group.names}
        if len({kind.dtypes for kind in kinds}) > 1 or not target.fixed_math:
            raise InputError(
                f"{group.name} is one group there, but its weights are"
                f" {' and '.join(sorted(kind.short for kind in kinds))}:"
                f" give them one precision, or search with --target {target.name}"
            )
    if stray := plan.out_of_reach():
        raise InputError(
            f"it cannot set the format of {some_of([weight.module for weight in stray])},"
            f" which always runs as {target.rest.short}"
        )
