"""What a release promises: its API stays, and what it stored still opens."""

import importlib
import json
import re
import shutil
from pathlib import Path

import pytest

from mpconsole.core.runs import control, results
from mpconsole.core.runs.kind import kind_named, read_spec
from support.commands import document

ROOT = Path(__file__).parent.parent
GOLDEN_RUNS = sorted((ROOT / "tests/golden/runs").iterdir())
API = re.findall(r"^\| `(mpconsole\S+)` \|(.*?)\|", (ROOT / "docs/python-api.md").read_text(), re.M)


@pytest.mark.parametrize(("module", "names"), API, ids=[module for module, _ in API])
def test_the_public_names_are_the_documented_ones(module, names):
    assert set(importlib.import_module(module).__all__) == set(re.findall(r"`(\w+)`", names))


@pytest.mark.parametrize("golden", GOLDEN_RUNS, ids=lambda path: path.name)
def test_a_stored_run_opens_whole(golden, private_home, tmp_path):
    """These folders were written by a release: add new ones, and never remake them."""
    expected = json.loads((golden / "expected.json").read_text())
    run = expected["document"]["run"]
    shutil.copytree(golden, private_home / "runs" / run)

    shown = document("show", run)
    assert {field: shown[field] for field in expected["document"]} == expected["document"]

    state = control.open_run(run)
    assert read_spec(golden / "spec.yaml") == state.spec(kind_named(state.kind).spec_type)
    export = expected["export"]
    file, *_ = results.plan_export(state, export["format"], tmp_path / export["name"])
    assert file.text == export["text"]


def test_the_architecture_page_maps_every_package():
    page = (ROOT / "docs/architecture.md").read_text()
    modules = (
        path for top in ("tui", "core", "backends") for path in ROOT.glob(f"{top}/*/**/*.py")
    )
    packages = {f"`{path.parent.relative_to(ROOT)}/`" for path in modules}
    assert {package for package in packages if package not in page} == set()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name
)
def test_every_link_in_the_manual_leads_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        text = (page.parent / path if path else page).read_text()
        headings = (re.sub(r"[^\w -]", "", line) for line in re.findall(r"^#+ (.*)", text, re.M))
        assert anchor in ("", *(heading.lower().replace(" ", "-") for heading in headings))
