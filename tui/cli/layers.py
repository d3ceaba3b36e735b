"""`mpconsole layers`."""

import shlex
from typing import Any

import click

from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import read_yaml
from mpconsole.core.files.reading import user_file, user_path
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.precision.exports.layer_plan import (
    DEFAULT_RECIPE,
    FORMATS,
    PREFIXES,
    LayerPlan,
    hydra_overrides,
    hydra_text,
    layer_regex,
    parse_hydra,
    parse_layers,
    resolve_layers,
)
from mpconsole.core.precision.exports.layer_stats import stats_config
from mpconsole.core.quantities import Ranges, whole_number
from mpconsole.core.runs.inputs import Input
from mpconsole.core.runs.user_files import write_files
from mpconsole.tui.cli.output import json_option, print_json, print_lines, print_table, say

_REST = "rest"
_LIST: dict[str, Any] = {"is_flag": False, "flag_value": _REST, "metavar": "[LIST]"}


@click.command()
@click.option("--num-layers", metavar="N", required=True, help="Layers in the model.")
@click.option("--fp8", **_LIST, help="Enable FP8: on layers such as 1,2,5-8, or all the rest.")
@click.option("--fp4", **_LIST, help="Enable FP4, likewise.")
@click.option("--config", type=click.Path(), help="Read both from a recipe's Hydra YAML instead.")
@click.option("--output", type=click.Path(), help="Write the plan as Hydra YAML.")
@click.option(
    "--recipe",
    type=click.Choice(list(PREFIXES)),
    default=DEFAULT_RECIPE,
    show_default=True,
    help="The BioNeMo recipe that will read the plan.",
)
@click.option("--prefix", help="Start of layer names.  [default: the recipe's]")
@click.option("--stats-output", type=click.Path(), help="Write a stats config for these layers.")
@click.option("--stats-config", "template", type=click.Path(), help="The one to start from.")
@click.option(
    "--nvfp4-stats/--no-nvfp4-stats",
    default=None,
    help="Whether Transformer Engine can log NVFP4.  [default: ask the installed one]",
)
@json_option
def layers(
    num_layers: str,
    fp8: str | None,
    fp4: str | None,
    config: str | None,
    output: str | None,
    recipe: str,
    prefix: str | None,
    stats_output: str | None,
    template: str | None,
    nvfp4_stats: bool | None,
    as_json: bool,
) -> None:
    """Plan which layers, numbered from 1, run in FP8, FP4 or BF16."""
    plan = _plan(whole_number(num_layers, "--num-layers"), fp8, fp4, config)
    prefix = PREFIXES[recipe] if prefix is None else prefix
    files = [ExportFile(user_file(output), hydra_text(plan, recipe=recipe))] if output else []
    warnings = plan.warnings
    if template and not stats_output:
        raise InputError("--stats-config is never changed: add --stats-output PATH for the copy")
    if stats_output:
        stats = stats_config(plan, template, prefix=prefix, nvfp4_stats=nvfp4_stats)
        files.append(ExportFile(user_file(stats_output), stats.text))
        warnings += stats.warnings
    sources = {"--config": config, "--stats-config": template}
    inputs = [Input(user_path(source), flag) for flag, source in sources.items() if source]
    warnings += tuple(write_files(files, inputs))
    for warning in warnings:
        say(f"warning: {warning}")
    regexes = {name: layer_regex(plan.layers(name), prefix) for name in FORMATS}
    overrides = hydra_overrides(plan, recipe=recipe)
    if as_json:
        print_json(
            {"layer_precision": plan.layer_precision}
            | {f"{name}_layers": plan.layers(name) for name in FORMATS}
            | {f"{name}_regex": regex for name, regex in regexes.items()}
            | {"overrides": overrides, "files": [str(file.path) for file in files]}
            | {"warnings": warnings}
        )
        return
    rows = [(name, str(Ranges.of(plan.layers(name))), regexes[name]) for name in FORMATS]
    all_rows = [*rows, ("bf16", str(Ranges.of(plan.layers(None))), "")]
    print_table(("format", "layers", "stats regex"), (row for row in all_rows if row[1]))
    print_lines(["", shlex.join(overrides), *(f"wrote {file.path}" for file in files)])


def _plan(count: int, fp8: str | None, fp4: str | None, config: str | None) -> LayerPlan:
    if config:
        if fp8 is not None or fp4 is not None:
            raise InputError("give --config, or --fp8 and --fp4, not both")
        path = user_path(config)
        return parse_hydra(read_yaml(path), path, count)[0]
    return resolve_layers(
        count,
        fp8_enabled=fp8 is not None,
        fp4_enabled=fp4 is not None,
        fp8_layers=None if fp8 is None or fp8 == _REST else parse_layers(fp8, "--fp8"),
        fp4_layers=None if fp4 is None or fp4 == _REST else parse_layers(fp4, "--fp4"),
    )
