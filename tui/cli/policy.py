"""`mpconsole policy` and `targets`."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import click

from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import user_file, user_path
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.measure.preflight import inspect_model
from mpconsole.core.precision.exports.convert import (
    export_formats,
    misfit,
    noted,
    plan_from_policy,
    plan_from_source,
    render,
    target_for,
    with_targets_default,
)
from mpconsole.core.precision.exports.options import ExportOptions
from mpconsole.core.precision.exports.policy_file import (
    default_notes,
    load_policy,
    policy_file,
    policy_names,
    policy_text,
    wide_glob_notes,
)
from mpconsole.core.precision.formats import number_formats
from mpconsole.core.precision.policy import Policy, reach
from mpconsole.core.precision.targets import load_target, target_names
from mpconsole.core.quantities import byte_size
from mpconsole.core.runs.inputs import Input
from mpconsole.core.runs.user_files import write_files
from mpconsole.tui.cli.output import json_option, print_json, print_lines, print_table, say
from mpconsole.tui.cli.start import options

_EXPORT_BY_SUFFIX = {".json": "tt-xla", ".txt": "ttnn", ".env": "ttnn"}

_override_options = options(
    click.option("--rules", default="", metavar="TEXT", help="GLOB=PRECISION;... to put in front."),
    click.option("--default", metavar="SPEC", help="Where no rule matches.  [default: balanced]"),
    click.option("--env-prefix", metavar="P", help="Put the rules of $P_PRECISION first of all."),
)
_model_options = options(
    click.option("--model", help="A Hugging Face name or a folder; no weights are loaded."),
    click.option("--target", help="The toolchain.  [default: the first that has the formats]"),
    click.option("--trust-remote-code", is_flag=True, help="Run the model's own code."),
)


@click.group()
def policy() -> None:
    """Resolve, inspect and convert precision policies.

    SOURCE is a policy's name, a file (policy YAML, tt-xla JSON, rule text) or rule text itself.
    """


@policy.command()
@click.argument("modules", nargs=-1, required=True)
@click.option("--policy", "source", default="", metavar="SOURCE", help="The policy to start from.")
@_override_options
@json_option
def resolve(modules: tuple[str, ...], source: str, as_json: bool, **overrides: Any) -> None:
    """Print the precision of each module."""
    chosen = _assemble(source, **overrides)
    _warn(chosen.warnings)
    labels = {module: chosen.resolve(module).label for module in modules}
    if as_json:
        print_json(labels)
    else:
        print_table(("module", "precision"), labels.items())


@policy.command("list")
@json_option
def list_policies(as_json: bool) -> None:
    """List the shipped policies and your own."""
    policies = {name: load_policy(name) for name in policy_names()}
    if as_json:
        print_json([{"name": n, "about": p.about, "text": p.text} for n, p in policies.items()])
    else:
        print_table(("name", "about"), ((name, one.about) for name, one in policies.items()))


@policy.command()
@json_option
def dtypes(as_json: bool) -> None:
    """List the number formats, with every spelling."""
    if as_json:
        print_json(number_formats())
    else:
        rows = ((f.name, f.bits, " ".join(f.spellings[1:]), f.about) for f in number_formats())
        print_table(("name", "bits", "also", "about"), rows)


@policy.command()
@click.argument("source", default="")
@_override_options
@_model_options
@json_option
def show(
    source: str,
    model: str | None,
    target: str | None,
    trust_remote_code: bool,
    as_json: bool,
    **overrides: Any,
) -> None:
    """Describe a policy; with --model, also what each rule reaches, and the bytes."""
    chosen, aim = _assemble(source, **overrides), load_target(target) if target else None
    chosen = with_targets_default(chosen, aim or target_for(chosen))
    rules = [(str(n), rule.glob, rule.precision.label) for n, rule in enumerate(chosen.rules, 1)]
    rules.append(("", "(default)", chosen.default.label))
    if not model:
        _warn(chosen.warnings)
        if as_json:
            print_json(chosen.describe())
        else:
            print_table(("#", "match", "precision"), rules)
        return
    plan = plan_from_policy(chosen, inspect_model(model, trust_remote_code), aim)
    warnings = [*plan.warnings, *filter(None, [misfit(plan)])]
    _warn(warnings)
    if as_json:
        sizes = {"bytes": plan.bytes, "saving": plan.saving, "lowered_share": plan.lowered_share}
        print_json(chosen.describe() | {"target": plan.target.name, "warnings": warnings} | sizes)
        return
    reached = zip(rules, reach(chosen, plan.inventory), strict=True)
    rows = ((*r, len(found), byte_size(sum(map(plan.bytes_of, found)))) for r, found in reached)
    print_table(("#", "match", "precision", "modules", "bytes"), rows)
    print_lines(["", f"{plan.target.name}: {plan.size_summary}"])


@policy.command()
@click.argument("source")
@click.option("--to", type=click.Path(), help="Where to write it.  [default: standard output]")
@click.option("--format", metavar="FORMAT", help=f"{', '.join(export_formats())}.")
@_model_options
@click.option("--env-prefix", default="", metavar="P", help="For the P_PRECISION= line.")
@json_option
def convert(
    source: str,
    to: str | None,
    format: str | None,
    model: str | None,
    target: str | None,
    trust_remote_code: bool,
    env_prefix: str,
    as_json: bool,
) -> None:
    """Write a policy or config in another form.

    With no model, the suffix of --to picks it: .yaml, .json (tt-xla), .txt or .env. With --model,
    SOURCE may be any target's config, and --format any target's export.
    """
    suffix = ".json" if format == "tt-xla" else ".yaml"
    path = user_file(to or f"policy{suffix}")
    if model:
        aim = load_target(target) if target else None
        plan = plan_from_source(source, inspect_model(model, trust_remote_code), aim)
        _warn(plan.warnings)
        export = format or _EXPORT_BY_SUFFIX.get(path.suffix.lower(), "policy")
        files = render(plan, export, path, ExportOptions(env_prefix=env_prefix))
        files = files if format else files[:1]
        with suppress(InputError):  # another toolchain's config is not a policy
            files = noted(
                files, default_notes(with_targets_default(load_policy(source), plan.target))
            )
    elif format in (None, "tt-xla", "policy"):
        chosen = load_policy(source)
        _warn(chosen.warnings)
        form = suffix if format else path.suffix
        notes = default_notes(chosen) + wide_glob_notes(chosen) if form.lower() == ".json" else ()
        files = [ExportFile(path, policy_text(chosen, form, env_prefix or "MODEL"), notes)]
    else:
        raise InputError(f"--format {format} needs --model: only tt-xla and policy do without")
    if to:
        _warn(write_files(files, _inputs(source, model, target)))
    paths = [str(file.path) for file in files] if to else []
    notes = tuple(note for file in files for note in file.notes)
    _warn(notes)
    if as_json:
        print_json({"files": paths, "text": files[0].text, "notes": notes})
    else:
        print_lines(paths or files[0].text.splitlines())


def _inputs(source: str, model: str | None, target: str | None) -> list[Input]:
    named = {
        "SOURCE": policy_file(source),
        "--model": model and user_path(model),
        "--target": target and user_path(target),
    }
    # A target's name may by chance be a folder's too.
    return [
        Input(path, role)
        for role, path in named.items()
        if path and (role == "--model" or path.is_file())
    ]


def _assemble(source: str, rules: str, default: str | None, env_prefix: str | None) -> Policy:
    base = load_policy(source)
    chosen = base.with_default(default or base.own_default).override(rules)
    return chosen.with_environment(env_prefix) if env_prefix else chosen


def _warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"warning: {warning}")


@click.command()
@json_option
def targets(as_json: bool) -> None:
    """List the toolchains that a search can aim at."""
    rows = [
        {
            "name": target.name,
            "high": target.high.short,
            "low": target.low.short,
            "block_axis": target.block_axis,
            "groups": [grouping.name for grouping in target.groupings],
            "assumes": target.assumes,
            "about": target.about,
        }
        for target in map(load_target, target_names())
    ]
    if as_json:
        print_json(rows)
    else:
        columns = ("name", "high", "low", "about")
        print_table(columns, ([row[column] for column in columns] for row in rows))
