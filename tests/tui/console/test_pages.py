import pytest

from mpconsole.core.runs import control
from mpconsole.tui.console.main_screen import TABS
from mpconsole.tui.console.widgets.pane import Pane
from support.console import console
from support.quick_search import ended, stand_in_search


def in_sight(driven):
    drawn = driven.app.screen._compositor.visible_widgets
    return {pane for pane in driven.view.query(Pane) if pane.can_focus and pane in drawn}


@pytest.mark.parametrize("tab", TABS)
async def test_a_small_screen_has_two_panes_at_most_and_each_other_one_key_away(tab, workdir):
    async with console(tab, size=(80, 24)) as driven:
        every, seen = {pane for pane in driven.view.query(Pane) if pane.can_focus}, set()
        for key in "56789":
            await driven.press(key)
            await driven.until(lambda: driven.app.focused in in_sight(driven))
            assert len(in_sight(driven)) <= 2
            seen |= in_sight(driven)
        assert seen == every

        await driven.pilot.resize_terminal(160, 48)
        await driven.until(lambda: in_sight(driven) == every)
        await driven.press("6")
        await driven.pilot.resize_terminal(80, 24)
        await driven.until(lambda: in_sight(driven) == set(driven.view.pages["table"].panes))

        focused = set()
        for _ in every:
            await driven.press("tab")
            await driven.until(lambda: driven.app.focused in in_sight(driven))
            focused.add(driven.app.focused)
        assert focused == every


@pytest.mark.parametrize(("key", "last_page"), [("6", "result"), ("9", "log")])
async def test_pages_follow_the_run_unless_another_was_chosen(workdir, key, last_page):
    (workdir / "hold").touch()
    async with console(size=(80, 24)) as driven:
        assert driven.view.page == "settings"
        driven.view.settings.adopt(stand_in_search(workdir))
        await driven.press("s")
        await driven.shows("95.00")
        assert driven.view.page == "table"
        await driven.press(key)
        (workdir / "hold").unlink()
        await driven.until(lambda: driven.view.results and driven.view.results.written)
        assert driven.view.page == last_page


async def test_the_log_says_whose_it_is_and_a_changed_setting_is_seen(workdir):
    ended(control.start(stand_in_search(workdir)))
    async with console(size=(80, 24)) as driven:
        await driven.press("6", "g", "9")
        await driven.shows("Log · run 1 · baseline")
        await driven.press("u")
        await driven.shows("● on")
