"""The real command, on real terminals."""

import os
import pty
import re
import select
import signal
import subprocess

import pytest
from rich.cells import cell_len

from mpconsole.core.runs import control
from mpconsole.tui.console.terminal import to_ascii
from support.commands import MPCONSOLE, refusal, wait_for
from support.quick_search import ended, stand_in_search


@pytest.fixture
def finished(workdir):
    return ended(control.start(stand_in_search(workdir)))


class Pty:
    """The console on a pseudo-terminal that is not its controlling one, so no SIGHUP comes."""

    def __init__(self, **variables):
        self.ours, theirs = pty.openpty()
        env = {name: value for name, value in os.environ.items() if "COLOR" not in name}
        env |= {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8", "COLUMNS": "160", "LINES": "48"}
        self.process = subprocess.Popen(
            [MPCONSOLE], stdin=theirs, stdout=theirs, stderr=theirs, env=env | variables
        )
        os.close(theirs)
        self.received = b""

    def shows(self, text):
        def arrived():
            while select.select([self.ours], [], [], 0)[0]:
                self.received += os.read(self.ours, 1 << 16)
            return text in self.received

        wait_for(arrived)
        return self.received

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


def colours(received):
    """The codes that set a colour: 30 to 37 and 90 to 97 are the 16, and 38 starts any other."""
    settings = re.findall(rb"\x1b\[([\d;]+)m", received)
    codes = {int(code) for setting in settings for code in setting.split(b";")}
    return {code for code in codes if code >= 30} - {39, 49}


def test_without_a_terminal_it_points_to_the_commands():
    assert "mpconsole --help" in refusal(stdin=subprocess.DEVNULL)


def test_it_exits_when_the_terminal_goes_without_a_signal(finished):
    with Pty() as terminal:
        received = terminal.shows(b"[/dev/tenstorrent/0]")
        assert b"hijacked" not in received
        assert not colours(received) & {38, 48}
        assert len(colours(received)) > 2
        os.close(terminal.ours)
        assert terminal.process.wait(120) == 128 + signal.SIGHUP


def test_no_color(finished):
    with Pty(NO_COLOR="1") as terminal:
        assert colours(terminal.shows(b"BEST")) == set()


@pytest.mark.parametrize("locale", ["C", "de_DE.ISO-8859-1"])
def test_a_locale_without_utf8_gets_ascii_and_may_send_any_byte(finished, locale):
    with Pty(LC_ALL=locale) as terminal:
        terminal.shows(b"BEST")
        os.write(terminal.ours, b"\xe9\xe9")

        def helps():
            os.write(terminal.ours, b":")
            return b"Actions" in terminal.shows(b"")

        wait_for(helps)
        assert terminal.received.isascii()


def test_ascii_keeps_every_width():
    text = "╭─ é 模型 ▒░█ ⠤ → ✓"
    assert to_ascii(text) == "+- e ???? :.# . > v"
    assert len(to_ascii(text)) == cell_len(text)


def test_it_fills_the_window_through_resizes(finished, workdir, tmux):
    window = tmux.open([MPCONSOLE], cwd=workdir, COLUMNS=80, LINES=24)
    window.shows("✓ done")
    for width, height in ((200, 60), (20, 5), (80, 24)):
        window.resize(width, height)

        def fits(width=width, height=height):
            lines = window.text().splitlines()
            corner = len(lines) == height and lines[-2][-1:] in "╯┛" and len(lines[-2]) == width
            return corner or width == 20

        wait_for(fits)
    for pane in ("Settings", "Trials", "same next token", "Chart", "Log", "q quit"):
        window.shows(pane)
    window.press("q")
    wait_for(lambda: not window.text())
