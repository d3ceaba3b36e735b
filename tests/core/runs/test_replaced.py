"""The user is told when a file of theirs is replaced, and its old content outlives the run."""

from pathlib import Path

import pytest

from mpconsole.core.files.writing import ExportFile
from mpconsole.core.runs import control, results
from mpconsole.core.runs.folder import new_folder
from mpconsole.core.runs.replaced import replaced_notices, replacements, rescue_copies
from mpconsole.core.runs.user_files import borrow_file, replace_file, settle_files, write_files
from support.commands import mpconsole
from support.quick_search import ended, stand_in_search


def named_copy(notice):
    return Path(notice.split()[-1])


@pytest.fixture
def theirs(tmp_path):
    (tmp_path / "c.json").write_text("mine")
    return tmp_path / "c.json"


def a_run():
    folder = new_folder()
    folder.spec.touch()
    return folder


def test_a_search_says_so_and_delete_keeps_the_old_files(tmp_path, theirs):
    (tmp_path / "r.md").write_text("my notes")
    spec = stand_in_search(tmp_path, 2, share=0.3, output="c.json", results="r.md")
    state = ended(control.start(spec))
    notices = [each for each in results.document(state)["warnings"] if "was replaced" in each]
    assert {named_copy(each).read_text() for each in notices} == {"mine", "my notes"}

    theirs.write_text("edited")
    (notice,) = results.write_export(state, results.plan_export(state))
    assert named_copy(notice).read_text() == "edited"

    _, *kept = mpconsole("delete", "last").stderr.splitlines()
    assert not state.folder.path.exists()
    assert {named_copy(line).read_text() for line in kept} == {"mine", "my notes", "edited"}


def test_a_result_is_the_users_once_its_run_is_gone(tmp_path):
    first, second, path = a_run(), a_run(), tmp_path / "c.json"
    assert replace_file(first, path, "1") == replace_file(second, path, "2") == []
    second.spec.unlink()
    (notice,) = replace_file(first, path, "3")
    assert named_copy(notice).read_text() == "2"


def test_many_files_of_one_folder_share_a_warning(tmp_path, theirs):
    folder, logs = a_run(), [tmp_path / f"logs/{number}.log" for number in range(9)]
    logs[0].parent.mkdir()
    for path in (theirs, *logs):
        path.write_text(path.name)
        replace_file(folder, path, "ours")
    one, many = replaced_notices(folder)
    assert named_copy(one).read_text() == "c.json"
    assert many.startswith(f"9 of your files in {tmp_path / 'logs'} were replaced")
    assert all((named_copy(many) / log.name).read_text() == log.name for log in logs)


def test_a_file_that_was_given_back_was_not_replaced(theirs):
    folder = a_run()
    borrow_file(folder, theirs, "a trial's")
    settle_files(folder, keep=False)
    assert (theirs.read_text(), replacements(folder), rescue_copies(folder)) == ("mine", {}, [])


def test_an_original_is_kept_when_the_user_edits_a_trials_config(theirs):
    folder = a_run()
    borrow_file(folder, theirs, "a trial's")
    theirs.write_text("edited")
    settle_files(folder, keep=False)
    assert theirs.read_text() == "edited"
    assert [copy.read_text() for copy in rescue_copies(folder)] == ["mine"]


def test_a_command_that_is_no_run_keeps_a_copy_too(theirs):
    (notice,) = write_files([ExportFile(theirs, "ours")])
    assert (theirs.read_text(), named_copy(notice).read_text()) == ("ours", "mine")
    assert write_files([ExportFile(theirs, "ours")]) == []


def test_convert_never_writes_over_its_source(tmp_path):
    (tmp_path / "p.txt").write_text(text := "# why\n*=fast\n")
    (tmp_path / "link.txt").symlink_to("p.txt")
    mpconsole("policy", "convert", "p.txt", "--to", "link.txt", cwd=tmp_path, code=2)
    assert (tmp_path / "p.txt").read_text() == text
