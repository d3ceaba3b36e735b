"""Nothing is written over a file that a run reads."""

import errno
import sys
from pathlib import Path

import pytest

from mpconsole.core.autotune.spec import TuneSpec
from mpconsole.core.bench.spec import BenchSpec
from mpconsole.core.errors import InputError
from mpconsole.core.files.writing import append_line, replacing, write_atomically
from mpconsole.core.measure.corpus import corpus_digest
from mpconsole.core.runs import control, results
from mpconsole.core.runs.folder import all_folders
from mpconsole.core.runs.inputs import Input, check_destination, named_inputs
from mpconsole.core.runs.kind import kind_named
from mpconsole.core.runs.user_files import borrow_file, replace_file
from mpconsole.core.search.spec import EvalSpec, SearchSpec
from support.quick_search import ended, stand_in_search


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("setting", ["output", "results"])
@pytest.mark.parametrize(
    "path",
    [
        *("Tiny/config.json", "Tiny/README.md", "scores.json", "device.py", "policy.txt"),
        *("data.json", "soft.json", "hard.json", "linked/config.json", "Tiny/../scores.json"),
        "hub/models--org--Other/snapshots/0a/config.json",
    ],
)
def test_a_search_refuses_to_start(tmp_path, setting, path):
    command = f"{sys.executable} device.py {{config}} --data=data.json"
    spec = stand_in_search(tmp_path, 2, policy="policy.txt", command=command, **{setting: path})
    for name in ("Tiny/README.md", "data.json", "hub/models--org--Other/snapshots/0a/config.json"):
        write_atomically(tmp_path / name, "{}")
    (tmp_path / "policy.txt").write_text("lm_head=accurate")
    (tmp_path / "soft.json").symlink_to("Tiny/config.json")
    (tmp_path / "hard.json").hardlink_to(tmp_path / "Tiny/config.json")
    (tmp_path / "linked").symlink_to("Tiny")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=r"an input|Hugging Face cache"):
        control.start(spec)
    assert (contents(tmp_path), all_folders()) == (before, [])


def test_a_file_that_goes_beside_the_output_counts_too(tmp_path):
    (tmp_path / "mods.txt").write_text("a.0.attn\na.0.mlp\n")
    given = {"modules": "mods.txt", "command": "true", "env_prefix": "VIT", "output": "mods.yaml"}
    with pytest.raises(InputError, match=r"mods.txt: it is an input \(--modules\)"):
        control.start(SearchSpec(workdir=str(tmp_path), **given))


def test_two_outputs_cannot_be_one_file(tmp_path):
    (tmp_path / "r.md").symlink_to("c.json")
    with pytest.raises(InputError, match="written twice"):
        control.start(stand_in_search(tmp_path, 2, output="c.json", results="r.md"))


def test_the_test_may_name_the_config_that_it_reads(tmp_path):
    spec = stand_in_search(tmp_path, 2, command="sh -c 'python device.py c.json'", output="c.json")
    (tmp_path / "c.json").write_text("{}")
    names = {each.path.name for each in kind_named("search").inputs(spec)}
    assert "device.py" in names and "c.json" not in names


@pytest.mark.parametrize(
    ("spec_type", "settings", "expected"),
    [
        (TuneSpec, {"kernel": "k.py:add", "grid": ("m=1", "g.yaml")}, {"k.py", "g.yaml"}),
        (TuneSpec, {"replay": "t.json", "table": "t.json"}, {"t.json"}),
        (TuneSpec, {"command": "python -m k t.json", "start_from": "g.yaml"}, {"k.py", "g.yaml"}),
        (TuneSpec, {"start_from": "t.json", "table": "./t.json"}, set()),
        (BenchSpec, {"config": "g.yaml", "map": "t.json"}, {"g.yaml", "t.json"}),
        (EvalSpec, {"test": "k.py::test_a[1]", "config": "t.json"}, {"k.py", "t.json"}),
        (EvalSpec, {"corpus": "vllm", "target": "g.yaml"}, {"vllm", "g.yaml"}),
        (EvalSpec, {"target": "vllm", "rules": "a=fast;" * 100}, {"vllm.yaml"}),
    ],
)
def test_what_each_kind_reads(tmp_path, spec_type, settings, expected):
    for name in ("k.py", "g.yaml", "t.json", "vllm/a.txt"):
        write_atomically(tmp_path / name, "")
    inputs = named_inputs(spec_type(workdir=str(tmp_path), **settings))
    assert {each.path.name for each in inputs} == expected


def test_a_models_file_is_known_where_its_link_leads_and_a_corpus_takes_no_new_one(tmp_path):
    write_atomically(blob := tmp_path / "blobs/0a1b", "{}")
    (folder := tmp_path / "folder").mkdir()
    (folder / "config.json").symlink_to(blob)
    check_destination(folder / "new.json", [Input(folder, "--model")])
    for path, role in ((blob, "--model"), (folder / "deep/new.md", "--corpus")):
        with pytest.raises(InputError, match="part of"):
            check_destination(path, [Input(folder, role)])


def test_the_working_folder_may_be_the_corpus_or_the_model(tmp_path):
    spec = stand_in_search(tmp_path, 2, save_logs=True)
    digest = corpus_digest(str(tmp_path))
    for path in kind_named("search").destinations(spec):
        write_atomically(path, "a result")
        check_destination(path, [Input(tmp_path, "--corpus"), Input(tmp_path, "--model")])
    assert corpus_digest(str(tmp_path)) == digest


def test_exports_and_later_writes_are_checked_too(tmp_path):
    state = ended(control.start(stand_in_search(tmp_path, 2, share=0.3, output="Tiny/mixed.json")))
    before = contents(tmp_path)
    for name in ("Tiny/config.json", "scores.json", "device.py"):
        path = tmp_path / name
        for trial in (None, 1):
            with pytest.raises(InputError, match="an input"):
                results.plan_export(state, None, path, trial=trial)
        for write in (replace_file, borrow_file):
            with pytest.raises(InputError, match="an input"):
                write(state.folder, path, "")
    with pytest.raises(InputError, match="mpconsole's own"):
        results.plan_export(state, None, state.folder.journal)
    assert contents(tmp_path) == before

    # Its own result, beside the model's files, is not one of them, even once it is edited.
    results.write_export(state, results.plan_export(state))
    control.delete(state)
    append_line(tmp_path / "Tiny/mixed.json", "\n")
    check_destination(tmp_path / "Tiny/mixed.json", [Input(tmp_path / "Tiny", "--model")])


def test_a_full_disk_is_named_by_the_file_that_did_not_fit(tmp_path):
    full = Path("/dev/full")
    for write in (write_atomically, append_line):
        with pytest.raises(OSError) as raised:
            write(full, "text")
        assert (raised.value.errno, raised.value.filename) == (errno.ENOSPC, str(full))
    with pytest.raises(OSError) as raised, replacing(tmp_path / "copy"):
        raise OSError(errno.EDQUOT, "Disk quota exceeded", "the source of the copy")
    assert raised.value.filename == str(tmp_path / "copy")
