"""A .env policy is what a shell would make of it, or is refused."""

import subprocess

import pytest

from mpconsole.core.errors import InputError
from mpconsole.core.precision.exports.policy_file import load_policy

RULES = "*.mlp.*=LoFi:w=bfp4;lm_head=accurate"
LINE = f"VIT_PRECISION='{RULES}'"


def read(tmp_path, text, name="p.env"):
    (tmp_path / name).write_text(text + "\n")
    return load_policy(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        f"{LINE} # checked",
        f"{LINE}  # it's checked; lm_head=fast",
        f"#!/bin/sh\nset -a\n# VIT_PRECISION='*=fast'\n\nexport {LINE}\nset +a",
        f"HF_MODEL=org/name\n{LINE}\nMESH_DEVICE=N150\nPATH=$PATH:$(pwd)",
        f"ACCELERATE_MIXED_PRECISION=bf16\n{LINE}",
        f"export A=1 {LINE} B=2",
        f"{LINE}; export VIT_PRECISION",
        f"VIT_PRECISION='*=fast'\n{LINE}",
        f'VIT_PRECISION="{RULES}"',
        'VIT_PRECISION="*.mlp.*=LoFi:w=bfp4;\\\nlm_head=accurate"',
        "VIT_PRECISION='*.mlp.*=LoFi:w=bfp4;\n  lm_head=accurate'",
        "VIT_PRECISION=\\*.mlp.*=LoFi:w=bfp4\\;'lm_head'=accurate",
        'LOW=LoFi:w=bfp4\nVIT_PRECISION="*.mlp.*=$LOW"\nVIT_PRECISION="${VIT_PRECISION};*=fast"',
        "VIT_PRECISION=lm_head=fast # no quotes",
        f"[ -d x ] && cd x\nif true; then\n  A=1\nfi\n{LINE}",
        "VIT_PRECISION=",
    ],
)
def test_it_is_read_as_a_shell_reads_it(tmp_path, text):
    policy = read(tmp_path, text)
    script = '. ./p.env; printf %s "$VIT_PRECISION"'
    value = subprocess.check_output(["sh", "-c", script], cwd=tmp_path, text=True)
    assert policy == load_policy(value)
    assert policy.rules or text == "VIT_PRECISION="


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"VIT_PRECISION={RULES}", "put it in quotes"),
        (f"VIT_PRECISION= '{RULES}'", "put it in quotes"),
        ("VIT_PRECISION='a=fast' 'b=fast'", "put it in quotes"),
        ('A=1\nVIT_PRECISION="$BASE;a=fast"', r"line 2 has \$BASE"),
        ("VIT_PRECISION=`cat rules`", "line 1"),
        (f"{LINE}\nESM_PRECISION='*=fast'", "VIT_PRECISION and ESM_PRECISION"),
        (f"{LINE}\nif [ -n x ]; then\nVIT_PRECISION='*=fast'\nfi", "whether line 3 is run"),
        (f"{LINE}\nunset VIT_PRECISION", "no PREFIX_PRECISION"),
        (f"# {LINE}", "no PREFIX_PRECISION"),
        ("MODE=fast", "no PREFIX_PRECISION"),
        (f"\n{LINE[:-1]}", "line 2 opens a quote"),
    ],
)
def test_what_only_a_shell_knows_or_would_misread_is_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


def test_rule_text_takes_comments_too(tmp_path):
    text = "*.mlp.*=LoFi:w=bfp4  # was; *.attn.*=fast\nlm_head=accurate;# kept"
    assert read(tmp_path, text, "p.txt") == load_policy(RULES)


def test_a_line_that_env_printed_is_whole_as_an_argument():
    assert load_policy(f"VIT_PRECISION={RULES}") == load_policy(LINE) == load_policy(RULES)
