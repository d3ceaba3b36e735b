import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file

from mpconsole.backends.model import checkpoint
from mpconsole.core.errors import InputError
from support.rounding import TinyRounding


def loaded(folder):
    architecture = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    network, loading = getattr(transformers, architecture).from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(loading.values())
    return network.state_dict()


def on_disk(folder):
    tensors = [item for path in folder.glob("*.safetensors") for item in load_file(path).items()]
    return sorted((key, tensor.shape, str(tensor.dtype)) for key, tensor in tensors)


def assert_holds(tiny, folder, lowered):
    original, written = loaded(tiny.source), loaded(folder)
    assert written.keys() == original.keys()
    for name, tensor in original.items():
        expected = tiny.rounded(name).to(tensor.dtype) if name in lowered else tensor
        assert torch.equal(written[name], expected), name
        assert torch.equal(written[name], tensor) == (name not in lowered)


def stamps(folder):
    return {path.name: path.stat().st_ino for path in folder.glob("[!.]*")}


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral", "gpt_oss", "bert", "esm"])
def test_transformers_loads_it_with_just_the_lowered_weights_changed(tmp_path, architecture):
    tiny, folder = TinyRounding(tmp_path, architecture), tmp_path / "with space" / "é"
    lowered = tiny.names[-4:]
    tiny.round(lowered)
    assert tiny.write(lowered, folder).folder == str(folder)
    assert_holds(tiny, folder, lowered)
    assert on_disk(folder) == on_disk(tiny.source)
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (folder, tiny.source))
    assert ours.encode("LAG") == theirs.encode("LAG")


@pytest.fixture
def tiny(tmp_path):
    tiny = TinyRounding(tmp_path)
    tiny.first, tiny.last = tiny.names[0], tiny.names[-1]
    tiny.round((tiny.first, tiny.last))
    return tiny


def test_only_the_shard_that_changes_is_rewritten(tiny, tmp_path):
    folder = tmp_path / "out"
    tiny.write([tiny.first], folder)
    (folder / "notes.txt").write_text("mine")
    before = stamps(folder)
    tiny.write([tiny.first, tiny.last], folder)
    shard, index = sorted(name for name, _ in stamps(folder).items() - before.items())
    assert (shard[:14], index) == ("model-layer002", "model.safetensors.index.json")
    assert len(stamps(folder)) == len(before)
    assert_holds(tiny, folder, {tiny.first, tiny.last})


def test_a_crash_leaves_the_last_checkpoint_whole_and_is_tidied_later(tiny, tmp_path, monkeypatch):
    folder = tmp_path / "out"
    tiny.write([], folder)
    before = sorted(folder.iterdir())
    write = checkpoint.write_shard

    def die_in_the_last_shard(path, tensors):
        if "layer002" in path.name:
            path.with_suffix(".0a1b2c3d.tmp").write_bytes(b"half")
            raise KeyboardInterrupt
        return write(path, tensors)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "write_shard", die_in_the_last_shard)
        tiny.write([tiny.first, tiny.last], folder)
    assert_holds(tiny, folder, set())
    tiny.write([], folder)
    assert sorted(folder.iterdir()) == before


def test_a_cut_shard_is_written_again(tiny, tmp_path):
    tiny.write([tiny.first], tmp_path / "out")
    (shard,) = (tmp_path / "out").glob("model-layer000-*")
    shard.write_bytes(shard.read_bytes()[:-10])
    tiny.write([tiny.first], tmp_path / "out")
    assert_holds(tiny, tmp_path / "out", {tiny.first})


def test_refusals_change_nothing(tiny, tmp_path, monkeypatch):
    theirs = tmp_path / "theirs"
    theirs.mkdir()
    (theirs / "config.json").write_text("{}")
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(InputError, match="did not write"):
        tiny.write([], theirs)
    with pytest.raises(InputError, match="is the model itself"):
        tiny.write([], tiny.source)
    with pytest.raises(InputError, match="not a folder"):
        tiny.write([], theirs / "config.json")
    with pytest.raises(InputError, match="unknown weight"):
        tiny.write(["nothing"], tmp_path / "out")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    with pytest.raises(InputError, match="the checkpoint needs"):
        tiny.write([], tmp_path / "out")
    assert sorted(tmp_path.rglob("*")) == before
