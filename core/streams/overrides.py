"""What tt-xla says of the weight dtype config that it loads."""

import re
from collections.abc import Iterator

from mpconsole.core.streams.events import Event, Recogniser

_APPLIED = re.compile(
    r"Applied (\d{1,9}) (?:weight dtype overrides from (.+)|per-tensor weight dtype override)"
)
# A brace marks the source of the message, which a traceback may quote.
_UNMATCHED = re.compile(r"Weight dtype override pattern '([^{]+?)' did not match")
_FUSED = re.compile(r"differing weight dtype overrides; using highest-precision dtype '(\w+)'")
_NOT_FOUND = re.compile(r"Weight dtype config not found at ([^{]+?\.json)\.")


class Overrides(Event, frozen=True, tag="overrides"):
    """A config was applied. The vLLM path does not say which."""

    count: int
    source: str | None


class Unmatched(Event, frozen=True, tag="unmatched"):
    """A key of the config that names no parameter."""

    key: str


class Fused(Event, frozen=True, tag="fused"):
    """The compiler fused matmuls of several dtypes, and runs all at the highest."""

    dtype: str


class NoConfig(Event, frozen=True, tag="no_config"):
    """Where the model's loader looked for a config in vain."""

    path: str


class OverridesRecogniser(Recogniser):
    triggers = (b"eight dtype ",)

    def feed(self, line: str) -> Iterator[Event]:
        if applied := _APPLIED.search(line):
            yield Overrides(int(applied[1]), applied[2] and applied[2].strip())
        elif unmatched := _UNMATCHED.search(line):
            yield Unmatched(unmatched[1])
        elif fused := _FUSED.search(line):
            yield Fused(fused[1])
        elif missing := _NOT_FOUND.search(line):
            yield NoConfig(missing[1])
