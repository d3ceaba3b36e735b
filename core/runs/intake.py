"""What a run read of its corpus, and what it left out."""

from typing import Literal

import msgspec

from mpconsole.core.quantities import plural
from mpconsole.core.runs.state import RunState

INTAKE = "intake"  # a fact
FURTHER_INTAKES = "further_intakes"  # another, of each corpus after the first

# A file of plain text is one record.
Unit = Literal["record", "sequence", "image"]


class Intake(msgspec.Struct, frozen=True, kw_only=True):
    """A stored format, and `corpus` in a run's JSON."""

    name: str
    files: int
    records: int  # less those that were skipped
    unit: Unit = "record"
    fields: tuple[str, ...] = ()  # that text was taken from
    unread_fields: tuple[str, ...] = ()  # that hold words too
    tokens: int | None = None  # None for images
    sampled_tokens: int | None = None  # if not all were tokenised, so that `tokens` is an estimate
    skipped: dict[str, int] = {}  # by what they are, in the singular: "empty record"
    adapted: dict[str, int] = {}  # chats that no template took as they are, by what was done
    digest: str = ""  # of the windows

    @staticmethod
    def of(state: RunState) -> "Intake | None":
        return state.fact(INTAKE, Intake)

    @staticmethod
    def all_of(state: RunState) -> "list[Intake]":
        first = Intake.of(state)
        return [first, *(state.fact(FURTHER_INTAKES, list[Intake]) or ())] if first else []

    def __str__(self) -> str:
        parts = [f"read {self.name}: {', '.join(self._amounts())}"]
        if self.fields:
            parts[0] += f", from {', '.join(self.fields)}"
        if self.unread_fields:
            parts[0] += f" and not from {', '.join(self.unread_fields)}"
        parts += (f"{_counted(count, 'chat')} {how}" for how, count in self.adapted.items())
        return "; ".join([*parts, f"skipped {self.skipped_text or 'nothing'}"])

    @property
    def skipped_text(self) -> str:
        return ", ".join(_counted(count, what) for what, count in self.skipped.items())

    def _amounts(self) -> list[str]:
        amounts = [_counted(self.records, self.unit)]
        if self.files > 1 and self.unit != "image":
            amounts[0] += f" in {self.files:,} files"
        if self.sampled_tokens is not None:
            amounts.append(f"about {self.tokens:,} tokens ({self.sampled_tokens:,} sampled)")
        elif self.tokens is not None:
            amounts.append(f"{self.tokens:,} tokens")
        return amounts


def _counted(count: int, what: str) -> str:
    """The noun is the last word before any bracket: `2 files (not text)`."""
    noun, bracket, why = what.partition(" (")
    return f"{count:,} {plural(noun, count)}{bracket}{why}"
