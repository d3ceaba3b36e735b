"""One line, exit 2, no run and no device time."""

import json

import pytest

from mpconsole.core.runs.folder import all_folders
from support.checkout import COMMAND, SMALL_OPTIONS, TEST, USERS_CONFIG
from support.commands import refusal

DEVICE = ("--command", COMMAND)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((*DEVICE, "--threshold", 900), "from 0 to 100, not 900"),
        ((*DEVICE, "--threshold", "nan"), "must be a number"),
        ((*DEVICE, "--relative", 90), "from 0 to 1"),
        ((*DEVICE, "--threshold", 80, "--share", 0.5), "give one"),
        ((*DEVICE, "--timeout", 0), "timeout"),
        ((*DEVICE, "--strategy", "magic"), "magic"),
        ((*DEVICE, "--target", "ttxla"), "did you mean 'tt-xla'"),
        ((*DEVICE, "--scores", "absent.json"), "absent.json"),
        ((*DEVICE, "--scores", "malformed.json"), "malformed.json, line 1"),
        ((*DEVICE, "--scores", "gpt2.json"), "scores of another model"),
        ((*DEVICE, "--output", "conftest.py/config.json"), "is not a folder"),
        ((*DEVICE, "--output", ""), "--output is empty"),
        ((*DEVICE, "--output", "caf\udce9.json"), "not valid UTF-8"),
        ((*DEVICE, "--results", "tests"), "is a folder"),
        ((*DEVICE, "--output", "new/"), "new/ names a folder"),
        ((*DEVICE, "--pin", "*.nothing"), "matches no weight"),
        ((*DEVICE, "--pin", "*.mlp.*", "--share", 0.9), "out of reach"),
        ((*DEVICE, "--pattern", "no group"), "needs a group"),
        (("--round", "--target", "bionemo"), "cannot round to nvfp4 for this target"),
        (("--target", "vllm-int4"), "multiple of 128: use int4_g32"),
        (("--target", "vllm-mxfp4", "--shards", 2), "leaves each 16 inputs"),
        (("--test", "tests/absent.py::test_tiny"), "no such test"),
        (("--test", "tests/test_llms.py::test_huge"), "has no test_huge"),
        (("--test", TEST, "--python", "/no/python"), "/no/python"),
        (("--command", "no-such-program {config}"), "no-such-program"),
        (("--corpus", "conftest.py", *SMALL_OPTIONS), "too short"),
    ],
)
def test_bad_input(checkout, arguments, cause):
    checkout.write("malformed.json", '{"a": 1,')
    checkout.write("gpt2.json", json.dumps({"transformer.h.0.mlp.c_fc.weight": 1.0}))
    assert cause in checkout.refusal(*arguments)
    assert checkout.calls == all_folders() == []
    assert checkout.config.read_text() == USERS_CONFIG


def test_several_matching_configs_ask_for_output(checkout):
    checkout.write("third_party/tt_forge_models/other/mixed_precision_configs/Tiny.json", "{}")
    assert "--output" in checkout.refusal("--test", TEST)


def test_an_unknown_model():
    assert "unknown model" in refusal("search", "--model", "no such/model/at all")
