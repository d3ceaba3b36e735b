import json
import os

import pytest
import yaml

from mpconsole.core.policies import load_policy
from support.commands import document, mpconsole, refusal
from support.stats_logs import stats_line
from support.tiny_models import save_llama


def test_resolve_puts_the_environment_before_the_rules():
    rules = ["--rules", "*.mlp.*=LoFi:w=bfp4;lm_head=accurate", "--default", "HiFi3"]
    found = document(
        *["policy", "resolve", *rules, "--env_prefix", "M", "a.mlp.up", "lm_head", "other"],
        env=os.environ | {"M_PRECISION": "lm_*=fast"},
    )
    assert found == {
        "a.mlp.up": "LoFi:w=bfloat4_b:a=bfloat16",
        "lm_head": "LoFi:w=bfloat8_b:a=bfloat16",
        "other": "HiFi3:w=bfloat16:a=bfloat16",
    }


def test_listings():
    assert "mlp-bfp4" in [policy["name"] for policy in document("policy", "list")]
    assert "bfp4 bfp_bf4" in mpconsole("policy", "dtypes").stdout
    assert len(document("targets")) == 12


def test_a_config_converts_there_and_back(tmp_path):
    config = {
        "default": "bfp_bf8",
        "*.mlp.*proj.weight": "bfp_bf4",
        "*.0.mlp.up_proj.weight": "bf16",
    }
    (tmp_path / "in.json").write_text(json.dumps(config))
    mpconsole("policy", "convert", "in.json", "--to", "p.yaml", cwd=tmp_path)
    back = mpconsole("policy", "convert", "p.yaml", "--format", "tt-xla", cwd=tmp_path).stdout
    assert list(json.loads(back).items()) == list(config.items())


@pytest.mark.parametrize("suffix", [".yaml", ".txt", ".env"])
def test_a_conversion_chooses_no_default(tmp_path, suffix):
    path = tmp_path / f"p{suffix}"
    mpconsole("policy", "convert", "*.mlp.*=fast", "--to", path)
    assert load_policy(path, "HiFi3").text == "*.mlp.*=LoFi:w=bfp8;*=HiFi3"


def test_a_config_that_needs_a_default_says_which_it_got():
    done = mpconsole("policy", "convert", "*.mlp.*=fast", "--format", "tt-xla")
    assert "names no default, so what no rule reaches is written as bf16" in done.stderr


def test_layers_follows_the_recipe():
    found = document("layers", "--num-layers", "2", "--fp8", "2", "--recipe", "llama3")
    assert found["fp8_regex"].startswith(r"model\.model\.layers\.(2)")
    assert found["overrides"][-1] == '++config_kwargs.layer_precision=[null,"fp8"]'


def test_a_glob_that_could_reach_a_router_is_named():
    notes = document("policy", "convert", "*.mlp.*=LoFi:w=bfp4;*=fast", "--format", "tt-xla")[
        "notes"
    ]
    assert len(notes) == 1 and "*.mlp.* also reaches the routers" in notes[0]


def test_show_and_convert_with_a_model(tmp_path):
    model = ["--model", save_llama(tmp_path / "llama")]
    shown = document("policy", "show", "mlp-bfp4", "--rules", "vision.*=fast", *model)
    assert shown["lowered_share"] == pytest.approx(2 / 3)
    assert shown["warnings"] == ["rule 1 (vision.*) matches nothing in llama"]
    assert "*.mlp.*" in mpconsole("policy", "show", "mlp-bfp4", *model).stdout
    to = ["--to", tmp_path / "d.json"]
    assert "no bfp8" in refusal("policy", "convert", "mlp-bfp4", *model, "--format", "vllm", *to)
    assert not to[1].exists()
    mpconsole("policy", "convert", "mlp-bfp4", *model, "--format", "tt-transformers", *to)
    assert json.loads(to[1].read_text())["decoders"]["2"]["precision_cfg"]["FF2"] == "BFP4"
    (tmp_path / "p.txt").write_text("*=fast")
    beside = ["p.txt", *model, "--format", "ttnn", "--to", "p.yaml"]
    assert "p.txt: it is an input" in refusal("policy", "convert", *beside, cwd=tmp_path)


def test_layers_plans_and_writes(tmp_path):
    files = ["--output", "plan.yaml", "--stats-output", "stats.yaml", "--nvfp4-stats"]
    found = document("layers", "--num_layers", 4, "--fp8", "--fp4", "3-4", *files, cwd=tmp_path)
    assert found["layer_precision"] == ["fp8", "fp8", "fp4", "fp4"]
    regex = r"model\.model\.encoder\.layers\.(1|2)\..*(layernorm_qkv|proj|fc1|fc2)"
    section = yaml.safe_load((tmp_path / "stats.yaml").read_text())
    assert found["fp8_regex"] == regex
    assert regex in section["example_fp8_tensor_stat_collection"]["layers"].values()
    again = document("layers", "--num-layers", 4, "--config", tmp_path / "plan.yaml")
    assert again["layer_precision"] == found["layer_precision"]
    assert document("layers", "--num-layers", 1, "--fp8", "")["layer_precision"] == [None]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("policy resolve --rules a=HiFi9 a", "rule 1 ('a=HiFi9')"),
        ("policy convert fast --format vllm", "needs --model"),
        ("layers --num-layers 6 --fp8 1-3 --fp4 3", "overlap at layer 3"),
        ("layers --num-layers 6 --fp4 7 --output plan.yaml", "numbered 1 to 6"),
        ("layers --num-layers 6 --output a.yaml --stats-output a.yaml", "another path"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(tmp_path, arguments, message):
    assert message in refusal(*arguments.split(), cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_stats_prints_the_worst_first(tmp_path):
    readings = [(1, 0, 9), (2, 0, 3), (1, 10, 2)]
    log = tmp_path / "log"
    log.write_text("".join(stats_line(n, "weight_underflows%", *rest) for n, *rest in readings))
    _, worst, best = mpconsole("stats", log).stdout.splitlines()
    assert worst.startswith("2.self_attention") and best.endswith("9 -> 2")
    assert document("stats", log)["rows"][1]["statistics"]["underflows%"]["max"] == 9
