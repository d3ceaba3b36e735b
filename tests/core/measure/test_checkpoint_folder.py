"""What becomes of the user's files in a checkpoint's folder when it is written again."""

import fcntl
import json
import shutil
from functools import partial

import pytest

from mpconsole.core.files.documents import read_json
from mpconsole.core.measure.checkpoint_folder import (
    CheckpointFolder,
    add_card,
    copy_checkpoint,
    rewriting,
    weights_digest,
)
from mpconsole.core.measure.models import SHARD_INDEX
from mpconsole.core.measure.preflight import CHECKPOINT_MARKER

FILES = {"README.md": "upstream", "config.json": '{"rope": 1}', "sub/pool.json": "{}"}


def packed_as(scheme, file):
    return json.dumps(read_json(file) | {"scheme": scheme})


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture
def write(tmp_path, folder):
    """Of a model with these files. Its one shard holds the name of its weights."""

    def write(weights, files=FILES):
        shard = f"model-{weights}.safetensors"
        with rewriting(folder, {shard, SHARD_INDEX, *files}) as ours:
            ours.put_shard(shard, lambda path: path.write_text(weights))
            for name, text in files.items():
                (source := tmp_path / "source").write_text(text)
                adapt = partial(packed_as, weights) if name == "config.json" else None
                ours.put_file(name, source, adapt)
            ours.put_index(json.dumps({"weight_map": {"w": shard}}))
        return ours.notes

    assert write("a") == []
    return write


def digest(weights):
    return weights_digest({f"model-{weights}.safetensors"})


def set_aside(folder):
    return sorted(path.read_text() for path in folder.glob(".replaced/*/*"))


def test_edits_and_added_files_stay(folder, write):
    (folder / "README.md").write_text("my card")
    (folder / "serve.sh").write_text("my script")
    for weights in "bc":
        assert write(weights) == [f"{folder / 'README.md'} is kept as you edited it"]
    assert (folder / "README.md").read_text() == "my card"
    assert (folder / "serve.sh").read_text() == "my script"
    assert [path.name for path in folder.glob("*.safetensors")] == ["model-c.safetensors"]


def test_an_edited_config_keeps_its_edits_and_follows_the_weights(folder, write):
    (folder / "config.json").write_text('{"rope": 4, "scheme": "a"}')
    for weights in "bc":
        write(weights)
        assert read_json(folder / "config.json") == {"rope": 4, "scheme": weights}
    (folder / "config.json").write_text("{broken")
    write("d")
    assert read_json(folder / "config.json") == {"rope": 1, "scheme": "d"}
    assert "{broken" in set_aside(folder)


def test_edits_that_were_for_another_model_are_set_aside(folder, write):
    (folder / "README.md").write_text("my card")
    (folder / "config.json").write_text('{"rope": 4}')
    (folder / "notes.md").write_text("my notes")
    notes = write("b", {"config.json": '{"rope": 2}', "notes.md": "the model's notes"})
    assert read_json(folder / "config.json")["rope"] == 2
    assert not (folder / "README.md").exists() and not (folder / "sub/pool.json").exists()
    assert set_aside(folder) == ["my card", "my notes", '{"rope": 4}']
    assert len(notes) == 3


def test_weights_of_the_users_are_neither_loaded_nor_lost(folder, write):
    assert CheckpointFolder(folder).holds(digest("a"))
    (folder / "model-a.safetensors").write_text("patched")
    assert not CheckpointFolder(folder).holds(digest("a"))
    (folder / "model.safetensors").write_text("merged")
    write("a")
    assert CheckpointFolder(folder).holds(digest("a"))
    assert set_aside(folder) == ["merged", "patched"]


def test_no_link_is_written_through(tmp_path, folder, write):
    shared = (folder / "config.json").rename(tmp_path / "shared.json")
    (folder / "config.json").symlink_to(shared)
    write("b")
    assert (read_json(shared)["scheme"], read_json(folder / "config.json")["scheme"]) == ("a", "b")


def test_a_marker_of_names_alone_loses_nothing(folder, write):
    marker = folder / CHECKPOINT_MARKER
    marker.write_text("".join(f"{line.split()[0]}\n" for line in marker.read_text().splitlines()))
    (folder / "README.md").write_text("my card")
    assert CheckpointFolder(folder).holds(digest("a"))
    write("b")
    assert "my card" in set_aside(folder) and not (folder / "model-a.safetensors").exists()


def test_a_copy_of_the_folder_is_not_taken_for_edited(tmp_path, folder, write):
    moved = folder.rename(tmp_path / "moved")
    shutil.copytree(moved, folder, copy_function=shutil.copyfile)
    assert write("b") == []


def test_an_exported_copy_outlives_its_source_and_keeps_its_own_edits(tmp_path, folder, write):
    deployed = tmp_path / "deployed"
    copy_checkpoint(folder, deployed, digest("a"))
    (deployed / "README.md").write_text("my card")
    write("b")
    assert CheckpointFolder(deployed).holds(digest("a"))
    copy_checkpoint(folder, deployed, digest("b"))
    assert CheckpointFolder(deployed).holds(digest("b"))
    assert (deployed / "README.md").read_text() == "my card"
    assert (deployed / "sub/pool.json").exists()


def test_a_card_lasts_as_long_as_its_weights(folder, write):
    card, files = folder / "README.md", {"config.json": "{}"}
    write("a", files)
    assert add_card(folder, "of a", digest("a")) == []
    assert (write("a", files), card.read_text()) == ([], "of a")
    assert write("b", files) == [] and not card.exists()
    assert "gets no card" in add_card(folder, "of a", digest("a"))[0] and not card.exists()


def test_a_card_of_the_users_is_never_lost(folder, write):
    card, files = folder / "README.md", {"config.json": "{}"}
    write("a", files)
    card.write_text("from scratch")
    assert "was replaced" in add_card(folder, "of a", digest("a"))[0]
    card.write_text("edited")
    write("a", files)
    assert add_card(folder, "of a, again", digest("a")) == [f"{card} is kept as you edited it"]
    assert card.read_text() == "edited"
    write("b", files)
    assert add_card(folder, "of b", digest("b")) == []
    assert (card.read_text(), set_aside(folder)) == ("of b", ["edited", "from scratch"])


def test_the_folder_is_locked_while_it_is_written(folder):
    with (
        rewriting(folder, set()),
        next(folder.glob("*.lock")).open() as lock,
        pytest.raises(BlockingIOError),
    ):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
