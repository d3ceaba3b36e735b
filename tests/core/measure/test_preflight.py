import shutil
import subprocess

import pytest
from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.measure import preflight as checks
from mpconsole.core.measure.preflight import inspect_model, preflight, setup_key
from mpconsole.core.measure.protocol import Setup
from support.tiny_models import save_llama


@pytest.fixture
def setup(tmp_path):
    return Setup(model=str(save_llama(tmp_path / "tiny llama")))


def test_one_subprocess_serves_preflight_and_inspection(setup, tmp_path, monkeypatch):
    inventory = preflight(setup)
    assert (inventory.name, inventory.layers, len(inventory.weights)) == ("tiny llama", 3, 21)
    monkeypatch.delattr(subprocess, "Popen")
    assert preflight(replace(setup, revision=inventory.revision, block_axis="input")) == inventory
    assert inspect_model("tiny llama", workdir=str(tmp_path)) == inventory

    monkeypatch.setattr(checks, "host_bytes", lambda: 1 << 29)
    with pytest.raises(
        InputError, match=r"needs at least 7.. MB of memory to emulate, and has 537 MB"
    ):
        preflight(setup)
    assert preflight(setup, runs_here=False) == inventory


def test_a_short_corpus_is_refused(setup, tmp_path):
    (tmp_path / "short.txt").write_text("Too short.")
    with pytest.raises(InputError, match=r"short\.txt is too short"):
        preflight(replace(setup, corpus=str(tmp_path / "short.txt")))


def test_plain_mistakes_need_no_subprocess(setup, tmp_path, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    with pytest.raises(InputError, match=r"cannot read .*absent\.txt"):
        preflight(replace(setup, corpus=str(tmp_path / "absent.txt")))
    with pytest.raises(InputError, match="cannot score 64 tokens of a window of 32"):
        preflight(replace(setup, window_tokens=32))


def test_the_key_follows_all_that_affects_a_result(setup, tmp_path):
    (tmp_path / "text.txt").write_text("one")
    own = replace(setup, corpus=str(tmp_path / "text.txt"))
    others = [replace(own, seed=1), replace(own, block_axis="input"), replace(own, windows=4)]
    keys = [setup_key(each) for each in (setup, own, *others)]
    assert setup_key(own) == keys[1]
    (tmp_path / "text.txt").write_text("two")
    keys.append(setup_key(own))
    save_llama(setup.model, num_hidden_layers=2)
    keys.append(setup_key(own))
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    ("file", "counts"),
    [
        ("backends/model/scoring.py", True),
        ("backends/formats/blocks.py", True),
        ("configs/formats.yaml", True),
        ("core/autotune/guided.py", False),
    ],
)
def test_the_key_follows_the_source_that_makes_a_result(tmp_path, monkeypatch, file, counts):
    for folder in ("backends", "core", "configs"):
        shutil.copytree(checks.CONFIGS.parent / folder, tmp_path / folder)
    monkeypatch.setattr(checks, "CONFIGS", tmp_path / "configs")
    key = checks.software_key.__wrapped__
    assert key() == checks.software_key()
    (tmp_path / file).write_text((tmp_path / file).read_text().replace("2", "3"))
    assert (key() != checks.software_key()) == counts


def test_results_are_not_reused_once_the_index_chooses_other_tensors(tmp_path):
    index, setup = tmp_path / "model.safetensors.index.json", Setup(model=str(tmp_path))
    keys = set()
    for shard in ("old", "new", "old"):
        index.write_text(f'{{"weight_map": {{"lm_head.weight": "{shard}.safetensors"}}}}')
        keys.add(setup_key(setup))
    assert len(keys) == 2
