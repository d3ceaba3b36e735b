import json

import pytest

from mpconsole.core.runs import control
from support.commands import MPCONSOLE, wait_for
from support.console import console
from support.quick_search import ended, stand_in_search


@pytest.fixture
def finished(workdir):
    return ended(control.start(stand_in_search(workdir)))


async def test_preview_difference_write_and_copy(finished, workdir):
    target = workdir / "my config.json"
    target.write_text('{"default": "bf16"}\n')
    async with console() as driven:
        await driven.press("e")
        await driven.shows('"default": "bfp_bf8"')
        await driven.press("t", *target.name, "enter", "d")
        assert "differs" in await driven.shows('-{"default": "bf16"}')
        assert target.read_text() == '{"default": "bf16"}\n'
        await driven.press("y")
        await driven.shows("copied it; your")
        assert json.loads(target.read_text())["default"] == "bfp_bf8"
        assert driven.app.clipboard == target.read_text()


def test_the_first_of_several_files_reaches_a_real_clipboard(finished, workdir, tmux):
    window = tmux.open([MPCONSOLE], size=(160, 48), cwd=workdir)
    tmux("set", "-g", "set-clipboard", "on")
    window.shows("BEST")
    window.press("e")
    window.shows('"default"')
    window.press("j", "j", "t", "out/", "Enter")
    window.shows("new out/Tiny.ttnn.env")
    window.press("y")
    assert wait_for(lambda: tmux("show-buffer")) == (workdir / "out/Tiny.ttnn.yaml").read_text()


async def test_the_report_is_among_the_formats(finished, workdir):
    async with console(size=(80, 24)) as driven:
        await driven.press("e")
        driven.app.screen.query_one("#formats").go_to("report")
        await driven.shows("The search found a config")


async def test_what_does_not_fit_or_cannot_be_written_is_refused(finished, workdir):
    async with console() as driven:
        await driven.press("e", "t", *"device.py/config.json", "enter")
        await driven.shows("new ")
        await driven.press("w")
        await driven.shows("✗ cannot write")
        driven.app.screen.query_one("#formats").go_to("vllm")
        await driven.shows("✗ cannot export for vllm")
        await driven.press("enter")
        await driven.shows("Cannot write: cannot export for vllm")
    assert not list(workdir.rglob("*vllm*"))


async def test_a_refused_export_offers_the_rerun_that_fits(finished, monkeypatch):
    reruns = []
    monkeypatch.setattr("mpconsole.core.search.kind.check_search", reruns.append)
    monkeypatch.setattr(control, "rerun", lambda state, changes: reruns.append(changes) or state)
    async with console(size=(80, 24)) as driven:
        await driven.press("e")
        driven.app.screen.query_one("#formats").go_to("vllm")
        await driven.shows("r reruns it so that it fits")
        await driven.press("r")
        await driven.until(lambda: len(reruns) == 2)
    checked, changes = reruns
    assert (checked.target, checked.emulated) == ("vllm", True)
    assert changes == {"target": "vllm", "scores": "", "command": ""}
