"""An export of a rounded search comes with the weights that were measured, or is refused."""

import shutil
from pathlib import Path

import pytest

from mpconsole.core.errors import InputError
from mpconsole.core.runs import control, results
from mpconsole.core.search.results import SearchResults
from mpconsole.core.search.spec import SearchSpec
from support import tiny_models
from support.quick_search import ended


def weights(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.safetensors")}


def export(state, to="", format=None, **options):
    files = results.plan_export(state, format, to, **options)
    results.write_export(state, files)
    return files[0]


def test_two_searches_with_one_checkpoint_folder(tmp_path):
    model, shared = tiny_models.save_llama(tmp_path / "model"), tmp_path / "shared"
    sizes = {"windows": 2, "score_windows": 2, "window_tokens": 32, "scored_tokens": 8}
    given = {"model": str(model), "round": True, "effort": "quick", "checkpoint": "shared"}
    spec = SearchSpec(workdir=str(tmp_path), share=0.8, output="a.json", **given, **sizes)
    first = control.start(spec)
    second = control.rerun(first, {"share": 0.2, "output": "b.json"})
    with pytest.raises(InputError, match=r"writes at its end|nothing to export"):
        export(second, tmp_path / "early.json")
    assert (ended(first).status, ended(second).status) == ("done", "done")
    assert f'"waiting for {shared}' in second.folder.journal.read_text()

    latest = export(second, tmp_path / "two/c.json").checkpoint.path
    earlier = export(first, tmp_path / "one/c.json").checkpoint.path
    assert earlier == tmp_path / "one/c-checkpoint"
    kept = results.document(first)["checkpoint"]
    assert weights(latest) == weights(shared) != weights(earlier) == weights(kept)
    assert kept in export(first, tmp_path / "r.md", "report").text

    best = SearchResults(first).best.row.number
    of_trial = export(first, tmp_path / "trial.json", trial=best).checkpoint.path
    assert weights(of_trial) == weights(earlier)
    with pytest.raises(InputError, match="checkpoint of its own"):
        export(first, tmp_path / "other.json", trial=1)
    with pytest.raises(InputError, match="part of the checkpoint"):
        export(second, shared / "config.json")

    export(first)
    assert weights(shared) == weights(earlier)
    shutil.rmtree(second.folder.outputs)  # as for a model too large to keep a copy of
    with pytest.raises(InputError, match="no longer holds"):
        export(second, tmp_path / "late.json", force=True)
    assert not (tmp_path / "late.json").exists()
