"""One job on one lease: watched as it runs, and stopped if it runs too long."""

import asyncio
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TypeVar

from mpconsole.core.devices.jobs import Exit, Job, Lease
from mpconsole.core.devices.processes import describe_exit
from mpconsole.core.runs.journal import Outcome
from mpconsole.core.streams.events import Event, Progress, Recogniser
from mpconsole.core.streams.lines import last_lines, printable
from mpconsole.core.streams.parser import CHUNK_BYTES, StreamParser

E = TypeVar("E", bound=Event)

_POLL_SECONDS = 0.1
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
    events: list[Event] = field(default_factory=list)
    stopped: bool = False  # by us, for taking too long
    seconds: float = 0.0

    @property
    def ok(self) -> bool:
        return self.exit.ok and not self.stopped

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
        errors = [line for line in last_lines(self.log, 60) if _ERROR_LINE.search(line)]
        cause = f": {errors[-1].strip()}" if errors else ""
        return "crashed", describe_exit(self.exit.code) + cause


async def attempt(lease: Lease, job: Job, report: Report, watch: Watch) -> None:
    """Run the job, and fill in the report."""
    parser = StreamParser(watch.recognisers())
    started = time.monotonic()
    deadline = started + (job.timeout or float("inf"))

    def take(events: list[Event]) -> None:
        nonlocal deadline
        for event in events:
            if isinstance(event, watch.settled_by):
                deadline = min(deadline, time.monotonic() + watch.linger)
            if not isinstance(event, Progress):
                report.events.append(event)
            watch.on_event(event)

    async def read_on(log: BinaryIO) -> None:
        """Up to the log's present end: a child that floods it must still time out."""
        end = report.log.stat().st_size
        while log.tell() < end and (chunk := log.read(CHUNK_BYTES)):
            take(parser.feed(chunk))
            await asyncio.sleep(0)

    report.log.parent.mkdir(exist_ok=True)
    report.log.write_bytes(b"")  # after a power cut, a log may be ahead of the journal
    running = asyncio.ensure_future(lease.execute(job, report.log, report.scratch))
    with report.log.open("rb") as log:
        try:
            while not running.done() and time.monotonic() < deadline:
                await asyncio.wait([running], timeout=_POLL_SECONDS)
                await read_on(log)
        finally:
            report.seconds = time.monotonic() - started
            if running.cancel():
                report.stopped = True
                await asyncio.wait([running])
        if not running.cancelled():
            report.exit = running.result()
        await read_on(log)
    take(parser.finish())
