"""Keeps secrets out of what a run shows and shares.

A secret is known by its form, or by its value: that of a variable, or one that the run's own
settings give away. A value that is also part of a name which the run acts on, such as a path, is
*spared* wherever someone may act on it in turn.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mpconsole.core.devices.processes import RUN_MARKER
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import read_yaml
from mpconsole.core.runs.secret_forms import (
    Span,
    is_distinctive,
    is_secret,
    is_surely_secret,
    secret_spans,
)
from mpconsole.core.runs.secret_urls import path_pieces, secret_pieces

MASK = "***"
# The settings that are passed on to other programs, and so may carry secrets. All others are names.
CARRIERS = ("command", "test", "reset_command", "env", "ray")

_SHORTEST_WORD = 4
_SHORTEST_NUMBER = 6


@dataclass(frozen=True)
class Secrets:
    values: frozenset[str] = frozenset()

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Secrets":
        """Those of this process's environment, and of a spec's settings."""
        given = settings.get("env")
        variables = [*os.environ.items(), *(given.items() if isinstance(given, dict) else ())]
        values = {str(value) for name, value in variables if _holds_a_secret(name, str(value))}
        passed_on = list(_strings([settings.get(name) for name in (*CARRIERS, "launcher")]))
        for text in passed_on:
            values |= {text[start:end] for start, end in secret_spans(text)}
        # Programs print a URL in pieces too: its path in an error, or its password among options.
        values |= {piece for value in values for piece in path_pieces(value)}
        for text in (*os.environ.values(), *passed_on):
            values.update(secret_pieces(text))
        return cls(frozenset(filter(_can_be_sought, values)))

    def sparing(self, names: object) -> "Secrets":
        """Without the values that occur in this data, other than in the form of a secret."""
        if not self.values:
            return self
        text = "\n".join(_strings(BY_FORM.mask_named(names)))
        return Secrets(frozenset(v for v in self.values if not re.search(_sought(v), text)))

    def sparing_settings(self, settings: Mapping[str, Any]) -> "Secrets":
        """Spares what is in a spec's names, and in the files that its commands name."""
        here = Path(settings.get("workdir") or "")
        words = " ".join(_strings([settings.get(name) for name in CARRIERS]))
        paths = re.findall(r"""[^\s"'=:]+""", words) if self.values else []
        files = [path for path in paths if os.path.lexists(here / path)]
        return self.sparing([files, {k: v for k, v in settings.items() if k not in CARRIERS}])

    @cached_property
    def distinctive(self) -> "Secrets":
        return Secrets(frozenset(filter(is_distinctive, self.values)))

    def mask(self, text: str) -> str:
        parts, done = [], 0
        for start, end in sorted(self._spans(text)):
            if start >= done:
                parts += [text[done:start], MASK]
            done = max(done, end)
        return "".join([*parts, text[done:]])

    def mask_data(self, data: Any, *, keys: bool = False) -> Any:
        """JSON-like data with its strings masked."""
        if isinstance(data, dict):
            return {
                self.mask(key) if keys else key: self.mask_data(value, keys=keys)
                for key, value in data.items()
            }
        if isinstance(data, list | tuple):
            return [self.mask_data(item, keys=keys) for item in data]
        return self.mask(data) if isinstance(data, str) else data

    def mask_named(self, data: Any) -> Any:
        """As `mask_data`, for the user's own names and values: `{"api_key": "x"}` is a secret."""
        if not isinstance(data, dict):
            many = isinstance(data, list | tuple)
            return list(map(self.mask_named, data)) if many else self.mask_data(data)
        return {
            name: MASK
            if isinstance(value, str) and is_secret(str(name), value)
            else self.mask_named(value)
            for name, value in data.items()
        }

    def mask_carriers(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {k: self.mask_named(v) if k in CARRIERS else v for k, v in settings.items()}

    def _spans(self, text: str) -> Iterator[Span]:
        yield from secret_spans(text)
        if self.values:
            yield from (found.span() for found in self._pattern.finditer(text))

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(_sought, sorted(self.values, key=len, reverse=True))))


BY_FORM = Secrets()


def stored_settings(run_folder: Path) -> dict[str, Any]:
    """A run's true settings, or none if they cannot be read."""
    with suppress(InputError):
        if isinstance(settings := read_yaml(run_folder / "spec.yaml"), dict):
            return settings
    return {}


def masked(text: str) -> str:
    """For a file that is shared. In a runner, this knows its run's secrets too."""
    run_folder = os.environ.get(RUN_MARKER)
    return Secrets.of(stored_settings(Path(run_folder)) if run_folder else {}).mask(text)


def _holds_a_secret(variable: str, value: str) -> bool:
    """`TOKEN_BUDGET=auto` must not mask that word all over a log."""
    if is_secret(variable, value):
        return True
    return is_surely_secret(variable, value) and is_distinctive(value)


def _can_be_sought(value: str) -> bool:
    """A shorter value would match all over a log. It is masked where its name stands before it."""
    return len(value) >= (_SHORTEST_NUMBER if value.isdecimal() else _SHORTEST_WORD)


def _sought(value: str) -> str:
    spellings = dict.fromkeys((value, json.dumps(value, ensure_ascii=False)[1:-1]))
    either = "|".join(map(re.escape, spellings))
    return f"(?:{either})" if is_distinctive(value) else rf"(?<!\w)(?<!\d\.)(?:{either})(?!\w)"


def _strings(data: object) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list | tuple):
        for item in data.items() if isinstance(data, dict) else data:
            yield from _strings(item)
