"""What a release promises: its API stays, and its manual holds together."""

import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
API = re.findall(r"^\| `(mpconsole\S+)` \|(.*?)\|", (ROOT / "docs/python-api.md").read_text(), re.M)


@pytest.mark.parametrize(("module", "names"), API, ids=[module for module, _ in API])
def test_the_public_names_are_the_documented_ones(module, names):
    assert set(importlib.import_module(module).__all__) == set(re.findall(r"`(\w+)`", names))


def test_the_architecture_page_maps_every_package():
    page = (ROOT / "docs/architecture.md").read_text()
    modules = (
        path for top in ("tui", "core", "backends") for path in ROOT.glob(f"{top}/*/**/*.py")
    )
    packages = {f"`{path.parent.relative_to(ROOT)}/`" for path in modules}
    assert {package for package in packages if package not in page} == set()


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda path: path.name
)
def test_every_link_in_the_manual_leads_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        text = (page.parent / path if path else page).read_text()
        headings = (re.sub(r"[^\w -]", "", line) for line in re.findall(r"^#+ (.*)", text, re.M))
        assert anchor in ("", *(heading.lower().replace(" ", "-") for heading in headings))
