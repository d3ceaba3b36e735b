import json
import random
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from mpconsole.backends.formats import quantize
from mpconsole.core.errors import InputError
from mpconsole.core.precision.exports.convert import plan_from_file, render
from mpconsole.core.precision.exports.policy_file import as_policy
from mpconsole.core.precision.formats import number_formats
from mpconsole.core.precision.levels import parse_levels, wider_levels
from mpconsole.core.precision.targets import load_target, target_names
from mpconsole.core.search.ladder import LadderPoint, build_ladder
from mpconsole.core.search.space import starting_plan
from support.inventories import decoder, mixtral


def start(target, levels, model=None):
    loaded = load_target(target)
    return starting_plan(loaded, model or decoder(12), None, parse_levels(levels, loaded)).plan


def shuffled(plan, seed=0):
    draw = random.Random(seed)
    chosen = {group: draw.choice(plan.levels) for group in plan.groups}
    return plan.setting({name: level for group, level in chosen.items() for name in group.names})


@pytest.mark.parametrize(
    ("target", "typed", "levels"),
    [
        ("ttnn", " BF16, bfp_bf8,bfp4,", "HiFi4+fp32 HiFi2+fp32:w=bfp8 LoFi:w=bfp4"),
        ("ttnn", "HiFi4,HiFi4:a=bfp8,LoFi:a=bfp8", "HiFi4 HiFi4:a=bfp8 LoFi:a=bfp8"),
        ("vllm", "bf16,mxfp4", "HiFi4+fp32 HiFi4+fp32:w=mxfp4:a=mxfp4"),
    ],
)
def test_a_bare_dtype_takes_the_rest_from_the_target(target, typed, levels):
    assert " ".join(level.short for level in parse_levels(typed, load_target(target))) == levels


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("bfp8", "two or more"),
        ("bfp4,bfp8", "highest first"),
        ("bfp8,bfp_bf8", "no lower than"),
        ("HiFi4,LoFi", "--target ttnn"),
        ("bf16,nvfp4", "has no nvfp4"),
        ("bf16,bfp6", "did you mean 'bfp"),
    ],
)
def test_levels_that_cannot_be(typed, cause):
    with pytest.raises(InputError, match=cause):
        parse_levels(typed, load_target("tt-xla"))


@pytest.mark.parametrize("name", target_names())
@pytest.mark.parametrize(
    "model", [decoder(3, head=True), decoder(3), mixtral()], ids=["dense", "tied", "moe"]
)
def test_three_levels_come_back_from_each_targets_file(name, model, tmp_path):
    target = load_target(name)
    levels = wider_levels((target.high, target.low), target) or "bf16,fp8_row,int4_g64"
    plan = shuffled(start(name, levels, model))
    first, *_ = render(plan, target.export, tmp_path / ("a.json" if "tt-" in name else "a.yaml"))
    first.path.write_text(first.text)
    read = plan_from_file(first.path, model, target)
    assert read.labels == plan.labels
    assert read.model_bytes == plan.model_bytes


def test_a_policy_has_a_rule_for_each_family_and_exception():
    plan = start("ttnn", "HiFi4,HiFi2,LoFi")
    odd = {f"model.layers.{n}.mlp.up_proj.weight": plan.levels[n % 2] for n in (1, 10)}
    lowest = plan.lowering(weight.name for weight in plan.weights).setting(odd)
    assert len(as_policy(lowest).rules) == 7 + 2
    for each in (lowest, *(shuffled(plan, seed) for seed in range(5))):
        policy = as_policy(each)
        assert {w.name: policy.resolve(w.module) for w in each.weights} == each.precisions


def test_the_kv_cache_is_a_rung_that_reaches_the_config():
    plan = start("tt-transformers", "bf16,bfp8,bfp4", replace(decoder(2), kv_elements=64))
    plan = plan.caching("bf16")
    scores = dict.fromkeys((weight.name for weight in plan.weights), 1.0)
    caches = {"bfloat16": 0.0, "bfloat8_b": 1e-9}
    ladder = build_ladder(plan, plan.groups, scores, caches=caches, kv_tokens=100)

    def cache(step):
        (file,) = render(ladder.plan(plan, LadderPoint(step)), "tt-transformers", Path("a.json"))
        return json.loads(file.text)["decoders"]["1"]["precision_cfg"]["KV_CACHE"]

    assert (cache(0), cache(1)) == ("BF16", "BFP8")
    lowest = ladder.plan(plan, LadderPoint(len(ladder)))
    assert plan.model_bytes - sum(rung.bytes for rung in ladder.rungs) == lowest.model_bytes


@pytest.mark.parametrize("format", number_formats(), ids=lambda format: format.short)
def test_each_formats_stated_error_is_that_of_its_cast(format):
    values = torch.randn(256, 256, generator=torch.Generator().manual_seed(0))
    error = (quantize(values, format.name) - values).norm() / values.norm()
    assert float(error) == pytest.approx(format.error, rel=0.1)
