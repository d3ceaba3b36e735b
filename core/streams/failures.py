"""Why a user's test gave no result, where its exit code does not say."""

import re
from collections.abc import Iterator

from mpconsole.core.streams.events import Event, Recogniser

_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOfMemoryError|RESOURCE_EXHAUSTED|std::bad_alloc|\bMemoryError\b", re.I
)
# pytest's short summary, which `-r` asks for, and its last line.
_SKIPPED = re.compile(r"SKIPPED \[\d+\] .+?\.py(?::\d+)?: (?:Skipped: )?(.*)")
_XFAILED = re.compile(r"XFAIL \S.*?(?: - (?:reason: )?(.*))?$")
_COUNTED = re.compile(r"[= ]*\d+ (skipped|xfailed)\b.* in [\d.]+s\b")
# A traceback's last line, and pytest's report of an assertion or of pytest.fail.
_ASSERTION = re.compile(
    r"(?:E\s+|FAILED \S.* - )(?:assert |Failed: (?!Timeout))|(?:E\s+|.*: )?AssertionError\b"
)
# With -v, pytest says so as soon as a test has failed, and why only after every teardown.
_FAILED = re.compile(r"(?:\S+::\S.* )?FAILED(?! \S+(?:::|\.py))")


class Asserted(Event, frozen=True, tag="asserted"):
    """One of the test's own assertions has failed."""

    line: str


class MarkedFailed(Event, frozen=True, tag="marked_failed"):
    """pytest has marked a test as failed, and has yet to say why."""


class OutOfMemory(Event, frozen=True, tag="out_of_memory"):
    line: str


class NotRun(Event, frozen=True, tag="not_run"):
    """pytest exits with 0 after a skip and after an expected failure."""

    how: str  # skipped or xfailed
    reason: str = ""


class FailureRecogniser(Recogniser):
    triggers = (
        *(b"emory", b"MEMORY", b"RESOURCE_EXHAUSTED", b"bad_alloc"),
        *(b"SKIPPED", b"XFAIL", b" skipped", b" xfailed"),
        *(b"AssertionError", b"assert ", b"Failed: ", b"FAILED"),
    )

    def __init__(self) -> None:
        self._explained = False

    def feed(self, line: str) -> Iterator[Event]:
        for how, pattern in (("skipped", _SKIPPED), ("xfailed", _XFAILED)):
            if found := pattern.match(line):
                self._explained = True
                yield NotRun(how, found[1] or "")
        if not self._explained and (counted := _COUNTED.match(line)):
            yield NotRun(counted[1])
        if _ASSERTION.match(line):
            yield Asserted(line.removeprefix("E ").strip()[:200])
        if _FAILED.match(line):
            yield MarkedFailed()
        if found := _OUT_OF_MEMORY.search(line):
            yield OutOfMemory(line[max(0, found.start() - 40) :].strip()[:200])
