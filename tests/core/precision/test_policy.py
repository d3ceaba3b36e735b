import re
import subprocess

import pytest

from mpconsole.core.files.home import user_folder
from mpconsole.core.policies import (
    InputError,
    Policy,
    Precision,
    load_policy,
    policy_names,
    save_policy,
)

RULES = "*.mlp.*=LoFi:w=bfp4; ;lm_head = accurate;"
LOW, ACCURATE, BALANCED, FAST = map(
    Precision.parse, ("LoFi:w=bfp4", "accurate", "balanced", "fast")
)


def test_first_match_wins_and_case_counts():
    policy = Policy("*.up=fast;*.mlp.*=LoFi:w=bfp4")
    assert [policy.resolve(n) for n in ("a.mlp.up", "a.mlp.down", "a.MLP.down")] == [
        FAST,
        LOW,
        BALANCED,
    ]


def test_rules_may_be_text_a_mapping_or_pairs():
    pairs = [("*.mlp.*", "LoFi:w=bfp4"), ("lm_head", ACCURATE)]
    assert Policy(RULES) == Policy(pairs) == Policy(dict(pairs))


def test_override_goes_in_front_of_a_new_policy():
    base = Policy(RULES)
    assert base.override("*.up=fast").resolve("a.mlp.up") == FAST
    assert base.resolve("a.mlp.up") == LOW


def test_environment_is_an_override(monkeypatch):
    assert Policy(RULES).with_environment("ESM") == Policy(RULES)
    monkeypatch.setenv("ESM_PRECISION", "lm_head=fast")
    assert Policy(RULES).with_environment("ESM").resolve("lm_head") == FAST
    monkeypatch.setenv("ESM_PRECISION", "lm_head=slow")
    with pytest.raises(InputError, match=r"\$ESM_PRECISION: rule 1 .*'slow'"):
        Policy().with_environment("ESM")


def test_describe_lists_what_was_asked():
    policy = Policy("lm_head=accurate", default="fast")
    policy.resolve("x")
    assert policy.describe() == {
        "default": FAST.label,
        "rules": [{"match": "lm_head", "precision": ACCURATE.label}],
        "used": {"x": FAST.label},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a=fast;b", "rule 2 ('b'): a rule is GLOB=PRECISION"),
        ("LoFi:w=bfp4", "a rule is GLOB=PRECISION"),
        ("=fast", "the glob is empty"),
        ("layers.[12=fast", "never closes"),
        ("a b=fast", "holds ' '"),
    ],
)
def test_bad_rules_are_placed(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Policy(text)


@pytest.mark.parametrize("suffix", [".yaml", ".txt", ".env"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_come_back_the_same(tmp_path, suffix, encoding):
    policy, path = Policy(RULES, "fast"), tmp_path / f"my pölicy{suffix}"
    save_policy(policy, path)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert load_policy(path) == load_policy(path.name, base=tmp_path) == policy


def test_a_shell_reads_the_env_file(tmp_path):
    policy = Policy("l.[!0].it's=fast")
    save_policy(policy, tmp_path / "p.env", env_prefix="LLAMA")
    script = '. ./p.env; printf %s "$LLAMA_PRECISION"'
    text = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True)
    assert load_policy(text) == policy


def test_default_applies_only_where_the_source_has_none():
    assert load_policy("a=accurate", default="fast").default == FAST
    assert load_policy("a=accurate;*=balanced", default="fast").default == BALANCED
    assert load_policy("accurate", default="fast").default == ACCURATE


def test_shipped_policies_load_and_the_users_join_them():
    assert all(load_policy(name).about for name in policy_names())
    save_policy(Policy(RULES), user_folder("policies") / "mine.yaml")
    assert "mine" in policy_names()
    assert load_policy("Mine") == Policy(RULES)
    with pytest.raises(InputError, match="did you mean 'mlp-bfp4'"):
        load_policy("mlp-bf4")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("rules: []", "starts with 'version: 1'"),
        ("version: 2\nnew: 1", "has version 2"),
        ("version: 1\nrule: []", "unknown field rule"),
        ("version: 1\ndefault: fast\ndefault: fast", "line 3, column 1"),
        ("version: 1\nrules:\n- {match: a, precision: Lofi:w=b4}", "rule 1 ('a'): unknown dtype"),
        ("version: 1\nrules:\n- match: *.mlp\n  precision: fast", "put the glob in quotes"),
    ],
)
def test_bad_files_are_placed(tmp_path, text, message):
    (tmp_path / "p.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"p\.yaml.*{re.escape(message)}"):
        load_policy(tmp_path / "p.yaml")


def test_a_refused_save_leaves_the_file(tmp_path):
    path = tmp_path / "config.json"
    path.write_text("theirs")
    with pytest.raises(InputError, match="tt-xla has no nvfp4 weights"):
        save_policy(Policy("a=LoFi:w=nvfp4"), path)
    assert path.read_text() == "theirs"
