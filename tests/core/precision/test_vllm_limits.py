"""What vLLM's loader asks of a checkpoint. `make vllm` holds the same rules against vLLM itself."""

import re
import shlex
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.precision.exports import vllm
from mpconsole.core.precision.exports.convert import render
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.inventory import Inventory, Unlowerable, Weight, role_of
from mpconsole.core.precision.levels import parse_levels
from mpconsole.core.precision.loaders import loader_warnings, misreadings, serve_command
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import load_target
from mpconsole.core.search.ladder import LadderPoint, build_ladder
from mpconsole.core.search.space import starting_plan

VLLM = load_target("vllm")
LAYER = "model.layers.0"
TILED = "w=fp8_block:a=fp8_block"

# Each module's outputs and inputs.
DENSE = {"mlp.gate_proj": (512, 256), "mlp.up_proj": (512, 256), "mlp.down_proj": (256, 512)}
ATTENTION = {"self_attn.q_proj": (1024, 256), "self_attn.o_proj": (256, 1024)}
ATTENTION |= {"self_attn.k_proj": (256, 256), "self_attn.v_proj": (256, 256)}
DELTA_NET = {"linear_attn.in_proj_qkv": (512, 256), "linear_attn.in_proj_z": (256, 256)}
DELTA_NET |= {"linear_attn.in_proj_b": (32, 256), "linear_attn.in_proj_a": (32, 256)}
DELTA_NET |= {"linear_attn.out_proj": (256, 256)}
MAMBA = {"mamba.in_proj": (2 * 256 + 2 * 128 + 4, 256), "mamba.out_proj": (256, 256)}
EXPERTS = {"mlp.experts.gate_up_proj": (4, 512, 256), "mlp.experts.down_proj": (4, 256, 256)}


def model(modules, architecture="AnyForCausalLM", **fields):
    weights = []
    for name, shape in modules.items():
        module, fused = f"{LAYER}.{name}", len(shape) == 3
        parameter = module if fused else f"{module}.weight"
        weights.append(Weight(parameter, module, shape, "out_in", 0, role_of(module), fused))
    heads = Unlowerable(f"{LAYER}.mamba.dt_bias", 4, 8, "a bias")
    return Inventory("a/b", "r", "causal", 1, tuple(weights), (heads,), architecture, **fields)


def all_at(inventory, dtypes):
    return Plan.all_high(inventory, VLLM).all_at(Precision.parse(f"accurate:{dtypes}"))


def is_targeted(plan, module):
    targets = [target for scheme in vllm.schemes(plan)[0].values() for target in scheme.targets]
    return any(re.match(t[3:], module) if t.startswith("re:") else t == module for t in targets)


def leaves(weights):
    return [weight.module.rpartition(".")[2] for weight in weights]


@pytest.mark.parametrize(
    ("architecture", "ours", "theirs"),
    [
        ("GraniteMoeHybridForCausalLM", "mamba.in_proj", f"{LAYER}.mixer.in_proj"),
        ("FalconH1ForCausalLM", "mamba.out_proj", "model.1.mixer.out_proj"),
        ("FalconH1ForCausalLM", "self_attn.o_proj", f"{LAYER}.o_proj"),
        ("LagunaForCausalLM", "mlp.shared_experts.up_proj", f"{LAYER}.mlp.shared_expert.up_proj"),
    ],
)
def test_a_module_is_named_as_both_transformers_and_vllm_name_it(architecture, ours, theirs):
    plan = all_at(model({ours: (256, 256)}, architecture), "w=nvfp4")
    assert is_targeted(plan, f"{LAYER}.{ours}")
    assert is_targeted(plan, theirs)
    assert not is_targeted(plan, re.sub(r"\.(\d)\.", r".1\1.", theirs))
    assert not is_targeted(all_at(model({ours: (256, 256)}), "w=nvfp4"), theirs)


def test_a_module_that_vllm_reads_itself_stays_in_bf16():
    inventory = model(DENSE | {"altup.modality_router": (4, 256)}, "Gemma3nForCausalLM")
    plan = all_at(inventory, "w=nvfp4")
    assert leaves(plan.unreachable) == ["modality_router"]
    assert vllm.schemes(plan)[1] == [f"{LAYER}.altup.modality_router"]
    assert not Plan.all_high(inventory, load_target("tt-xla")).unreachable


@pytest.mark.parametrize(
    ("modules", "dtypes", "shards", "refused"),
    [
        (DELTA_NET, TILED, 1, ["in_proj_b"]),
        (DELTA_NET, TILED, 2, ["in_proj_qkv", "in_proj_b", "in_proj_a"]),
        (DELTA_NET, "w=fp8_row:a=fp8_row", 2, []),
        (MAMBA, TILED, 1, []),
        (MAMBA, TILED, 2, ["in_proj"]),
        (MAMBA | {"mamba.in_proj": (2 * 256 + 2 * 64 + 4, 256)}, TILED, 1, ["in_proj"]),
        (DENSE, TILED, 4, []),
        (DENSE, TILED, 8, ["gate_proj", "up_proj", "down_proj"]),
        (DENSE, "w=int4", 8, ["down_proj"]),
        (ATTENTION, TILED, 8, []),  # its two key heads are repeated, and not split
        ({"mlp.down_proj": (256, 192)}, TILED, 1, ["down_proj"]),
        ({"mlp.gate_up_proj": (384, 256)}, TILED, 1, ["gate_up_proj"]),
        (EXPERTS, TILED, 4, ["gate_up_proj", "down_proj"]),
        (EXPERTS, "w=fp8_row", 1, ["gate_up_proj", "down_proj"]),
        (EXPERTS, "w=mxfp8", 1, ["gate_up_proj", "down_proj"]),
        (EXPERTS, "w=mxfp4", 1, []),
    ],
)
def test_the_weights_that_vllm_would_refuse(modules, dtypes, shards, refused):
    assert leaves(all_at(model(modules, kv_heads=2), dtypes).refused(shards)) == refused


def test_a_plan_that_vllm_would_refuse_is_measured_with_a_warning_and_never_exported():
    plan = all_at(model(EXPERTS), "w=fp8_row").as_run()
    reason = "vLLM runs fp8_row experts with fp8_row activations, not bf16"
    assert reason in plan.warnings[0]
    with pytest.raises(InputError, match=reason):
        render(plan, "vllm", Path("recipe.yaml"))


@pytest.mark.parametrize(
    ("modules", "architecture", "levels", "path"),
    [
        (DELTA_NET, "Qwen3_5", f"bf16,accurate:{TILED}", ["bfloat16"]),
        (DELTA_NET, "Qwen3_5", f"accurate:{TILED},nvfp4", ["bfloat16", "nvfp4"]),
        (EXPERTS, "Qwen3Moe", "bf16,accurate:w=fp8_row,int4", ["bfloat16", "int4"]),
        (EXPERTS, "GptOss", "fp8_row,nvfp4", ["bfloat16"]),
    ],
)
def test_a_search_skips_the_levels_that_a_group_cannot_have(modules, architecture, levels, path):
    inventory = model(modules | DENSE, architecture)
    start = starting_plan(VLLM, inventory, levels=parse_levels(levels, VLLM)).plan
    ladder = build_ladder(start, start.groups, None)
    plans = [ladder.plan(start, LadderPoint(step)) for step in range(len(ladder) + 1)]
    awkward = next(w.name for w in inventory.weights if w.expert or "proj_a" in w.name)
    assert list(dict.fromkeys(plan.precisions[awkward].weights for plan in plans)) == path
    assert not any(plan.refusal() for plan in plans)
    assert plans[-1].precisions[f"{LAYER}.mlp.up_proj.weight"] == start.levels[-1]
    assert ladder.sizes(LadderPoint(len(ladder)))["model_bytes"] == plans[-1].model_bytes


@pytest.mark.parametrize(
    ("modules", "dtype", "dtypes", "loaders"),
    [
        (EXPERTS, "bfloat16", "w=nvfp4", ["transformers 5.27"]),
        (EXPERTS, "bfloat16", "w=mxfp4", []),
        (DENSE, "bfloat16", "w=nvfp4:a=nvfp4", []),
        (DENSE, "float16", "w=nvfp4", ["transformers with"]),
        (DENSE, "bfloat16", "w=mxfp8", ["vLLM 0.36"]),
        (DENSE, "bfloat16", "w=mxfp4:a=mxfp4", []),
    ],
)
def test_an_export_names_the_loaders_that_would_misread_it(modules, dtype, dtypes, loaders):
    plan = all_at(model(modules, dtype=dtype), dtypes)
    notes = render(plan, "vllm", Path("recipe.yaml"))[0].notes
    assert list(notes) == loader_warnings(plan)
    assert [" ".join(note.split()[:2]) for note in notes] == loaders


def test_transformers_misreads_packed_experts_that_were_one_stack():
    inventory = model(EXPERTS | DENSE, "GraniteMoeForCausalLM")
    (warning,) = loader_warnings(all_at(inventory, "w=int4"))
    assert "does not load this model's packed experts" in warning
    assert loader_warnings(all_at(inventory, "w=bf16")) == []


def test_experts_share_a_group_where_layers_have_no_numbers():
    weights = tuple(replace(weight, layer=None) for weight in model(EXPERTS).weights)
    (group,) = VLLM.groups(replace(model(EXPERTS), weights=weights))
    assert group.weights == weights


def test_a_recipe_says_that_merged_fp8_modules_are_rounded_twice():
    (note,) = render(all_at(model(DENSE), "w=fp8:a=fp8"), "vllm", Path("recipe.yaml"))[0].notes
    assert "rounds those that it merges again" in note


def test_the_command_to_serve_keeps_activations_as_they_were_measured():
    command = serve_command(all_at(model(DENSE), "w=mxfp4"), "my model", shards=2)
    options = ["--tensor-parallel-size", "2", "--quantization-config.linear.activation", "null"]
    assert shlex.split(command) == ["vllm", "serve", "my model", *options]
    assert serve_command(all_at(model(DENSE), "w=nvfp4"), "out") == "vllm serve out"


def test_the_manual_lists_every_loader_that_misreads():
    page = (Path(__file__).parents[3] / "docs/rounding.md").read_text()
    assert [each.loader for each in misreadings() if f"| {each.loader} |" not in page] == []


def test_a_recipe_keeps_an_fp8_kv_cache():
    plan = all_at(model(DENSE), "w=nvfp4").caching("fp8")
    recipe = yaml.safe_load(render(plan, "vllm", Path("recipe.yaml"))[0].text)
    scheme = recipe["quant_stage"]["quant_modifiers"]["QuantizationModifier"]["kv_cache_scheme"]
    assert (scheme["num_bits"], scheme["strategy"]) == (8, "tensor")
    assert plan.target.assumes["kv_cache_dtype"] == "fp8"


def test_experts_out_of_reach_run_at_a_precision_of_their_own(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("extends: tt-transformers\nrest_of_experts: HiFi3:w=bfp8")
    inventory = model(DENSE | EXPERTS | {"mlp.other": (8, 8)})
    plan = Plan.all_high(inventory, load_target(str(file))).as_run()
    assert [plan.precisions[w.name].fidelity for w in plan.unreachable] == [
        "HiFi3",
        "HiFi3",
        "HiFi2",
    ]
