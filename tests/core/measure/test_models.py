import json

import pytest

from mpconsole.core.errors import InputError
from mpconsole.core.measure import models as source
from mpconsole.core.measure.models import catalog, default_model


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "modèle").mkdir()
    (tmp_path / "modèle" / "config.json").write_text("{}")
    return tmp_path / "modèle"


def test_a_folder_becomes_absolute_and_a_name_stays(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert source.model_source("~/modèle/") == str(folder)
    assert source.model_source("modèle", folder.parent) == str(folder)
    assert source.model_source(" owner/name-1.5B ", folder) == "owner/name-1.5B"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("", "no model is named"),
        ("modèle/config.json", "is a file"),
        (".", "holds no config.json"),
        ("./absent", "neither a folder nor"),
        ("a/b/c", "neither a folder nor"),
    ],
)
def test_what_cannot_be_a_model_is_refused(folder, model, message):
    with pytest.raises(InputError, match=message):
        source.model_source(model, folder.parent)


def test_a_folders_revision_follows_only_the_models_files(folder):
    before = source.local_revision(str(folder))
    (folder / "report.md").write_text("unrelated")
    assert source.local_revision(str(folder)) == before
    (folder / "model.safetensors").write_text("weights")
    assert source.local_revision(str(folder)) != before


@pytest.mark.parametrize("shard", ["../outside.safetensors", "weights.bin"])
def test_an_index_names_only_safetensors_beside_it(folder, shard):
    (folder / source.SHARD_INDEX).write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(InputError, match="not a safetensors file beside it"):
        source.weight_files(folder)


def test_the_catalog_has_presets_then_whole_cached_emulable_models(tmp_path, monkeypatch):
    def cache(name, config, weights=b"12345"):
        repository = tmp_path / f"models--{name.replace('/', '--')}"
        snapshot = repository / "snapshots" / "abc"
        snapshot.mkdir(parents=True)
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("abc")
        (snapshot / "config.json").write_text(config)
        if weights:
            (snapshot / "model.safetensors").write_bytes(weights)

    causal = '{"architectures": ["LlamaForCausalLM"]}'
    monkeypatch.setattr(source, "hub_cache", lambda: tmp_path)
    cache(default_model(), causal)
    cache("lab/whole", causal)
    cache("lab/partial", causal, weights=None)
    cache("lab/images", '{"architectures": ["ViTForImageClassification"]}')
    cache("lab/speech", '{"architectures": ["Wav2Vec2ForCTC"]}')
    cache("lab/corrupt", "{")
    entries = catalog()
    cached = [entry.model for entry in entries if entry.cached]
    assert cached == [default_model(), "lab/images", "lab/whole"]
    assert (entries[0].model, entries[-1].bytes) == (default_model(), 5)
