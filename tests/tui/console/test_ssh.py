import os
import signal
import subprocess

import psutil
import pytest

from mpconsole.core.runs import control
from support.commands import MPCONSOLE, wait_for
from support.quick_search import ended, stand_in_search
from support.ssh import ssh_server


@pytest.fixture
def over_ssh(tmp_path_factory):
    with ssh_server(tmp_path_factory.mktemp("ssh")) as command:
        yield command


def console_over_ssh(over_ssh, tmux, pid_file):
    """The client's window, and the console's process at the far end."""
    script = f'echo $$ > {pid_file}; cd {pid_file.parent}; exec "$0"'
    window = tmux.open(over_ssh("sh", "-c", script, MPCONSOLE), size=(120, 36))
    window.shows("q quit")
    return window, psutil.Process(int(pid_file.read_text()))


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_dropped_or_stalled_link_stops_no_run(over_ssh, tmux, workdir):
    ended(control.start(stand_in_search(workdir)))
    (workdir / "hold").touch()
    dropped, far_end = console_over_ssh(over_ssh, tmux, workdir / "first.pid")
    dropped.press("r")
    dropped.shows("▶ running")
    os.kill(dropped.pid, signal.SIGKILL)
    wait_for(lambda: gone(far_end))
    assert control.open_run("2").status == "running"

    stalled, _ = console_over_ssh(over_ssh, tmux, workdir / "second.pid")
    watching, _ = console_over_ssh(over_ssh, tmux, workdir / "third.pid")
    for window in (stalled, watching):
        assert "Run 2" in window.shows("▶ running")
    # The console's own sshd is stopped: tmux would wake a stopped client again.
    link = psutil.Process(int((workdir / "second.pid").read_text())).parent()
    link.suspend()
    try:
        (workdir / "hold").unlink()
        watching.shows("✓ done")
        assert "✓ done" not in stalled.text()
    finally:
        link.resume()
    stalled.shows("✓ done")


def test_without_dash_t_it_says_what_to_do(over_ssh):
    done = subprocess.run(over_ssh(MPCONSOLE, terminal=False), capture_output=True, text=True)
    assert done.returncode == 2
    assert "ssh -t" in done.stderr
