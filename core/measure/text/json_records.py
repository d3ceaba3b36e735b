"""The records of a JSON file of any size: on a line each, one after another, or in a list."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from mpconsole.core.errors import InputError
from mpconsole.core.measure.text.chats import filled, names, opens_a_chat, text_names
from mpconsole.core.measure.text.files import PIECE, TextFile
from mpconsole.core.measure.text.tally import Tally

Entry = tuple[str, Any]  # where in its file, and the record

_SEPARATORS = re.compile(r"[\s,\ufeff]*")  # files that were joined keep their byte-order marks
_FIRST_ITEM = re.compile(r'\[\s*(\{\s*"(\w+)")')


def json_records(source: TextFile, tally: Tally) -> Iterator[Entry]:
    with source.opened() as file:
        yield from _Reader(source, file).records(tally)


class _Reader:
    """It holds a stretch of the file, from which `json` decodes one value at a time."""

    def __init__(self, source: TextFile, file: IO[str]) -> None:
        self._source, self._file = source, file
        self._text, self._at, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(object_pairs_hook=self._object)

    def records(self, tally: Tally) -> Iterator[Entry]:
        while first := self._next_character():
            if first == "[" and not self._is_at_a_chat():
                yield from self._items()
                continue
            place = f"line {self._line}"
            try:
                record = self._value()
            except json.JSONDecodeError as error:
                invalid = self._invalid(error)
                if not self._is_at_a_cut_last_line():
                    raise invalid from None
                tally.skipped["cut last line"] += 1
                return
            if items := _wrapped(record) or _transposed(record):
                yield from ((f"item {number}", item) for number, item in enumerate(items, 1))
            else:
                yield place, record

    def _items(self) -> Iterator[Entry]:
        line, number = self._line, 0
        self._advance(self._at + 1)
        while (first := self._next_character()) != "]":
            if not first:
                raise InputError(f"{self._source.path}, line {line}: this list is never closed")
            number += 1
            try:
                item = self._value()
            except json.JSONDecodeError as error:
                raise self._invalid(error) from None
            yield f"item {number}", item
        self._advance(self._at + 1)

    def _is_at_a_chat(self) -> bool:
        """A list of messages is one record."""
        if len(self._text) - self._at < PIECE:
            self._read_more()
        if not (first := _FIRST_ITEM.match(self._text, self._at)):
            return False
        try:
            return opens_a_chat(self._decoder.raw_decode(self._text, first.start(1))[0])
        except json.JSONDecodeError:  # it is long, or cut
            return first[2] in names().role

    def _is_at_a_cut_last_line(self) -> bool:
        """Its writer stopped within it. A bad line that was written to its end is no such line."""
        while "\n" not in self._text[self._at :].strip() and self._read_more():
            pass
        rest = self._text[self._at :]
        line = rest.strip()
        is_ended = line.endswith("}") and rest.endswith("\n")
        return "\n" not in line and line[0] in '{["' and not is_ended

    def _next_character(self) -> str:
        """The first of the next value, or nothing at the file's end."""
        while True:
            separators = _SEPARATORS.match(self._text, self._at)
            assert separators
            self._advance(separators.end())
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No token spans two lines, so more text cannot mend a fault on a whole line.
                if self._text.find("\n", error.pos) >= 0 or not self._read_more():
                    raise
            except InputError:
                raise
            except (RecursionError, ValueError):
                raise InputError(
                    f"{self._place}: nested too deeply, or holds an endless number"
                ) from None
            else:
                self._source.checked(self._text[self._at : end], self._line)
                self._advance(end)
                return value

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            twice = next(key for key, value in pairs if found.pop(key, found) is found)
            raise InputError(f"{self._place}: the key {twice!r} appears twice; keep one")
        return found

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """As much again as is held, so that a long record is decoded only a few times."""
        held, most = len(self._text) - self._at, self._source.max_record
        if held > most:
            raise self._source.too_long(self._line)
        if more := self._file.read(min(max(PIECE, held), most + 1 - held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _invalid(self, error: json.JSONDecodeError) -> InputError:
        """A line that was cut can show as a fault in the next, so both are named."""
        self._source.checked(self._text[self._at : self._at + 1], self._line)
        if later := self._text.count("\n", self._at, error.pos):
            where = f"{self._source.path}, lines {self._line} to {self._line + later}"
        else:
            where = f"{self._place}, column {error.pos - self._at + 1} of the record"
        return InputError(f"{where}: not valid JSON ({error.msg.removesuffix(' at')})")

    @property
    def _place(self) -> str:
        return f"{self._source.path}, line {self._line}"


def _wrapped(record: object) -> list[object]:
    """The records in an object such as {"version": 1, "data": [...]}."""
    if not isinstance(record, dict) or record.keys().isdisjoint(names().wrapper):
        return []
    lists = {key: value for key, value in record.items() if isinstance(value, list)}
    items = next((lists[key] for key in names().wrapper if key in lists), [])
    is_alone = len(lists) == 1 and text_names().isdisjoint(record)
    is_of_records = bool(items) and isinstance(items[0], dict) and not opens_a_chat(items[0])
    return items if is_alone and is_of_records else []


def _transposed(record: object) -> list[object]:
    """The rows of a table that is saved by columns, as pandas and `datasets` give one."""
    if not isinstance(record, dict) or not all(map(_is_column, record.values())):
        return []
    known, held = names(), filled(record).keys()
    # A single record may well have only lists, such as its messages and its tools.
    is_paired = not (held.isdisjoint(known.prompt) or held.isdisjoint(known.reply))
    if not (is_paired or all(isinstance(column, dict) for column in record.values())):
        return []
    columns = [list(each.values()) if isinstance(each, dict) else each for each in record.values()]
    if len(set(map(len, columns))) > 1:
        return []
    return [dict(zip(record, row, strict=True)) for row in zip(*columns, strict=True)]


def _is_column(value: object) -> bool:
    """Its cells by their rows' numbers, or in order."""
    if isinstance(value, dict):
        return all(map(str.isdecimal, value))
    return isinstance(value, list) and all(isinstance(cell, str | list) for cell in value)
