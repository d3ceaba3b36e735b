"""A plan as any consumer's files, or why it does not fit; and the plan that such a file gives."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from mpconsole.core.errors import InputError, located, unknown
from mpconsole.core.files.documents import YAML_SUFFIXES, parse_json, parse_yaml
from mpconsole.core.files.reading import read_text
from mpconsole.core.files.writing import ExportFile
from mpconsole.core.precision.exports import (
    bionemo,
    recipes,
    tensor_types,
    tt_transformers,
    tt_xla,
    vllm,
)
from mpconsole.core.precision.exports.options import ExportOptions
from mpconsole.core.precision.exports.policy_file import (
    load_policy,
    policy_file,
    render_for_ttnn,
    render_policy,
)
from mpconsole.core.precision.exports.recipe_file import is_recipe, may_be_recipe, parse_recipe
from mpconsole.core.precision.formats import Precision, number_format, number_formats
from mpconsole.core.precision.gguf import LLAMA_CPP
from mpconsole.core.precision.inventory import CONVOLUTION, Inventory
from mpconsole.core.precision.plan import Plan, some_of
from mpconsole.core.precision.policy import Policy, rule_warnings
from mpconsole.core.precision.targets import DEFAULT_TARGET, Target, load_target, target_names

ANY_PLAN = "policy"

MAX_CONFIG_BYTES = 16 << 20

# A top-level key that tells whose file it is.
_READERS = {
    "decoders": ("tt-transformers", tt_transformers.read),
    "fp8_config": ("bionemo", bionemo.read),
    "fp4_config": ("bionemo", bionemo.read),
    "config_kwargs": ("bionemo", bionemo.read),
}


@dataclass(frozen=True)
class ExportFormat:
    suffix: str
    about: str
    render: Callable[[Plan, Path, ExportOptions], list[ExportFile]]


_FORMATS = {
    "tt-xla": ExportFormat(".json", "tt-xla weight dtype config", tt_xla.render),
    "tt-transformers": ExportFormat(".json", "decoder precision config", tt_transformers.render),
    "ttnn": ExportFormat(".yaml", "policy YAML, rule text, shell line", render_for_ttnn),
    "bionemo": ExportFormat(".yaml", "Hydra YAML, overrides, stats config", bionemo.render),
    "vllm": ExportFormat(".yaml", "llm-compressor recipe", vllm.render),
    LLAMA_CPP: ExportFormat(".txt", "--tensor-type-file of llama-quantize", tensor_types.render),
    ANY_PLAN: ExportFormat(".yaml", "mpconsole policy", render_policy),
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
        measured = plan
        if export not in plan.target.exports:
            if not plan.inventory.sized:
                raise InputError("its config is for a whole model, and this is a list of modules")
            if LLAMA_CPP in (export, plan.target.export):
                raise InputError(
                    f"{plan.target.name} has other formats: search with --target {export}"
                )
            plan = replace(plan, target=load_target(export), default=None)
            held = {weight.name: plan.precisions[weight.name] for weight in plan.inventory.weights}
            plan = replace(plan, precisions=held)  # less any convolutions that it cannot reach
        if export != ANY_PLAN:
            _check_fit(plan)
        files = _FORMATS[export].render(plan, to, options or ExportOptions())
    if plan is not measured:
        files = noted(files, _differences(measured, plan))
    return files[:1] if to.is_char_device() or to.is_fifo() else files


def noted(files: list[ExportFile], notes: Iterable[str]) -> list[ExportFile]:
    """The first file of an export carries its notes."""
    first, *others = files
    return [replace(first, notes=(*first.notes, *notes)), *others]


def _differences(measured: Plan, exported: Plan) -> Iterator[str]:
    """How another target will run a plan otherwise than it was measured."""
    old, new = measured.target, exported.target
    maths = {_math(exported.precisions[weight.name]) for weight in exported.weights}
    again = f"measure it with eval, or search with --target {new.name}"
    if old.block_axis != new.block_axis:
        yield (
            f"{new.name} runs blocks along {new.block_axis}s, and this was made for {old.name},"
            f" along {old.block_axis}s: {again}"
        )
    dtypes = {exported.precisions[weight.name].weights for weight in exported.weights}
    if "nvfp4" in dtypes and new.nvfp4_tiles and not old.nvfp4_tiles:
        yield f"{new.name} gives NVFP4 weights a scale for each 16 x 16, which errs more: {again}"
    if old.fixed_math and not new.fixed_math and maths == {_math(old.high)}:
        yield (
            f"{old.name} sets no fidelity, so every matmul is written as {_math(old.high)}, where"
            f" {new.name} would use {_math(new.high)} and {_math(new.low)}: {again}"
        )
    elif new.fixed_math and not old.fixed_math:
        yield (
            f"{new.name} cannot set fidelity, so the plan's is dropped, and every matmul runs at"
            f" {_math(new.runs_at or new.high)}: {again}"
        )
    if new.kv_cache and number_format(new.kv_cache) != number_format(old.kv_cache or "bf16"):
        yield f"{new.name} keeps the KV cache in {new.kv_cache}, which {old.name} does not"
    if new.casts_routers and not old.casts_routers and exported.inventory.router_names:
        dtype = number_format(exported.rest.weights).short
        yield f"{new.name} casts routers to {dtype}, which {old.name} does not"
    left = any(other.reason == CONVOLUTION for other in measured.inventory.unlowerable)
    if left and new.convolutions:
        yield f"{new.name} casts convolutions to the default, which {old.name} does not: {again}"
    if exported.raised_head and "head" not in new.alone:
        yield f"{new.name} cannot keep the tied head at {exported.head.short}"
    yield from new.doubts(exported.inventory)


def _math(precision: Precision) -> str:
    return "+".join((precision.fidelity, *precision.flags))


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
    if target.serves_packed and target.unties_head:
        raise InputError("it quantises a tied head, which only llm-compressor can untie")
    for weight in plan.weights:
        precision = plan.precisions[weight.name]
        if reason := target.format_misfit(precision):
            raise InputError(f"{weight.module} does not fit, as {reason}")
        block = number_format(precision.weights).block
        inputs = weight.shape[-1 if weight.layout == "out_in" else -2]
        if target.whole_blocks and block and inputs % block:
            raise InputError(
                f"{weight.module} has {inputs} input features, and {precision.weights} needs a"
                f" multiple of {block}: {_smaller_blocks(precision.weights, inputs)}"
                "pin it to another format"
            )
    if target.writes_gguf and (refusal := plan.refusal()):
        raise InputError(refusal)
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
            f" which always runs as {plan.rest.short}"
        )


def _smaller_blocks(dtype: str, inputs: int) -> str:
    kin = (each for each in number_formats() if each.name.startswith(f"{dtype.split('_')[0]}_"))
    return next((f"use {each.short}, or " for each in kin if inputs % each.block == 0), "")


def plan_from_source(source: str, inventory: Inventory, target: Target | None = None) -> Plan:
    """What the device runs, given a file, a policy's name or rule text."""
    if path := policy_file(source):
        return plan_from_file(path, inventory, target)
    return plan_from_policy(load_policy(source), inventory, target)


def plan_from_file(path: Path, inventory: Inventory, target: Target | None = None) -> Plan:
    """What the device runs, given any file that we export, or a recipe. See the plan's warnings.

    With no target, or one that does not load this kind of file, the file's own is used.
    """

    def loading(export: str) -> Target:
        return target if target and target.export == export else load_target(export)

    if tensor_types.is_tensor_types(text := read_text(path, MAX_CONFIG_BYTES)):
        return tensor_types.read(text, path, inventory, loading(LLAMA_CPP)).as_run()
    document, is_json = _document(path)
    if is_recipe(document):
        return recipes.read(document, path, inventory, loading("vllm"))
    for key, (export, read) in _READERS.items():
        if isinstance(document, dict) and key in document:
            return read(document, path, inventory, loading(export)).as_run()
    if is_json:
        if target is None and tt_xla.has_vllm_names(document, path, inventory):
            target = load_target("tt-xla-vllm")
        return tt_xla.read(document, path, inventory, loading("tt-xla")).as_run()
    return plan_from_policy(load_policy(path), inventory, target)


def has_gguf_types(config: Policy | Path | None) -> bool:
    """Whether a policy, or any file that `plan_from_file` reads, is for llama.cpp."""
    if isinstance(config, Path):
        if tensor_types.is_tensor_types(read_text(config, MAX_CONFIG_BYTES)):
            return True
        config = None if is_toolchains(config) else load_policy(config)
    precisions = (config.default, *(rule.precision for rule in config.rules)) if config else ()
    return any(number_format(precision.weights).gguf for precision in precisions)


def is_toolchains(path: Path) -> bool:
    """Whether a file is a toolchain's own config, and not a policy."""
    document, is_json = _document(path)
    has_key = isinstance(document, dict) and not _READERS.keys().isdisjoint(document)
    return is_json or has_key or is_recipe(document)


def not_emulated(path: Path) -> list[str]:
    """The algorithms of a recipe, whose formats alone the emulator measures."""
    document, _ = _document(path)
    return parse_recipe(document, path).not_emulated if is_recipe(document) else []


def _document(path: Path) -> tuple[object, bool]:
    """What the file holds if it may be a toolchain's, and whether it is JSON."""
    text = read_text(path, MAX_CONFIG_BYTES)
    is_yaml = path.suffix.lower() in YAML_SUFFIXES
    is_json = path.suffix.lower() == ".json" or text.lstrip().startswith("{")
    if (is_yaml or not is_json) and may_be_recipe(text):
        return parse_yaml(text, path, python_tags=True), False
    if is_yaml and any(key in text for key in _READERS):
        return parse_yaml(text, path), False
    return parse_json(text, path) if is_json else None, is_json


def plan_from_policy(policy: Policy, inventory: Inventory, target: Target | None = None) -> Plan:
    """What the device runs, given a policy. With no target, the first that has its formats."""
    policy = with_targets_default(policy, own := target or target_for(policy))
    plan = Plan.from_policy(inventory, own, policy)
    plan = plan.warning(*rule_warnings(policy, plan.inventory).values()).as_run()
    if target and any(target.with_own_math(p) != p for p in set(plan.precisions.values())):
        return plan.warning(
            f"{target.name} cannot set fidelity or flags: they count in a measurement of this"
            " policy, but a search and an export leave them out"
        )
    return plan


def with_targets_default(policy: Policy, target: Target) -> Policy:
    """For llama.cpp, what no rule reaches has the first level, and is not left unquantised."""
    return policy.assuming(target.high) if target.writes_gguf else policy


def target_for(policy: Policy) -> Target:
    precisions: set[Precision] = {policy.default, *(rule.precision for rule in policy.rules)}
    if has_gguf_types(policy):
        return load_target(LLAMA_CPP)
    # Of the NVIDIA targets, vllm's groups are the smaller, so it changes a policy less.
    names = sorted(target_names(), key=lambda name: name not in (DEFAULT_TARGET, "ttnn", "vllm"))
    targets = [load_target(name) for name in names]
    return min(targets, key=lambda t: sum(bool(t.format_misfit(p)) for p in precisions))
