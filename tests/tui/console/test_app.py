import random
import re
from pathlib import Path

import pytest
from textual.events import Key

from mpconsole.core.errors import InputError
from mpconsole.core.runs import control
from mpconsole.tui.console.keymap import every_action
from mpconsole.tui.console.main_screen import TABS
from support.console import console
from support.quick_search import ended, stand_in_search

MANUAL = Path(__file__).parents[3] / "docs" / "console.md"


def test_the_manual_gives_the_real_keys():
    rows = re.findall(r"^\| (`.*?`) \|.*\| `(\w+\.\w+)` \|$", MANUAL.read_text(), re.MULTILINE)
    actions = every_action()
    assert len(rows) > 40
    for keys, name in rows:
        assert tuple(keys.replace("`", "").split()) == actions[name].keys


@pytest.mark.parametrize("tab", TABS)
async def test_every_action_keeps_a_key_in_every_pane(tab):
    async with console(tab, size=(200, 60)) as driven:
        for pane in driven.app.screen.focus_chain:
            driven.app.set_focus(pane)
            assert [offer.action.id for offer in driven.app.offers() if not offer.keys] == []


async def test_the_palette_and_the_help_run_actions():
    async with console() as driven:
        await driven.press(":", *"runs tab", "enter")
        await driven.shows("No runs yet")
        await driven.press("?", "/", *"run.cancel", "enter")
        await driven.shows("Stop this run (there is no run yet)")
        await driven.press("enter")
        await driven.shows("Cannot cancel: there is no run yet.")


async def test_the_mouse_reaches_tabs_and_the_footer():
    async with console() as driven:
        await driven.pilot.click(offset=(driven.text().index("4 Runs"), 0))
        footer = (await driven.shows("No runs yet")).splitlines()[-1]
        await driven.pilot.click(offset=(footer.index("help"), 35))
        await driven.shows("name in keys.yaml")


async def test_a_second_click_on_close_closes_nothing_else():
    async with console() as driven:
        await driven.press("S", "?")
        close = next(offer for offer in driven.app.offers() if offer.action.id == "dialog.close")
        for _ in range(3):
            driven.app.call_later(driven.app.perform, close)
        await driven.shows("New search")
        await driven.pilot.pause()
        assert len(driven.app.screen_stack) == 2


async def test_an_idle_console_paints_nothing(workdir, monkeypatch):
    ended(control.start(stand_in_search(workdir)))
    async with console() as driven:
        await driven.shows(" free")
        await driven.pilot.pause(0.3)
        paints, ticks = [], []
        tick = driven.view.tick
        monkeypatch.setattr(driven.app, "post_display_hook", lambda: paints.append(1))
        monkeypatch.setattr(driven.view, "tick", lambda: ticks.append(len(paints)) or tick())
        await driven.until(lambda: len(ticks) > 2)
        assert ticks[-1] == ticks[-2]


async def test_no_run_of_keys_and_clicks_breaks_it(workdir, monkeypatch):
    def refuse(*_, **__):
        raise InputError("not in this test")

    ended(control.start(stand_in_search(workdir)))
    for name in ("start", "resume", "delete"):
        monkeypatch.setattr(control, name, refuse)
    monkeypatch.setattr("mpconsole.core.measure.preflight.ask_inspector", refuse)
    monkeypatch.setattr("mpconsole.tui.console.app.ConsoleApp.leave", refuse)
    chance = random.Random(0)
    async with console(size=(80, 24)) as driven:
        for _ in range(60):
            keys = [offer.keys[0] for offer in driven.app.offers() if offer.keys]
            for key in chance.choices([*keys, *["tab", "escape"] * 4, "7"], k=3):  # typed ahead
                driven.app.post_message(Key(key, key if len(key) == 1 else None))
            await driven.pilot.pause(0.01)
            if chance.random() < 0.1:
                await driven.pilot.click(offset=(chance.randrange(80), chance.randrange(23)))
        assert driven.app.is_running


async def test_a_view_behind_a_full_dialog_is_not_drawn_until_that_closes(workdir):
    async with console() as driven:
        await driven.press("?")
        assert not driven.app.main.is_current
        driven.view.settings.change({"corpus": "changed.txt"})
        await driven.press("escape")
        await driven.shows("changed.txt")
        await driven.press("t")
        assert driven.app.main.is_current
