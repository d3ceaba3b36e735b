"""A real terminal: a tmux server of the test's own."""

import os
import shlex
import subprocess
import tempfile

from support.commands import wait_for


class Tmux:
    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()  # a socket's path must be short
        self._windows = 0

    def __call__(self, *words):
        command = ["tmux", "-u", "-f", os.devnull, "-S", f"{self._folder.name}/s", *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout

    def open(self, command, size=(80, 24), cwd=".", **variables):
        self._windows += 1
        name = f"w{self._windows}"
        settings = [f"{key}={value}" for key, value in {"LC_ALL": "C.UTF-8", **variables}.items()]
        line = "exec " + shlex.join(["env", *settings, *map(str, command)])
        self("new-session", "-d", "-s", name, "-x", size[0], "-y", size[1], "-c", cwd, line)
        return Window(self, name)

    def close(self):
        self("kill-server")
        self._folder.cleanup()


class Window:
    def __init__(self, tmux, name):
        self._tmux, self._name = tmux, name

    def _command(self, verb, *words):
        return self._tmux(verb, "-t", self._name, *words)

    @property
    def pid(self):
        return int(self._command("list-panes", "-F", "#{pane_pid}"))

    def text(self, colours=False):
        return self._command("capture-pane", "-pe" if colours else "-p")

    def shows(self, text):
        try:
            return wait_for(lambda: text in (screen := self.text()) and screen)
        except AssertionError:
            raise AssertionError(f"{text!r} never showed in\n{self.text()}") from None

    def press(self, *keys):
        self._command("send-keys", *keys)

    def resize(self, width, height):
        self._command("resize-window", "-x", width, "-y", height)
