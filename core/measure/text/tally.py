"""The count that is kept while a corpus is read."""

from collections import Counter
from dataclasses import dataclass, field

from mpconsole.core.runs.intake import Intake, Unit

_MOST_NAMES = 12  # of fields; records that are keyed by ids would give no end of them


@dataclass
class Tally:
    unit: Unit = "record"
    files: int = 0
    records: int = 0
    documents: int = 0  # a record with rival replies has several
    characters: int = 0
    chats: int = 0
    fields: dict[str, None] = field(default_factory=dict)  # sets, in the order of their finding
    unread_fields: dict[str, None] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)

    def note_unread(self, name: str) -> None:
        if len(self.unread_fields) < _MOST_NAMES:
            self.unread_fields[name] = None

    def intake(self, name: str) -> Intake:
        return Intake(
            name=name,
            files=self.files,
            records=self.records,
            unit=self.unit,
            fields=tuple(self.fields),
            unread_fields=tuple(self.unread_fields),
            skipped=dict(+self.skipped),
        )
