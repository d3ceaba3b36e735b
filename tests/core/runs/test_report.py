"""Any run's report, as Markdown and as HTML."""

import os
import subprocess
from html.parser import HTMLParser
from math import inf, nan
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from mpconsole.core.errors import InputError
from mpconsole.core.runs import control, results
from mpconsole.core.runs.comparison import Curves
from mpconsole.core.runs.exhibits import Bars, Code, Items, Scatter, Section, Table, Verbatim
from mpconsole.core.runs.kind import kind_named
from mpconsole.core.runs.report.page import Page
from mpconsole.core.runs.report.writing import page_text
from mpconsole.core.runs.secrets import Secrets
from support.commands import MPCONSOLE
from support.golden import RUNS, install
from support.quick_search import ended, stand_in_search

OUR_TAGS = {"html", "head", "meta", "title", "style", "body", "header", "h1", "h2", "p", "ul", "li"}
OUR_TAGS |= {"pre", "code", "table", "thead", "tbody", "tr", "th", "td"}
OUR_TAGS |= {"svg", "text", "rect", "path"}
OPENINGS = {
    "unmet": "Not good enough",
    "cancelled": "This run was stopped",
    "interrupted": "This run was stopped",
}


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def report(state, name="report.md"):
    (file,) = results.plan_export(state, "report", name)
    return file.text


def fenced(markdown):
    return [token.content for token in MarkdownIt().parse(markdown) if token.type == "fence"]


def chart_lines(chart):
    blocks = fenced(page_text(Page("title", [], chart, [], str), Path("a.md")))
    return blocks[0].splitlines() if blocks else []


@pytest.mark.parametrize("name", RUNS)
def test_every_stored_run_has_a_report(name, private_home):
    state = control.open_run(install(name, private_home))
    text, page = report(state), Parsed(report(state, "report.html"))
    title, verdict, *_ = text.split("\n\n")
    assert title.startswith(f"# {state.kind.capitalize()}: ")
    assert verdict.startswith(OPENINGS.get(state.status, "")) and verdict.endswith(".")
    places = [text.index(f"\n## {each}\n") for each in ("Settings", "Versions", "To repeat it")]
    assert places == sorted(places)
    assert f"mpconsole {state.toolchain['mpconsole']}" in text
    assert "--long-tokens" not in text  # which those releases did not have
    command = f"cd /project && {results.repeat_command(state)}"
    assert fenced(text)[-1].strip() == command and command in page.text
    assert page.tags <= OUR_TAGS
    chart = kind_named(state.kind).chart(state)
    assert ("svg" in page.tags) == (len(fenced(text)) == 2) == (chart is not None)


def test_the_report_is_the_default_only_where_nothing_else_could_be(private_home):
    unmet, sample, tune = (
        control.open_run(install(name, private_home))
        for name in ("v2-search-unmet", "v2-sample", "v2-tune")
    )
    with pytest.raises(InputError, match="nothing to export but --format report"):
        results.plan_export(unmet)
    with pytest.raises(InputError, match="run 1 has none"):
        results.plan_export(tune, "card")
    assert results.plan_export(sample)[0].path == Path("/project/sample-17.md")
    assert results.plan_export(tune)[0].path.suffix == ".json"
    assert results.plan_export(tune, None, "a.HTML")[0].text.startswith("<!doctype html>")


def test_a_search_writes_the_same_report_and_it_repeats_from_any_folder(tmp_path):
    (work := tmp_path / "it's here").mkdir()
    state = ended(control.start(stand_in_search(work, layers=2, share=0.3)))
    first = results.document(state)
    text, config = Path(first["report"]).read_text(), Path(first["config"]).read_text()
    assert text == report(state)
    assert "\n\nThe search found a config" in text and "- Python: 3." in text

    Path(first["config"]).unlink()
    assert "is gone since run 1 wrote it" in report(state)
    env = os.environ | {"PATH": f"{Path(MPCONSOLE).parent}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["sh", "-c", fenced(text)[-1]], cwd="/", env=env, check=True)
    assert Path(first["config"]).read_text() == config


def test_a_failed_run_gives_its_cause_and_its_log(tmp_path):
    (tmp_path / "crash").touch()
    text = report(ended(control.start(stand_in_search(tmp_path, layers=2))))
    assert text.split("\n\n")[1].startswith("This run failed.")
    assert any("the card is warm" in block for block in fenced(text))


@pytest.mark.parametrize(
    "said", ["<script>x</script> *a* [b](c) | $title", "![a](http://b) ```", "# a &amp; <b>"]
)
def test_text_stays_text_and_secrets_stay_secret(said):
    secret = "hunter_2*9f3c1b"
    text, shown = f"{said} {secret}", f"{said} ***"
    table = Table(text, [text], [[text], [Code(text)]], text)
    section = Section(text, [Items([text, (text, " ", Code(text))]), Verbatim(text)])
    charts = Bars(text, "", [(text, 1)]), Scatter(text, text, [[(1, 2)]], names=[text])
    for chart, places in zip(charts, (2, 3), strict=True):
        page = Page(text, [], chart, [table, section], Secrets(frozenset([secret])).mask)
        rendered = MarkdownIt().enable("table").render(page_text(page, Path("a.md")))
        html = page_text(page, Path("a.html"))
        assert "9f3c1b" not in rendered + html
        assert Parsed(rendered).tags | Parsed(html).tags <= OUR_TAGS
        assert Parsed(rendered).text.count(shown) == 11 + places
        assert Parsed(html).text.count(shown) == 12 + places  # with the window's title


def test_bars_are_to_scale():
    values = [("a", 4), ("bb", 1), ("less", -1), ("none", nan)]
    assert chart_lines(Bars("time", "ms", values)) == [
        "Time (ms)",
        "",
        "a      4  " + "█" * 24,
        "bb     1  " + "█" * 6,
        "less  -1",
    ]
    many = chart_lines(Bars("time", "", [("a", 0)] * 50 + [("last", 1)]))
    assert many[0] == "Time, the 40 largest of 51" and many[-1].startswith("last")
    assert not chart_lines(Bars("time", "ms", []))


def test_points_stand_at_their_values():
    sets = [[(10, 100)], [], [(0, 0), (5, inf)]]
    lines = chart_lines(Scatter("x", "y", sets, names=["best", "none", "rest"], bound=40))
    rows = dict(line.strip().split(" ┤") for line in lines if " ┤" in line)
    assert (rows["100"], rows["40"], rows["0"]) == (" " * 60 + "*", "-" * 61, "x")
    assert lines[-1] == "* best   x rest   --- the goal, 40"

    lines = chart_lines(Curves("x", "y", [[(1, 0.01), (1, 1), (1, 0)]], logarithmic=True))
    assert [line.split()[0] for line in lines if "*" in line] == ["1", "0.01"]
