"""One job on one lease: watched as it runs, and stopped if it runs too long."""

import asyncio
import math
import os
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TypeVar

from mpconsole.core.devices.jobs import Exit, Job, Lease
from mpconsole.core.devices.processes import describe_exit
from mpconsole.core.runs.journal import Outcome
from mpconsole.core.streams.events import Event, KeptEvents, Progress, Recogniser
from mpconsole.core.streams.lines import last_lines, printable
from mpconsole.core.streams.parser import CHUNK_BYTES, StreamParser

E = TypeVar("E", bound=Event)

_POLL_SECONDS = 0.1
_READING_SECONDS = 2.0  # for what is unread of a log when its job's time is up
_ERROR_LINE = re.compile(r"\w*(Error|Exception)\b|\b(error|fatal|FATAL|ERROR)\b")


@dataclass(frozen=True)
class Watch:
    """How to read a job's output while it runs."""

    recognisers: Callable[[], Iterable[Recogniser]] = tuple  # beside the standard ones
    on_event: Callable[[Event], None] = lambda _: None
    # After such an event the result is in. A process that then hangs gets `linger` seconds,
    # and a resume takes the result from the log if the runner died before it could.
    settled_by: tuple[type[Event], ...] = ()
    linger: float = 30.0
    moves_bar: bool = True  # whether the job's own progress lines move the run's bar


@dataclass
class Report:
    """All that is known of a job that has ended."""

    log: Path
    scratch: Path  # removed once the report has been judged
    exit: Exit = field(default_factory=Exit)
    events: list[Event] = field(default_factory=list)  # see `KeptEvents`
    stopped: bool = False  # by us, for taking too long
    seconds: float = 0.0
    thinned: set[type[Event]] = field(default_factory=set)  # kinds of which `events` lacks some

    @property
    def ok(self) -> bool:
        return self.exit.ok and not self.stopped

    def take(self, kept: KeptEvents) -> None:
        self.events, self.thinned = kept.in_order(), kept.thinned

    def all(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]

    def failure(self) -> tuple[Outcome, str]:
        """The outcome and its cause, for a job that gave no result."""
        if self.stopped:
            return "timed_out", f"timed out after {self.seconds:.0f} s"
        if self.exit.error:
            return "crashed", printable(self.exit.error.strip().partition("\n")[0])[:500]
        if not self.exit.code:
            return "no_result", "it printed no result"
        cause = f": {line}" if (line := self.error_line) else ""
        return "crashed", describe_exit(self.exit.code) + cause

    @property
    def error_line(self) -> str:
        """The last line near the log's end that tells of an error, if there is one."""
        errors = [line for line in last_lines(self.log, 60) if _ERROR_LINE.search(line)]
        return errors[-1].strip() if errors else ""


class _Reader:
    """Follows a job's log, and never holds the job up, however fast that grows."""

    def __init__(self, log: BinaryIO, watch: Watch) -> None:
        self.kept = KeptEvents()
        self.settled = math.inf  # when the result came in
        self._log, self._watch = log, watch
        self._parser = StreamParser(watch.recognisers())

    async def read_on(self, enough: Callable[[], bool] = lambda: False) -> bool:
        """Read up to the log's present end. False if it was `enough` before that."""
        end = self._size()
        while self._log.tell() < end and (chunk := self._log.read(CHUNK_BYTES)):
            self._take(self._parser.feed(chunk))
            await asyncio.sleep(0)
            if enough():
                return self._log.tell() >= end
        return True

    async def finish(self, deadline: float) -> bool:
        """Read the rest or, if the deadline comes first, its end. False if some was skipped."""
        whole = await self.read_on(lambda: time.monotonic() > deadline)
        if not whole and self._size() - self._log.tell() > CHUNK_BYTES:
            self._log.seek(-CHUNK_BYTES, os.SEEK_END)
            self._log.readline(CHUNK_BYTES)  # part of a line
            self._parser = StreamParser(self._watch.recognisers())
        else:
            whole = True
        await self.read_on()
        self._take(self._parser.finish())
        return whole

    def _size(self) -> int:
        return os.fstat(self._log.fileno()).st_size

    def _take(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, self._watch.settled_by):
                self.settled = min(self.settled, time.monotonic())
            if not isinstance(event, Progress):
                self.kept.add(event)
            self._watch.on_event(event)


async def attempt(lease: Lease, job: Job, report: Report, watch: Watch) -> None:
    """Run the job, and fill in the report."""
    started = time.monotonic()
    deadline = started + (job.timeout or math.inf)

    def over() -> bool:
        return running.done() or time.monotonic() > min(deadline, reader.settled + watch.linger)

    report.log.parent.mkdir(exist_ok=True)
    report.log.write_bytes(b"")  # after a power cut, a log may be ahead of the journal
    with report.log.open("rb") as log:
        reader = _Reader(log, watch)
        running = asyncio.ensure_future(lease.execute(job, report.log, report.scratch))
        try:
            await asyncio.sleep(0)  # so that it starts, however short its time
            while not over():
                await asyncio.wait([running], timeout=_POLL_SECONDS)
                await reader.read_on(over)
        finally:
            report.seconds = time.monotonic() - started
            if running.cancel():
                report.stopped = True
                await asyncio.wait([running])
        if not running.cancelled():
            report.exit = running.result()
        last_call = time.monotonic() + _READING_SECONDS
        whole = await reader.finish(last_call if report.stopped else max(last_call, deadline))
    if not (whole or report.stopped):  # it printed more than can be read within its time
        report.stopped, report.seconds = True, time.monotonic() - started
    report.take(reader.kept)
