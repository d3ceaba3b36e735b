"""`--round --test`, with a test that knows nothing of us."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mpconsole.core.errors import InputError
from mpconsole.core.measure.trial_checkpoint import Load, Loading
from mpconsole.core.runs import control
from support import tiny_models
from support.checkout import SMALL_OPTIONS
from support.commands import document

HUB_TEST = Path(tiny_models.__file__).with_name("by_name.py")
SEARCH = ("search", "--model", "acme/Tiny", *SMALL_OPTIONS, "--share", 1, "--metric", "mean")
SEARCH += ("--test", "test_hub.py", "--output", "config.json", "--figure", r"nats=divergence (\S+)")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hugging Face cache that holds acme/Tiny, and a folder with the test."""
    repository = tmp_path / "hub" / "models--acme--Tiny"
    tiny_models.save_llama(repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    (tmp_path / "work").mkdir()
    shutil.copy(HUB_TEST, tmp_path / "work" / "test_hub.py")
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return repository


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def divergence(**env):
    """From the test as its owner runs it."""
    command = [sys.executable, "-m", "pytest", "-s", "test_hub.py"]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=True)
    return float(done.stdout.partition("divergence ")[2].split()[0])


def test_an_unmodified_test_gets_the_gain_against_the_originals_reference(hub):
    cached = contents(hub)
    run = document(*SEARCH, "--round")
    assert [job.label for job in control.open_run(run["run"]).jobs.values()].count("decoy") == 1
    assert contents(hub) == cached
    assert f'from_pretrained("{run["checkpoint"]}")' in Path(run["report"]).read_text()

    reference = Path("Tiny.refpt").read_bytes()
    Path("Tiny.refpt").unlink()
    assert run["figures"]["nats"] < 0.7 * divergence()
    assert Path("Tiny.refpt").read_bytes() == reference
    assert divergence(ASK_FOR=run["checkpoint"]) == run["figures"]["nats"]


def test_a_test_that_compares_our_weights_with_themselves_is_refused(hub):
    run = document(*SEARCH, "--round", "--env", "OWN_REFERENCE=1", code=1)
    assert "makes its reference from the weights that it loads" in run["reason"]
    assert not Path("config.json").exists()


def test_only_the_sites_that_are_named_get_our_folder(tmp_path):
    """With a stand-in for the hub's library, and a sitecustomize of the user's own."""
    theirs, ours = tmp_path / "theirs", tmp_path / "ours"
    (theirs / "huggingface_hub").mkdir(parents=True)
    ours.mkdir()
    (theirs / "sitecustomize.py").write_text("print('theirs')")
    download = "def snapshot_download(repo_id, **_): return 'cache'"
    (theirs / "huggingface_hub" / "_snapshot_download.py").write_text(download)
    program = """from huggingface_hub._snapshot_download import snapshot_download as get
print(get('Acme/tiny', allow_patterns=['*.safetensors']))
print(get('acme/Tiny'))
print(get('acme/Tiny', allow_patterns=['tokenizer.json']), get('acme/Other'))"""

    def printed(sites):
        for name, content in Loading({}, "acme/Tiny", Path("/rounded"), sites).inputs.items():
            (ours / name).parent.mkdir(exist_ok=True)
            (ours / name).write_bytes(content)
        env = {"PYTHONPATH": f"{ours}:{theirs}"}
        command = [sys.executable, "-c", program]
        return subprocess.run(command, env=env, capture_output=True, text=True).stdout.split()

    (theirs / "huggingface_hub" / "__init__.py").touch()
    assert printed(None) == ["theirs", "/rounded", "/rounded", "cache", "cache"]
    second = json.loads((ours / "loads.jsonl").read_text().splitlines()[1])["site"]
    assert printed([second]) == ["theirs", "cache", "/rounded", "cache", "cache"]


@pytest.mark.parametrize(
    ("loads", "cause"),
    [
        ([], "calls neither from_pretrained"),
        ([Load("mirror/Tiny", "a", False, False)], "asks for mirror/Tiny"),
        ([Load("acme/Tiny", "moved", True, False)], "changed since the search began"),
    ],
)
def test_a_trial_without_proof_stops_the_search(loads, cause):
    with pytest.raises(InputError, match=cause):
        Loading({}, "acme/Tiny", Path("/rounded"), ["a"]).check(loads)


def test_a_config_alone_is_no_proof():
    with pytest.raises(InputError, match="calls neither"):
        Loading({}, "acme/Tiny", Path("/rounded")).check(
            [Load("acme/Tiny", "a", True, True, False)]
        )


FETCHING = """
import json, pathlib
from huggingface_hub import HfApi, hf_hub_download, snapshot_download, try_to_load_from_cache

def by_its_index():  # as vLLM does
    index = HfApi().hf_hub_download("acme/Tiny", "model.safetensors.index.json")
    shards = list(set(json.load(open(index))["weight_map"].values()))
    folder = HfApi().snapshot_download("acme/Tiny", allow_patterns=shards)
    return list(pathlib.Path(folder).glob("*.safetensors"))

NAMES = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
found = {
    "index": by_its_index(),
    "snapshot": [f'{snapshot_download("acme/Tiny", allow_patterns=NAMES)}/{n}' for n in NAMES],
    "files": [hf_hub_download("acme/Tiny", name) for name in NAMES],
    "configs": [
        hf_hub_download(repo_id="acme/Tiny", filename="config.json"),
        try_to_load_from_cache("acme/Tiny", "config.json"),
        snapshot_download("acme/Tiny", allow_patterns=["*.json"]) + "/config.json",
    ],
}
print(json.dumps(found, default=str))
"""


def save_shards(folder, shards, **config):
    folder.mkdir(parents=True)
    for name, tensors in shards.items():
        save_file({key: np.full(3, value) for key, value in tensors.items()}, folder / name)
    places = {key: name for name, tensors in shards.items() for key in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))


def test_each_way_to_fetch_shards_and_a_config_gets_ours(tmp_path):
    repository, ours = tmp_path / "hub/models--acme--Tiny", tmp_path / "trial/Tiny"
    original = {
        "model-00001-of-00002.safetensors": {"norm.weight": 0, "up.weight": 0},
        "model-00002-of-00002.safetensors": {"o.weight": 0, "experts.down_proj": 0},
    }
    first = {"norm.weight": 1, "up.weight_packed": 2, "up.weight_scale": 3}
    second = {"o.weight": 4, "o.weight_scale": 5, "experts.0.down_proj.weight_packed": 6}
    save_shards(repository / "snapshots" / ("a" * 40), original)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    save_shards(ours, {"model-base-f00.safetensors": first | second}, quantization_config={"a": 1})
    cached = contents(repository)

    def fetched(loading):
        for name, content in loading.inputs.items():
            (tmp_path / "job" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "job" / name).write_bytes(content)
        env = {"PYTHONPATH": str(tmp_path / "job"), "HF_HUB_CACHE": str(tmp_path / "hub")}
        command = [sys.executable, "-c", FETCHING]
        return json.loads(subprocess.check_output(command, env=env | {"HF_HUB_OFFLINE": "1"}))

    def values(files):
        return [{key: tensor[0] for key, tensor in load_file(file).items()} for file in files]

    found = fetched(Loading({}, "acme/Tiny", ours))
    assert values(found["index"]) == [first | second]
    assert values(found["snapshot"]) == values(found["files"]) == [first, second]
    assert set(found["configs"]) == {str(ours / "config.json")}
    assert contents(repository) == cached

    elsewhere = fetched(Loading({}, "acme/Tiny", ours, ["another site"]))
    assert all(Path(file).is_relative_to(repository) for f in elsewhere.values() for file in f)
