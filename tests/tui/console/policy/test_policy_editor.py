import json
from contextlib import asynccontextmanager

import pytest

from mpconsole.core.policies import Policy, load_policy
from mpconsole.core.search.spec import SearchSpec
from mpconsole.tui.console.policy import editor
from support.console import console
from support.inventories import decoder
from support.tiny_models import save_llama, save_text


@pytest.fixture
def no_real_model(monkeypatch):
    monkeypatch.setattr(editor, "inspect_model", lambda *_: decoder(2))


@asynccontextmanager
async def editing(policy="", size=(160, 48), model="made/Tiny-Decoder", **settings):
    spec = SearchSpec(model=model, target="ttnn", policy=policy, **settings)
    async with console("runs", size=size) as c:
        c.editor, c.answers = editor.PolicyEditor(spec, c.app.main.active_runs), []
        await c.app.push_screen(c.editor, c.answers.append)
        await c.shows("not measured")
        yield c


def globs(c):
    return [rule.glob for rule in c.editor.draft.policy.rules]


@pytest.mark.parametrize("size", [(80, 24), (160, 48)])
async def test_a_rule_is_checked_and_tried_as_it_is_typed(no_real_model, size):
    async with editing(size=size) as c:
        await c.press("a")
        await c.type("*p*=fast:w=b")
        await c.shows("unknown dtype 'b'")
        await c.press("enter")
        assert globs(c) == []
        await c.type("fp4")
        await c.until(lambda: c.editor.outcomes.rows[0].plan.lowered_share == 1)
        await c.press("enter")
        await c.shows("47.1% less than all bfp8")
        await c.press("s")
        assert c.answers == ["*p*=LoFi:w=bfp4"]


async def test_rules_move_go_and_come_back(no_real_model):
    async with editing("*.mlp.*=fast;*.up_proj=accurate;vision.*=fast") as c:
        assert "rule 3 (vision.*) matches nothing" in await c.shows("is shadowed by rule 1")
        await c.press("j", "K")
        assert globs(c) == ["*.up_proj", "*.mlp.*", "vision.*"]
        assert [row.modules for row in c.editor.rules.rows] == [2, 4, 0, 8]
        assert "shadowed" not in c.text()
        await c.press("J", "d")
        assert globs(c) == ["*.mlp.*", "vision.*"]
        await c.press("u", "G", "d")
        assert len(globs(c)) == 3


async def test_a_module_starts_a_rule_and_its_group_is_explained(no_real_model):
    async with editing() as c:
        await c.press("tab", "tab", "enter")
        await c.shows("new rule 1")
        await c.press("backspace", "4", "enter")
        assert globs(c) == ["model.layers.0.self_attn.q_proj"]
        assert "runs each group at the highest" in await c.shows("(forced)")


async def test_comparing_counts_the_modules_that_differ(no_real_model):
    async with editing("bfp8") as c:
        await c.press("c", *"mlp-bfp4", "enter")
        await c.shows("6 differ")
        assert [round(row.plan.saving, 3) for row in c.editor.outcomes.rows] == [0, 0.282]
        await c.press("c")
        assert "differ" not in c.text()


async def test_saving_asks_before_it_replaces_and_leaving_before_it_drops(
    no_real_model, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.json").write_text("theirs")
    async with editing("mlp-bfp4") as c:
        await c.press("d", "escape")
        await c.shows("Drop them?")
        await c.press("n", "w", *"c.json", "enter")
        await c.shows("Replace")
        assert (tmp_path / "c.json").read_text() == "theirs"
        await c.press("y")
        assert json.loads((tmp_path / "c.json").read_text())["default"] == "bfp_bf8"
        await c.press("w", *"mine", "enter", "s")
        assert c.answers == ["mine"]
    assert load_policy("mine") == Policy(default="HiFi2+fp32:w=bfp8")


async def test_measuring_runs_the_emulator(tmp_path):
    model, corpus = save_llama(tmp_path / "llama"), save_text(tmp_path / "text")
    async with editing("mlp-bfp4", model=str(model), corpus=str(corpus), windows=2) as c:
        await c.press("m")
        await c.until(lambda: c.editor.outcomes.rows[0].figures)
        figures = c.editor.outcomes.rows[0].figures
        assert figures["kl"] > 0
        await c.shows(f"{figures['top1_mean']:.2f}")
        assert c.editor.unmeasured() == []


async def test_the_targets_default_is_shown_but_saved_only_once_chosen(no_real_model, tmp_path):
    path = tmp_path / "mine.yaml"
    async with editing("*.mlp.*=fast", size=(80, 24)) as c:
        await c.shows("(target's default)")
        c.editor.draft.save(str(path), None)
        assert "default" not in path.read_text()
        await c.press("G", "e", "enter")
        await c.shows("(default)")
        assert c.editor.draft.text == "*.mlp.*=LoFi:w=bfp8;*=HiFi2+fp32:w=bfp8"
        await c.press("e", "ctrl+u", "enter")
        await c.shows("(target's default)")
        assert not c.editor.draft.edited
