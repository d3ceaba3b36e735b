"""The runner's pen: each record goes to the journal and into the run's state."""

import asyncio
import time
from pathlib import Path
from typing import TypeVar, cast

import msgspec

from mpconsole.core import cache
from mpconsole.core.devices import locks
from mpconsole.core.devices.identity import ProcessId
from mpconsole.core.runs import records
from mpconsole.core.runs.journal import JournalWriter
from mpconsole.core.runs.recovery import recover_all
from mpconsole.core.runs.state import RunState

R = TypeVar("R", bound=records.Record)

_PROGRESS_SECONDS = 0.5
_QUEUE_POLL_SECONDS = 0.25


class Recorder:
    def __init__(self, state: RunState) -> None:
        self.state = state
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
        if text not in self.state.warnings:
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

    async def lock(self, name: str, what: str = "") -> int:
        """Queue for a host-wide lock. It is held until this process and its children end."""
        us = locks.Holder.this_process(self.state.id)
        while (descriptor := locks.try_lock(name, us)) is None:
            holder = locks.holder_of(name)
            reason = f"waiting for {what or name}, held by {holder or 'another run'}"
            if holder and reason != self.state.reason:
                self.write(records.Queued(reason=reason))
            await asyncio.to_thread(recover_all)  # the holder may be a dead run's orphan
            await asyncio.sleep(_QUEUE_POLL_SECONDS)
        if self.state.status == "queued":
            self.write(records.Queued(reason=""))
        return descriptor

    async def lock_file(self, path: Path) -> None:
        """Queue behind other runs that write this file. Call it before the first job."""
        await self.lock(f"file-{cache.digest(str(path.resolve()))}", str(path))
        await asyncio.to_thread(recover_all)  # a killed run's trial may still be in it
