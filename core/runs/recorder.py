"""The runner's pen: each record goes to the journal and into the run's state."""

import asyncio
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar, cast

import msgspec

from mpconsole.core import cache
from mpconsole.core.devices import locks
from mpconsole.core.devices.identity import ProcessId
from mpconsole.core.runs import records
from mpconsole.core.runs.journal import JournalWriter
from mpconsole.core.runs.recovery import evict_orphans, recover_all
from mpconsole.core.runs.secrets import masked
from mpconsole.core.runs.state import RunState
from mpconsole.core.runs.user_files import remove_torn_writes

R = TypeVar("R", bound=records.Record)

_PROGRESS_SECONDS = 0.5


class Recorder:
    def __init__(self, state: RunState) -> None:
        self.state = state
        self.holder = locks.Holder.this_process(state.id, state.folder.mark)
        self._locked_files: set[str] = set()
        self._journal = JournalWriter(state.folder.journal)
        self._last_progress: dict[str, float] = {}

    def write(self, record: R, *, durable: bool = False) -> R:
        written = self._journal.append(record)
        if durable:
            self._journal.sync()
        self.state.apply(written)
        return cast(R, written)

    def note(self, name: str, value: object) -> None:
        """Keep a fact with the run, for `RunState.fact`."""
        self.write(records.Noted(name=name, value=msgspec.Raw(msgspec.json.encode(value))))

    def warn(self, text: str) -> None:
        if masked(text) not in self.state.warnings:
            self.write(records.Warned(text=text))

    def progress(self, label: str, done: float, total: float) -> None:
        """Move the progress bar. Call it as often as you like."""
        now, stage = time.monotonic(), self.state.stage
        due = now - self._last_progress.get(label, 0.0) >= _PROGRESS_SECONDS
        if due or done >= total or stage is None or stage.label != label:
            self._last_progress[label] = now
            self.write(records.Advanced(label=label, done=done, total=total))

    def spawned(self, child: ProcessId) -> None:
        self.write(records.Spawned(child=child))

    def waiting(self, reason: str) -> None:
        if reason != self.state.reason:
            self.write(records.Queued(reason=reason))

    async def lock(self, names: Mapping[str, str]) -> dict[str, int]:
        async def meanwhile(name: str, holder: locks.Holder | None) -> None:
            self.waiting(locks.wait_reason(names[name], holder))
            if holder:
                await asyncio.to_thread(evict_orphans, holder)

        descriptors = await locks.acquire(names, self.holder, meanwhile)
        self.waiting("")
        return descriptors

    async def lock_file(self, path: Path) -> None:
        """Queue behind other runs that write this file. Call it before the first job."""
        if (name := f"file-{cache.digest(str(path.resolve()))}") not in self._locked_files:
            await self.lock({name: str(path)})
            self._locked_files.add(name)
            await asyncio.to_thread(recover_all)  # a killed run's trial may still be in it
            remove_torn_writes(path)
