"""The columns of the table of shapes, and of a shape's candidates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from mpconsole.core.autotune.plan import ConfigTiming, TableRow, kernel_names
from mpconsole.core.autotune.results import RowHistory, TuningResults, milliseconds
from mpconsole.core.autotune.table_formats import essentials
from mpconsole.core.points import Point, names_of, varying_names
from mpconsole.tui.console import look
from mpconsole.tui.console.widgets.columns import Column

MARKS = {
    "waiting": ("·", look.MUTED),
    "tuning": look.STATUSES["running"],
    "done": look.STATUSES["done"],
    "kept": ("=", look.MUTED),
    "failed": look.STATUSES["failed"],
}


@dataclass(frozen=True, eq=False)
class ShapeLine:
    """A line as the table holds it: a new object each time that the line changes."""

    key: tuple[int, int]  # its task, and its place among that task's lines
    line: RowHistory

    @property
    def row(self) -> TableRow:
        return self.line.row


def short_kernels(entries: Sequence[ShapeLine]) -> dict[str, str]:
    """By full name: without the words that they all begin with, or a module that is not needed."""
    rows = [entry.row for entry in entries if entry.row.kernel]
    names = kernel_names(rows)
    words = zip(*(name.split("_")[:-1] for name in names.values()), strict=False)
    shared = len(list(takewhile(lambda column: len(set(column)) == 1, words)))
    return {row.full_name: names[row.module, row.kernel].split("_", shared)[-1] for row in rows}


def shape_columns(
    results: TuningResults, entries: Sequence[ShapeLine], sizes: list[str]
) -> list[Column[ShapeLine]]:
    """Beyond the shape and its time, only what tells rows apart."""
    columns = [Column("", _status, lambda status: MARKS[status][0], _status_style)]
    if len(kernels := short_kernels(entries)) > 1:
        columns.append(
            Column("kernel", lambda entry: kernels.get(entry.row.full_name), flexible=True)
        )
    columns += map(_size_column, sizes)
    if len({(entry.key[0], entry.row.full_name) for entry in entries}) < len(entries):
        columns.append(_key_column(entries))
    columns.append(Column("ms", lambda entry: entry.row.ms, milliseconds, _settled, right=True))
    winners = [entry.row.config for entry in entries if entry.row.config]
    tuned = varying_names(list(results.plan.configs)) or names_of(map(essentials, winners))
    differing = varying_names(winners)
    columns += (_winner_column(name, optional=name not in differing) for name in tuned)
    columns += map(_speedup_column, dict.fromkeys(n for e in entries for n in e.row.speedups))
    return [
        *columns,
        Column("tried", lambda entry: len(entry.line.tries) or None, right=True, optional=True),
        Column("status", _status, style=_status_style, optional=True),
    ]


def candidate_columns(line: RowHistory) -> list[Column[ConfigTiming]]:
    configs, best = [tried.config for tried in line.tries], line.row.ms

    def verdict(tried: ConfigTiming) -> str:
        if tried.failure:
            return f"✗ {tried.failure}"
        slower = f"+{tried.ms / best - 1:.0%}" if tried.ms and best else ""
        rank = "★ best" if tried.config == line.row.config else slower
        return rank + ", reused" * (tried.reused and not tried.times)

    def field(name: str) -> Column[ConfigTiming]:
        return Column(_short(name), lambda tried: tried.config.get(name), right=True)

    usage: list[Column[ConfigTiming]] = [
        Column("regs", lambda tried: tried.registers, right=True, optional=True),
        Column("spills", lambda tried: tried.spills, right=True, optional=True),
    ]
    return [
        Column("ms", lambda tried: tried.ms, milliseconds, right=True),
        *map(field, varying_names(configs) or names_of(map(essentials, configs))),
        *(usage if any(tried.registers for tried in line.tries) else ()),
        Column("result", verdict, style=lambda t: look.BAD if t.failure else "", flexible=True),
    ]


def key_parts(entry: ShapeLine) -> list[str]:
    return re.findall(r"[^\s,'()]+", entry.row.key)


def _key_column(entries: Sequence[ShapeLine]) -> Column[ShapeLine]:
    """In brief, a key is the parts of it that not every key has at that place."""

    keys = [key_parts(entry) for entry in entries if entry.row.key]
    shared = {at for at, column in enumerate(zip(*keys, strict=False)) if len(set(column)) == 1}

    def brief(entry: ShapeLine) -> str:
        own = (part for at, part in enumerate(key_parts(entry)) if at not in shared)
        return " ".join(part.removeprefix("torch.") for part in own)

    return Column("key", lambda entry: entry.row.key, brief=brief)


def _size_column(name: str) -> Column[ShapeLine]:
    return Column(name, lambda entry: entry.row.shape.get(name), right=True)


def _winner_column(name: str, *, optional: bool) -> Column[ShapeLine]:
    def value(entry: ShapeLine) -> object:
        config: Point = entry.row.config or {}
        return config.get(name)

    return Column(_short(name), value, style=_settled, right=True, optional=optional)


def _speedup_column(name: str) -> Column[ShapeLine]:
    def value(entry: ShapeLine) -> float | None:
        return entry.row.speedups.get(name)

    return Column(f"×{name}", value, "{:.3g}".format, _settled, right=True, optional=True)


def _short(name: str) -> str:
    """BLOCK_SIZE_M is BM, and num_warps is warps."""
    return re.sub(r"^(B|G)(?:LOCK|ROUP)(?:_SIZE)?_(\w)$", r"\1\2", name).removeprefix("num_")


def _status(entry: ShapeLine) -> str:
    return entry.row.status


def _status_style(entry: ShapeLine) -> str:
    return MARKS[entry.row.status][1]


def _settled(entry: ShapeLine) -> str:
    return "" if entry.row.has_winner else look.MUTED
