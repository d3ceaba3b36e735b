import json
import re
from pathlib import Path

import pytest

from mpconsole.core.precision.targets import load_target
from mpconsole.core.runs import control
from mpconsole.core.search.results import SearchResults
from mpconsole.core.search.spec import SearchSpec
from mpconsole.tui.console.search.pins import pinned_by, toggled
from support.console import console
from support.gguf_files import save_wide
from support.inventories import decoder
from support.quick_search import ended, stand_in_search


@pytest.fixture
def finished(workdir):
    return ended(control.start(stand_in_search(workdir, threshold=85)))


async def finish(driven, run):
    await driven.until(lambda: driven.view.state and driven.view.state.id == run, f"run {run}")
    await driven.shows("✓ done")
    return SearchResults(driven.view.state)


async def test_one_key_gives_a_result_and_rings_the_bell(workdir, monkeypatch):
    async with console(size=(80, 24)) as driven:
        assert "SmolLM2" in await driven.shows("Press s to start")
        rings = []
        monkeypatch.setattr(driven.app, "bell", lambda: rings.append(1))
        driven.view.settings.adopt(stand_in_search(workdir))
        await driven.press("s")
        record = await finish(driven, "1")
        await driven.until(lambda: rings == [1])
        await driven.press("escape")
        text = await driven.shows("same next token")
        assert "MB before" in text or "kB before" in text
        assert "next: e exports it" in text
        await driven.press("6")
        assert f"{record.best.figures['top1_p5']:.2f}  BEST" in await driven.shows("PASS")
        await driven.press("8")
        text = await driven.shows("85.5 ┤╌")
        assert len(re.findall("□+", text)) == len(record.best.point.rungs) + 1  # and the legend's


async def test_settings_are_checked_as_they_are_entered(workdir):
    async with console() as driven:
        await driven.press("t", *"thresh", "enter", *"900", "enter")
        await driven.shows("from 0 to 100, not 900")
        await driven.press("backspace", "%", "enter", "+", "u", "M", *"me/Mine", "enter")
        await driven.press("d", *"pytest", "enter", *"gone.py::test", "enter")
        spec = driven.view.draft()
        assert (spec.threshold, spec.round, spec.model) == (91, True, "me/Mine")
        await driven.press("s")
        await driven.shows("no such test")
        assert control.list_runs() == ([], [])


async def test_the_threshold_keys_make_one_rerun_that_reuses_trials(finished, monkeypatch):
    monkeypatch.setattr("mpconsole.tui.console.search.view._NUDGE_SECONDS", 1000)
    async with console() as driven:
        await driven.press("-", "-")
        await driven.shows("Rerunning to keep TOP1 p5 at 83")
        monkeypatch.setattr("mpconsole.tui.console.search.view._NUDGE_SECONDS", 0.01)
        await driven.press("-")
        record = await finish(driven, "2")
        assert (record.threshold, record.state.parent) == (82, "1")
        await driven.shows("reused")
        await driven.press("<")
        await driven.shows("Run 1 ·")


async def test_a_point_of_the_predicted_curve_is_measured_and_exported(finished):
    async with console() as driven:
        driven.view.plot.focus()
        await driven.press("right", "up", "right")
        picked = driven.view.plot.current.payload
        await driven.shows("Weights · predicted")
        await driven.press("enter", "y")
        record = await finish(driven, "2")
        assert record.plan(record.best.point).lowered_share == pytest.approx(picked.share)
        dtypes = list(json.loads(Path(record.written.config).read_text()).values())
        assert dtypes.count("bfp_bf4") == len(record.plan(record.best.point).lowered)


async def test_weights_pinned_on_the_map_stay_high(finished):
    async with console() as driven:
        driven.view.map.focus()
        await driven.press("a")
        assert driven.view.draft().pin == ("model.layers.*.self_attn.qkv",)
        await driven.press("s")
        record = await finish(driven, "2")
        roles = {weight.role for weight in record.plan(record.best.point).lowered}
        assert roles == {"o", "gate", "up", "down"}


def test_pins_stay_as_short_as_they_can():
    groups = load_target("tt-xla").groups(decoder(12))
    layer = {group.name for group in groups if group.layer == 1}
    assert toggled((), layer, groups) == ("model.layers.1.*",)
    assert toggled(("model.layers.1.*",), layer, groups) == ()
    one = {"model.layers.3.mlp.up_proj.weight"}
    rest = toggled(("*mlp*", "*.o_proj"), one, groups)
    assert pinned_by(rest, groups) == pinned_by(("*mlp*", "*.o_proj"), groups) - one
    assert {"*.o_proj", "model.layers.*.mlp.down_proj.weight"} < set(rest)


async def test_any_trial_opens_its_own_log(finished):
    async with console() as driven:
        driven.view.trials.focus()
        await driven.press("g", "l")
        await driven.shows("[/dev/tenstorrent/0] with 0 lowered")


async def test_it_opens_on_a_running_run_which_cancels_and_resumes(workdir):
    (workdir / "hold").touch()
    control.start(stand_in_search(workdir))
    async with console() as driven:
        await driven.shows("95.00")
        await driven.press("c")
        await driven.shows("Cannot resume: run 1 is running.")
        await driven.press("x")
        await driven.shows("c resumes it")
        (workdir / "hold").unlink()
        await driven.press("c")
        record = await finish(driven, "1")
        assert [row.void for row in record.rows if not row.point.rungs] == [False, False]


async def test_a_failure_shows_its_cause_and_last_lines_and_can_be_edited(workdir):
    (workdir / "crash").touch()
    ended(control.start(stand_in_search(workdir)))
    async with console(size=(160, 48)) as driven:
        text = await driven.shows("✗ failed")
        assert "│ the card is warm" in text
        assert "│ RuntimeError: [bold]the card hung" in text
        assert "$ mpconsole search " in text
        (workdir / "crash").unlink()
        await driven.press("R", "enter", *"./Gone", "enter", "s")
        await driven.shows("unknown model './Gone'")
        await driven.press("enter", *"./Tiny", "enter", "s")
        assert (await finish(driven, "2")).state.parent == "1"


async def test_a_baseline_that_misses_is_searched_again_from_bf16(workdir):
    ended(control.start(stand_in_search(workdir, threshold=96)))
    async with console(size=(80, 24)) as driven:
        await driven.shows("b searches from bf16")
        await driven.press("b")
        record = await finish(driven, "2")
        assert (record.spec.levels, record.threshold) == ("bf16,bfp8,bfp4", 96)
        assert record.best.figures["top1_p5"] >= 96
        await driven.press("8")
        await driven.shows("■ bf16  ◧ bfp8  □ bfp4")
        await driven.press("b")
        await driven.shows("baseline has not missed")


async def test_one_goal_takes_the_place_of_those_that_it_contradicts(workdir):
    async with console() as driven:
        await driven.press("t", *"--fit", "enter", *"200MB", "enter")
        assert driven.view.draft().fit == 200e6
        await driven.press("t", *"--require", "enter", *"pcc>=0.99", "enter")
        await driven.press("t", *"--maximize", "enter", *"tokens_per_second", "enter")
        await driven.press("v", *"LoFi", "enter")
        spec = driven.view.draft()
        assert (spec.fit, spec.require, spec.maximize) == (
            None,
            ("pcc>=0.99",),
            "tokens_per_second",
        )
        assert (spec.levels, spec.target) == ("HiFi4,HiFi2,LoFi", "ttnn")


async def test_any_trial_is_exported_beside_the_winner(finished):
    record = SearchResults(finished)
    winner = Path(record.written.config)
    before = winner.read_text()
    async with console() as driven:
        driven.view.trials.focus()
        await driven.press("g", "E")
        await driven.shows('"default": "bfp_bf8"')
        await driven.press("w")
        await driven.shows("Wrote")
    assert json.loads(winner.with_name("Tiny.trial-1.json").read_text()) == {"default": "bfp_bf8"}
    assert winner.read_text() == before


async def test_a_search_in_llama_cpp_is_shown_in_its_own_words(workdir, llama_cpp_on_path):
    model = save_wide(workdir / "tiny", tie_word_embeddings=True)
    async with console() as driven:
        driven.view.settings.adopt(SearchSpec(model=str(model), windows=4, score_windows=4))
        await driven.press("d", *"llama", "enter", "enter")
        await driven.press("t", *"fit", "enter", *"520kB", "enter", "s")
        await finish(driven, "1")
        text = await driven.shows("llama-cli -m")
        assert "bits a weight" in text
        assert "emulated" not in text
        assert all(name in text for name in ("token_embd", "attn_output", "iq4_xs"))
        driven.view.trials.focus()
        await driven.press("g", "l")
        await driven.shows("tg64")
        # llama-perplexity may lose its summary as it exits, so look for the heading of its table.
        await driven.press("g")
        await driven.shows("KL Divergence")
        await driven.press("escape", "p", "a", *"blk.*.ffn_down=q4_k", "enter")
        text = await driven.shows("of 256, not 288")
        assert text.count("q4_k needs") == 1
