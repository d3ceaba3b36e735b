import json

import pytest

from mpconsole.core.errors import InputError
from mpconsole.core.measure.outlines import layers_by_name, read_modules
from mpconsole.core.precision.exports.policy_file import as_policy
from mpconsole.core.precision.plan import Plan
from mpconsole.core.precision.policy import Policy
from mpconsole.core.precision.targets import load_target

NAMES = ["stem", "layer.0.attn", "layer.0.attn.query", "layer.0.attn.key", "layer.1.mlp.fc1"]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "modules.txt").write_text(text, encoding)
        return read_modules(tmp_path / "modules.txt")

    return read


def test_names_give_layers_and_roles_but_no_sizes(read):
    inventory = read("\n".join(NAMES))
    assert (inventory.emulable, inventory.sized, inventory.layers) == (False, False, 2)
    assert [(weight.layer, weight.role) for weight in inventory.weights] == [
        (None, "other"),
        (0, "other"),
        (0, "q"),
        (0, "k"),
        (1, "up"),
    ]
    assert inventory.revision != read("\n".join(NAMES[1:])).revision


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("# my port\r\n\r\n" + "  # a note\r\n".join(NAMES), "utf-16"),
        ("".join(f"- {name}\n" for name in NAMES), "utf-8-sig"),
        (repr(NAMES), "utf-8"),
        (json.dumps(NAMES, indent=2), "utf-8"),
    ],
)
def test_a_list_is_read_as_people_write_it(read, text, encoding):
    assert [weight.module for weight in read(text, encoding).weights] == NAMES


def test_a_policys_description_names_the_modules_that_asked_it(read):
    policy = Policy("*=accurate")
    with pytest.raises(InputError, match="no used modules"):
        read(json.dumps(policy.describe()))
    for name in NAMES:
        policy.resolve(name)
    assert {weight.module for weight in read(json.dumps(policy.describe())).weights} == set(NAMES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "names no modules"),
        ("a\nlayer.*.mlp\n", "line 2: .* is a glob"),
        ("a\nb\na\n", "line 3: a is on line 1 too"),
        ("The modules of my port\na\n", "line 1: .* is not a module's name"),
        ('{"default": "bfp_bf8"}', "used"),
    ],
)
def test_a_bad_list_gets_one_line(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_second_stack_counts_on_from_the_first():
    names = ["enc.0.a", "enc.1.a", "dec.0.a", "block2_conv", "classifier.1"]
    assert layers_by_name(names) == [0, 1, 2, 5, None]


def test_ttnn_sets_each_module_alone(read):
    start = Plan.all_high(read("\n".join(NAMES)), load_target("ttnn"))
    assert [group.names for group in start.groups] == [[name] for name in NAMES]
    for name in NAMES:
        policy = as_policy(start.lowering([name]).as_run())
        assert [n for n in NAMES if policy.resolve(n) == start.target.low] == [name]
