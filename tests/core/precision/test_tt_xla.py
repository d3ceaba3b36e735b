"""tt-xla configs keep their meaning, by `applied`: that loader's rules, stated independently."""

import json
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpconsole.core.policies import InputError, Policy, load_policy
from mpconsole.core.precision.exports import tt_xla
from mpconsole.core.precision.exports.convert import plan_from_file, render
from mpconsole.core.precision.exports.options import ExportOptions
from mpconsole.core.precision.globs import shortest_globs, without_suffix
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.targets import load_target
from support.inventories import DENSE, FUSED, JOINED, NUMBERED, decoder

TARGET = load_target("tt-xla")
MODELS = [decoder(12, mlp, head=True) for mlp in (DENSE, JOINED, FUSED, NUMBERED)]
MODELS.append(decoder(2, FUSED, root="model.model"))

seeded = settings(derandomize=True, deadline=None, max_examples=120)
dtypes = st.sampled_from(["bf16", "bfp_bf8", "bfp_bf4"])


@st.composite
def globs(draw, of):
    """A real name, with some stretches turned into wildcards."""
    glob = getattr(draw(st.sampled_from([w for m in MODELS for w in m.weights])), of)
    starts = draw(st.lists(st.integers(0, len(glob) - 1), max_size=3, unique=True))
    limit = len(glob)
    for start in sorted(starts, reverse=True):
        wildcard = draw(st.sampled_from(["*", "*", "*", "?", "[0-5]", "[!q]"]))
        end = draw(st.integers(start, limit)) if wildcard == "*" else start + 1
        glob, limit = glob[:start] + wildcard + glob[end:], start
    return glob


def applied(config, model):
    names = [weight.name for weight in model.weights]
    found = {n: config.get("default", "bf16") if n.endswith(".weight") else "bf16" for n in names}
    for glob, dtype in config.items():
        found |= {name: dtype for name in names if fnmatchcase(name, glob)}
    return found


def by_policy(policy, model):
    return {w.name: tt_xla.spelling(policy.resolve(w.module).weights) for w in model.weights}


def check_round_trip(config, policy):
    exported = json.loads(tt_xla.from_policy(policy).text)
    for model in MODELS:
        assert applied(config, model) == by_policy(policy, model) == applied(exported, model)


def test_real_configs_survive(shared_data, tmp_path):
    paths = sorted((shared_data / "tt-configs").glob("*.json"))
    assert paths
    for path in paths:
        config = json.loads(path.read_text())
        check_round_trip(config, load_policy(path))
        for model in MODELS:
            (file,) = render(plan_from_file(path, model), "tt-xla", tmp_path / "out.json")
            assert applied(json.loads(file.text), model) == applied(config, model), path.name


@seeded
@given(st.dictionaries(globs("name") | st.just("default"), dtypes, max_size=5))
def test_generated_configs_survive(config):
    check_round_trip(config, tt_xla.to_policy(tt_xla.parse_config(config, "generated")))


@seeded
@given(st.lists(st.tuples(globs("module"), dtypes.map("LoFi:w={}".format)), max_size=5), dtypes)
def test_generated_policies_export_with_their_meaning(rules, default):
    policy = Policy(rules, f"LoFi:w={default}")
    exported = json.loads(tt_xla.from_policy(policy).text)
    assert all(applied(exported, model) == by_policy(policy, model) for model in MODELS)


@seeded
@given(*[st.text(letters, max_size=5) for letters in ("ab.*?", "ab.", "ab.")])
def test_without_suffix_is_exact(glob, name, suffix):
    name, heads = f"a{name}", without_suffix(glob, suffix)
    assert any(fnmatchcase(name, head) for head in heads) == fnmatchcase(name + suffix, glob)


@seeded
@given(st.sampled_from(MODELS), st.randoms(), st.sampled_from([0.1, 0.5, 0.95]), st.booleans())
def test_any_plan_exports_exactly(model, chance, share, use_globs):
    groups = [group for group in TARGET.groups(model) if chance.random() < share]
    lowered = {name for group in groups for name in group.names}
    plan = Plan.all_high(model, TARGET).lowering(lowered)
    config = json.loads(render(plan, "tt-xla", Path("x"), ExportOptions(use_globs))[0].text)
    assert next(iter(config.items())) == ("default", "bfp_bf8")
    expected = {w.name: "bfp_bf4" if w.name in lowered else "bfp_bf8" for w in model.weights}
    assert applied(config, model) == expected
    assert not any(fnmatchcase(other.name, glob) for other in model.unlowerable for glob in config)


def test_globs_are_used_only_where_exact():
    names = [f"l.{n}.up" for n in range(13)]
    assert shortest_globs(names, names) == ["l.*.up"]
    assert shortest_globs(names, [*names, "l.0.gate.up"]) == ["l.[0-9].up", "l.1[0-2].up"]
    assert shortest_globs([names[n] for n in (0, 1, 2, 5, 11)], names) == ["l.[0-25].up", "l.11.up"]


def test_a_fused_group_runs_at_its_highest_member(tmp_path):
    path = tmp_path / "c.json"
    path.write_text(json.dumps({"default": "bfp_bf8", "*.0.*.q_proj.weight": "bfp_bf4"}))
    plan = plan_from_file(path, decoder())
    assert plan.lowered == []
    assert "model.layers.0.self_attn.qkv" in plan.warnings[0]


def test_keys_that_do_nothing_are_reported(tmp_path):
    path = tmp_path / "c.json"
    path.write_text('{"note": {"by": 1}, "default": "BFP8", "layers.0.*": "bfp_bf4"}')
    note, spelling, idle = plan_from_file(path, decoder()).warnings
    assert "'note' is read as a glob" in note
    assert "write 'bfp_bf8'" in spelling
    assert "'layers.0.*' matches no parameter" in idle


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"*.weight": "fp8"}', r"key '\*.weight': tt-xla has no fp8"),
        ('{"default": null}', "key 'default'"),
        ('{"a.b": "bf16", "a.b": "bf16"}', "twice"),
        ("[]", "is an object"),
    ],
)
def test_bad_configs_are_placed(tmp_path, text, message):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(InputError, match=message):
        plan_from_file(tmp_path / "c.json", decoder())
