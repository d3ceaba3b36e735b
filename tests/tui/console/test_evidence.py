from pathlib import Path

import pytest
from rich.cells import cell_len

from mpconsole.core.measure.protocol import Checkpoint
from mpconsole.core.runs import control
from mpconsole.core.runs.exhibits import Table
from mpconsole.core.runs.journal import Ended
from mpconsole.core.runs.kind import kind_named
from mpconsole.core.search import facts
from mpconsole.core.search.packing import PackSpec
from mpconsole.core.search.spec import SearchSpec
from mpconsole.tui.console.widgets.exhibits import table_lines
from support.console import console, noted, written_run
from support.quick_search import ended, stand_in_search

DONE = Ended(status="done")
WIDE = Table(
    "By text",
    ("text", *(f"figure {number}" for number in range(5))),
    [
        (name, *(f"{row}{number}.012 (0.010 to 0.014)" for number in range(5)))
        for row, name in enumerate(("code", "[bold]novel\x1b[2J", "日本語の小説" * 8))
    ],
    note="Each has its interval.",
)
LONG = Table("Blame", ("part", "KL"), [(f"part-{n}", str(n)) for n in range(40)], brief=2)


@pytest.mark.parametrize("width", [56, 76, 116, 400])
def test_a_wide_table_loses_no_figure_and_keeps_each_beside_its_name(width):
    lines = [line.plain for line in table_lines(WIDE, width)]
    assert max(map(cell_len, lines)) <= width
    for name, *figures in WIDE.rows:
        for figure in figures:
            assert any(line.startswith(name[:5]) and figure in line for line in lines)
    assert "\x1b" not in "".join(lines)
    assert lines[-1] == WIDE.note


@pytest.mark.parametrize("width", [48, 76])
def test_a_row_that_is_named_last_has_that_name_beside_every_figure(width):
    rows = [
        ("same", "+0.0 %", "-10 and +10 %", "0.1161", "0.1162", "KL on b.txt, which is unpaired"),
        ("same", "+0.1 %", "-11 and +11 %", "65.04", "65.05", "TOP1 mean"),
    ]
    table = Table("Against", ("verdict", "change", "between", "before", "now", "of"), rows)
    lines = [line.plain for line in table_lines(table, width)]
    assert max(map(len, lines)) <= width
    for figure in rows[1][1:-1]:
        assert any(figure in line and "TOP1 mean" in line for line in lines)


async def test_any_tab_shows_its_runs_tables(workdir, monkeypatch):
    written_run(SearchSpec(model="made/Tiny"), DONE)
    async with console(size=(80, 24)) as driven:
        await driven.press("i")
        await driven.shows("Cannot show evidence: run 1 has no tables.")
        monkeypatch.setattr(kind_named("search"), "tables", lambda _: [WIDE, LONG])
        await driven.press("4", "7")
        await driven.shows("i shows the evidence")
        await driven.press("i")
        assert "[bold]novel" in await driven.shows("00.012 (0.010 to 0.014)")
        await driven.shows("below: Blame")
        await driven.press("n")
        assert "Blame" in driven.text().splitlines()[1]
        await driven.press("G")
        await driven.shows("part-39")


async def test_a_searchs_config_is_evaluated_as_it_was_written(workdir):
    search = ended(control.start(stand_in_search(workdir, threshold=85, seed=7)))
    config = kind_named("search").files(search)["config"]
    written = config.read_text()
    async with console(size=(80, 24)) as driven:
        await driven.press("V")
        await driven.shows("s starts this eval of run 1.")
        spec = driven.view.draft()
        assert (spec.path(spec.config), spec.seed, spec.emulated) == (config, 7, True)
        config.write_text("{}")
        await driven.press("V")
        await driven.shows("Cannot evaluate: there is no run yet.")
        await driven.press("1", "V")
        assert Path(driven.view.draft().config).read_text() == written


async def test_a_packed_export_is_evaluated_by_its_checkpoint(workdir):
    (workdir / "packed").mkdir()
    goal = {"relative": 0.9, "require": ("kl<=0.1",), "target": "vllm"}
    written_run(SearchSpec(model="made/Tiny", workdir=str(workdir), corpus="a.txt", **goal), DONE)
    packed = noted(facts.CHECKPOINT, Checkpoint(folder=str(workdir / "packed"), bytes=1))
    written_run(PackSpec(run="1", to="packed", workdir=str(workdir)), packed, DONE)
    async with console("runs", size=(80, 24)) as driven:
        await driven.shows("V evaluates it")
        await driven.press("V")
        spec = driven.view.draft()
    assert (spec.model, spec.checkpoint, spec.config) == ("made/Tiny", "packed", None)
    assert (spec.corpora, spec.require) == (("a.txt",), ("kl<=0.1",))
