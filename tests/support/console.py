"""Drives the console in this process, with Textual's Pilot."""

import asyncio
import time
from contextlib import asynccontextmanager, closing

import msgspec

from mpconsole.core.devices.processes import ProcessId
from mpconsole.core.runs.folder import new_folder
from mpconsole.core.runs.journal import Created, JournalWriter, Noted, Started
from mpconsole.core.runs.kind import spec_text
from mpconsole.core.runs.upgrade import FORMAT
from mpconsole.tui.console.app import ConsoleApp
from mpconsole.tui.console.dialogs.dialog import Dialog

PATIENCE = 120


class Driven:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def view(self):
        return self.app.main.view

    def text(self):
        """The screen, as a person would read it."""
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    async def press(self, *keys):
        await self.pilot.press(*keys)

    async def type(self, text):
        await self.pilot.press(*text)

    async def until(self, condition, what="a condition"):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, f"gave up waiting for {what} in\n{self.text()}"
            assert self.app.is_running
            await asyncio.sleep(0.05)

    async def shows(self, text):
        await self.until(lambda: text in self.text(), repr(text))
        return self.text()


class _Holder(Dialog):
    def __init__(self, widget):
        super().__init__(classes="-full")
        self._widget = widget

    def body(self):
        yield self._widget


@asynccontextmanager
async def console(tab="", size=(120, 36), keymap=None, over=None):
    async with ConsoleApp(keymap, tab, over).run_test(size=size) as pilot:
        await pilot.app.main.ready.wait()
        await pilot.pause()
        yield Driven(pilot)


def showing(widget, **options):
    """The console with one pane on the whole screen."""
    return console("runs", over=lambda: _Holder(widget), **options)


def write_records(folder, *records):
    with closing(JournalWriter(folder.journal)) as journal:
        for record in records:
            journal.append(record)


def noted(fact, value):
    return Noted(name=fact.name, value=msgspec.Raw(msgspec.json.encode(value)))


def written_run(spec, *records):
    """A run with this journal, for which nothing ran. It counts as going until a record ends it."""
    folder, runner = new_folder(), ProcessId.own()
    folder.spec.write_text(spec_text(spec))
    created = Created(version=FORMAT, spec=msgspec.to_builtins(spec), creator=runner)
    write_records(folder, created, Started(runner=runner, toolchain={}), *records)
    return folder
