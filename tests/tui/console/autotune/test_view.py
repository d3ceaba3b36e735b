import pytest

from mpconsole.core.autotune.spec import TuneSpec
from mpconsole.core.runs import control
from mpconsole.tui.console.autotune import heat_map
from support.console import console
from support.tuning import made_up_recording, script_command, write_recording


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def statuses(view):
    return [entry.row.status for entry in view.shapes.visible_rows]


async def test_the_table_fills_live_and_shapes_are_tuned_again_by_key(tmp_path):
    for name in ("crash-2", "hang-8"):
        (tmp_path / name).touch()
    control.start(TuneSpec(command=script_command(tmp_path), grid=("m=1,2,8,16",), retries=0))
    async with console("tune", size=(80, 24)) as c:
        view = c.view
        await c.until(lambda: statuses(view) == ["done", "failed", "tuning", "waiting"])
        await c.press("enter")
        await c.shows("★ best")
        _ruler, cells = view.heat_map.draw(28, 5)
        assert cells.plain.split()[1:] == ["✗", "▶", "·"]
        await c.press("t")
        await c.shows("wait for the run to end")
        (tmp_path / "hang-8").unlink()
        await c.until(lambda: view.state.status == "failed" and "waiting" not in statuses(view))

        view.shapes.focus()
        await c.press("down")
        await c.shows("Candidates · m=2")
        assert "illegal memory access" in view.candidates.current.failure
        (tmp_path / "crash-2").unlink()
        await c.press("f")
        await c.until(lambda: statuses(view) == ["kept", "done", "kept", "kept"])
        await c.until(lambda: view.state.status == "done")
        await c.press("G", "t")
        await c.until(lambda: statuses(view) == ["kept", "kept", "kept", "done"])
        await c.until(lambda: view.state.status == "done")
    assert (tmp_path / "calls").read_text().split() == ["1", "2", "8", "16", "2", "16"]


@pytest.mark.parametrize("at_once", [100, 0], ids=["few shapes", "laid out in a thread"])
async def test_a_replay_set_up_in_the_form_is_mapped_sorted_and_filtered(
    tmp_path, monkeypatch, at_once
):
    monkeypatch.setattr(heat_map, "_LAID_OUT_AT_ONCE", at_once)
    write_recording(tmp_path / "t.csv", made_up_recording())
    async with console("tune", size=(160, 48)) as c:
        view = c.view
        await c.press("enter", *"rec", "enter", "down", "enter", *"t.csv", "enter", "s")
        await c.until(lambda: view.state and view.state.status == "done")
        await c.shows("Shapes · replayed")
        await c.until(lambda: statuses(view) == ["done"] * 16 and view.heat_map.grid.cells)
        slowest = view.heat_map.draw(40, 10)[-1].plain
        assert slowest.startswith("4096") and slowest.rstrip().endswith("█")

        view.heat_map.focus()
        await c.press("right", "down", "down")
        assert view.shapes.current.row.shape == {"rows": 256, "cols": 1024}
        await c.shows("Candidates · rows=256 cols=1024")

        view.shapes.focus()
        await c.press("o", "o", "O")
        assert view.shapes.current.row.shape["rows"] == 4096
        await c.press("slash", *"1024", "enter")
        assert len(view.shapes.visible_rows) == 7
