import re
import subprocess
import sys

import pytest

from mpconsole.core.measure.blame import Blame, Part, cache_name
from mpconsole.core.precision.plan import Plan, StoredPlan
from mpconsole.core.precision.targets import load_target
from mpconsole.core.runs import control
from mpconsole.core.runs.journal import Advanced, Ended
from mpconsole.core.search import facts
from mpconsole.core.search.scores import ScoreSpec
from mpconsole.core.search.spec import EvalSpec, SearchSpec
from support.console import console, noted, write_records, written_run
from support.inventories import NUMBERED, decoder

SMALL = (80, 24)
DONE = Ended(status="done")
BLAME = Blame(
    measured=1.0,
    windows=8,
    parts=(
        Part(
            members={"model.layers.17.mlp.down_proj.weight": 0.6},
            layer=17,
            format="int4_g128",
            restored=0.58,
            broken="its scales are [bold]8 times too large",
        ),
        Part(
            members={
                "model.layers.3.self_attn.v_proj.weight": 0.15,
                "model.layers.3.self_attn.q_proj.weight": 0.045,
                "model.layers.3.input_layernorm.weight": 0.005,
            },
            layer=3,
            format="int4_g128",
        ),
        Part(members={"model.embed_tokens.weight": 0.1}, format="q6_k"),
        Part(members={"model.layers.3.mlp.up_proj.weight": 0.08}, layer=3, format="int4_g128"),
        Part(members={cache_name(29): 0.02}, layer=29, format="fp8"),
    ),
)


def plan_of(inventory):
    return noted(facts.PLAN, StoredPlan.of(Plan.all_high(inventory, load_target("vllm"))))


def blamed(workdir, blame=BLAME, end=DONE, inventory=None, **settings):
    spec = EvalSpec(model="made/Tiny", rules="*=bfp4", workdir=str(workdir), **settings)
    notes = [noted(facts.BLAME, blame)] if blame else []
    return written_run(spec, plan_of(inventory or decoder(30)), *notes, *filter(None, [end]))


def map_rows(text):
    """Each row's label, with a glyph for each layer. The cells are two wide."""
    return {line[1:16].strip(): line[16:-1:2] for line in text.splitlines() if line[0] == "┃"}


async def test_the_form_takes_a_checkpoint_and_several_corpora(workdir, monkeypatch):
    (workdir / "theirs-awq").mkdir()
    for name in ("code.txt", "novel.txt", "chat.jsonl"):
        (workdir / name).touch()
    async with console(size=SMALL) as driven:
        await driven.press(":", *"sensitivity", "enter", "s")
        await driven.shows("Say what to measure first")
        await driven.press("j", "j", "enter", *"*=bfp4", "enter", "p", "t", "tab", "enter")
        await driven.press("t", *"kl<=0.05, top1_mean>=90", "enter", "j", "j")
        for start in ("co", "n", "ch"):
            await driven.press("enter", *start, "tab", "enter", "j")
        await driven.press("k", "k", "enter", "backspace", "enter")
        spec = driven.view.draft()
        assert (spec.checkpoint, spec.rules) == ("theirs-awq/", None)
        assert spec.require == ("kl<=0.05", "top1_mean>=90")
        assert spec.corpora == ("code.txt", "chat.jsonl")
        await driven.press("S")
        await driven.shows("New eval")
        await driven.press("escape", "w")
        await driven.shows("New score")
        assert driven.app.screen.spec.model == spec.model


async def test_the_pages_go_from_progress_to_the_verdict(workdir):
    folder = blamed(workdir, blame=None, end=Advanced(label="measuring", done=1, total=4))
    async with console("eval", size=SMALL) as driven:
        assert "Log" in await driven.shows("measuring")
        await driven.press("f")
        await driven.shows("Cannot raise culprits: the blame comes at the end of the run.")
        unmet = Ended(status="unmet", reason="KL is 1.0, which misses kl<=0.05")
        write_records(folder, noted(facts.BLAME, BLAME), unmet)
        text = await driven.shows("f raises the culprits")
        assert driven.view.page == "result"
        assert "which misses kl<=0.05" in text.splitlines()[3]


async def test_the_table_lists_parts_and_layers_and_leads_to_the_map(workdir):
    blamed(workdir)
    async with console("eval", size=SMALL) as driven:
        await driven.press("6")
        text = await driven.shows("Blame by part")
        assert re.search(r"1 +17.mlp.down_proj +60.0 % +0.600 +0.580 +✗ broken", text)
        assert re.search(r"2 +3.self_attn.v_proj \+2 +20.0 %", text)
        assert "its scales are [bold]8 times" in text
        await driven.press("b")
        text = await driven.shows("Blame by layer")
        assert re.search(r"2 +3 +28.0 % +0.280 +layers.3.self_attn.v_proj", text)
        assert re.search(r"3 +outside +10.0 %", text)
        await driven.press("j", "enter")
        text = await driven.shows("layers.3.self_attn.v_proj · 15.0 % of the KL (0.150)")
        assert "shares scales with q_proj, input_layernorm; together they have 20.0 %" in text


async def test_the_map_shades_each_weight_and_steps_from_the_worst(workdir):
    blamed(
        workdir,
    )
    async with console("eval", size=SMALL) as driven:
        await driven.press("8")
        text = await driven.shows("✗ broken: its scales are [bold]8 times too large")
        assert "restoring it lowered the KL by 0.580" in text
        rows = map_rows(text)
        assert rows["down"].index("✗") == 17
        labels = ("v", "q", "up", "input_layerno…", "k")
        assert [rows[label][3] for label in labels] == list("█▓▓░·")
        assert (rows["KV cache"].strip(), rows["embed_tokens"].strip()) == ("▒", "█")
        await driven.press("n", "n")
        text = await driven.shows("embed_tokens · 10.0 % of the KL (0.100) · q6_k")
        assert "◆" in map_rows(text)["embed_tokens"]
        await driven.press("N", "up")
        await driven.shows("layers.3.self_attn.k_proj has no part in the KL")


async def test_a_cell_of_experts_names_its_worst(workdir):
    parts = tuple(
        Part(members={f"model.layers.1.mlp.experts.{expert}.up_proj.weight": kl}, layer=1)
        for expert, kl in ((1, 0.3), (0, 0.1))
    )
    blamed(workdir, Blame(measured=0.4, parts=parts), inventory=decoder(2, NUMBERED))
    async with console("eval", size=SMALL) as driven:
        await driven.press("8")
        text = await driven.shows("experts.1.up_proj · 75.0 %")
        assert "the worst of 2 in this cell, which have 100.0 %" in text


async def test_evals_and_scores_open_here_from_the_list_of_runs(workdir):
    blamed(workdir, blame=None)
    ranking = noted(facts.BLAME, Blame(parts=BLAME.parts[3:]))
    written_run(ScoreSpec(model="made/Tiny"), plan_of(decoder(30)), ranking, DONE)
    async with console("runs", size=SMALL) as driven:
        await driven.shows("Run 2 ·")
        await driven.press("enter")
        assert "80.0 %" in await driven.shows("Sensitivity by part")
        await driven.press("f")
        await driven.shows("Cannot raise culprits: a ranking has no culprits.")
        await driven.press("<", "8")
        await driven.shows("Run 1 has no blame.")
        await driven.press("4", "j", "enter")
        assert (driven.app.main.tab, driven.view.state.id) == ("eval", "1")


async def test_the_search_that_raises_the_culprits_waits_in_its_settings(workdir, monkeypatch):
    offers = [None, SearchSpec(model="made/Tiny", pin=("*.17.mlp.down_proj",))]
    monkeypatch.setattr("mpconsole.core.search.culprits.raising_search", lambda _: offers.pop(0))
    blamed(workdir)
    async with console("eval", size=SMALL) as driven:
        await driven.press("f")
        await driven.shows("No search of ours can raise the culprits of run 1.")
        await driven.press("f")
        text = await driven.shows("s starts this search")
        assert "*.17.mlp.down_proj" in text
        assert (driven.app.main.tab, len(control.list_runs()[0])) == ("search", 1)


async def test_several_evals_go_side_by_side(workdir):
    for seed in (1, 2, 3):
        blamed(workdir, seed=seed)
    async with console("eval", size=SMALL) as driven:
        for heading in ("compare run 3 with", "compare runs 2, 3 with"):
            await driven.press("C")
            await driven.shows(heading)
            await driven.press("enter")
            await driven.shows("Compare")
        await driven.until(lambda: re.search(r"--seed +1 +2 +3", driven.text()))
        await driven.press("escape")
        assert driven.app.screen is driven.app.main


@pytest.mark.parametrize("word", ["eval", "blame"])
async def test_the_palette_finds_it_from_another_tab(word, workdir):
    async with console("runs") as driven:
        await driven.press(":", *word, "enter")
        assert driven.app.main.tab == "eval"


def test_it_needs_no_numpy():
    modules = "mpconsole.tui.console.eval.view, mpconsole.core.search.culprits"
    code = f"import sys, {modules}; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
