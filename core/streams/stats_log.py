"""nvdlfw_inspect's statistics log, finished or still growing, in memory that does not grow."""

import codecs
import math
import os
import re
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from mpconsole.core.errors import InputError
from mpconsole.core.files.reading import MIB
from mpconsole.core.streams.lines import MAX_LINE_BYTES, log_encoding

MAX_POINTS = 256
MAX_SERIES = 100_000

_READING = re.compile(
    r"(?<!\S)(\S+)[ \t]+iteration=(\d{1,18})[ \t]+"
    r"value=([-+]?(?:nan|inf|\d+\.?\d*(?:e[-+]?\d+)?))(?![\w.,])",
    re.IGNORECASE,
)
# The logger writes four decimals, so a last line with no newline shows whether it is whole.
_WHOLE_ENDING = re.compile(r"value=[-+]?(nan|inf|\d+\.\d{4})\s*$")
# Layers and statistics both have underscores in their names; only the tensor's word divides them.
_NAME = re.compile(r"(.+)_(activation|weight|gradient|output|dgrad|wgrad)_(.+)")
_LOG_FOLDER = "nvdlfw_inspect_statistics_logs"


@dataclass
class Statistic:
    """One statistic over time. `points` is thinned evenly, and always ends with the latest."""

    points: list[tuple[int, float]] = field(default_factory=list)
    count: int = 0
    not_finite: int = 0
    low: float = math.inf
    high: float = -math.inf
    _stride: int = 1

    def add(self, iteration: int, value: float) -> None:
        if (self.count - 1) % self._stride:
            self.points.pop()  # it was kept only for being the latest
        if len(self.points) == MAX_POINTS:
            self.points, self._stride = self.points[::2], self._stride * 2
        self.points.append((iteration, value))
        self.count += 1
        if math.isfinite(value):
            self.low, self.high = min(self.low, value), max(self.high, value)
        else:
            self.not_finite += 1

    @property
    def first(self) -> float:
        return self.points[0][1]

    @property
    def latest(self) -> float:
        return self.points[-1][1]


@dataclass
class TensorStats:
    layer: str
    tensor: str
    series: dict[str, Statistic] = field(default_factory=dict)

    @property
    def underflow(self) -> float:
        """The worst of the latest underflow figures: infinite for a NaN, and -1 for none."""
        latest = [series.latest for name, series in self.series.items() if is_underflow(name)]
        return max((math.inf if math.isnan(value) else value for value in latest), default=-1.0)


class StatsLog:
    def __init__(self, path: Path) -> None:
        """`path` is the log, or a folder above it, of which the lowest rank's log is read."""
        self.path = _log_in(path) if path.is_dir() else path
        self._restart(0)

    def _restart(self, inode: int) -> None:
        self.iteration: int | None = None
        self.behind = False  # whether the last read stopped short of the end
        self._rows: dict[tuple[str, str], TensorStats] = {}
        self._series: dict[str, Statistic | None] = {}
        self._inode, self._offset, self._tail = inode, 0, ""
        self._decoder: codecs.IncrementalDecoder | None = None

    def read_more(self, limit: int = MIB) -> bool:
        """Take in up to `limit` new bytes, and say whether there were any."""
        try:
            if self.path.is_fifo() or self.path.is_char_device():
                raise InputError(f"{self.path} is not a regular file: save the log to one")
            with self.path.open("rb") as file:
                status = os.fstat(file.fileno())
                replaced = status.st_ino != self._inode or status.st_size < self._offset
                if replaced:
                    self._restart(status.st_ino)
                file.seek(self._offset)
                data = file.read(limit)
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None
        self.behind = len(data) == limit
        if data:
            self._take(data)
        return replaced or bool(data)

    def rows(self) -> list[TensorStats]:
        """One a layer and tensor, the worst underflow first."""
        return sorted(self._rows.values(), key=lambda row: -row.underflow)

    def statistics(self) -> list[str]:
        """Their names, those of underflow first."""
        names = dict.fromkeys(name for row in self._rows.values() for name in row.series)
        return sorted(names, key=lambda name: not is_underflow(name))

    def shared_prefix(self) -> str:
        """What all layer names start with, short of the layer's number."""
        columns = zip(*(layer.split(".")[:-1] for layer, _ in self._rows), strict=False)
        shared = takewhile(lambda parts: len(set(parts)) == 1 and not parts[0].isdigit(), columns)
        return "".join(f"{parts[0]}." for parts in shared)

    def _take(self, data: bytes) -> None:
        self._offset += len(data)
        self._decoder = self._decoder or codecs.getincrementaldecoder(log_encoding(data))("replace")
        text = self._tail + self._decoder.decode(data)
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        if _WHOLE_ENDING.search(text, end):
            end = len(text)
        self._tail = text[end:][-MAX_LINE_BYTES:]
        for name, iteration, value in _READING.findall(text, 0, end):
            if series := self._series[name] if name in self._series else self._begin(name):
                self.iteration = int(iteration)
                series.add(self.iteration, float(value))

    def _begin(self, name: str) -> Statistic | None:
        if len(self._series) == MAX_SERIES:
            raise InputError(f"{self.path} has more than {MAX_SERIES:,} different statistics")
        series = None
        if parts := _NAME.fullmatch(name):
            layer, tensor, statistic = parts.groups()
            row = self._rows.setdefault((layer, tensor), TensorStats(layer, tensor))
            series = row.series[statistic] = Statistic()
        self._series[name] = series
        return series


def read_stats(path: Path) -> StatsLog:
    """The log as far as it has been written."""
    log = StatsLog(path)
    while log.read_more():
        pass
    if not log.rows():
        raise InputError(f"{log.path} has no lines of LAYER_TENSOR_STAT iteration=N value=X")
    return log


def is_underflow(statistic: str) -> bool:
    return "underflow" in statistic.lower()


def _log_in(folder: Path) -> Path:
    for pattern in (f"rank_*/{_LOG_FOLDER}/*.log", f"{_LOG_FOLDER}/*.log", "nvdlfw_inspect*.log"):
        if logs := list(folder.glob(pattern)):
            return min(logs, key=lambda log: (len(str(log)), log))
    raise InputError(f"{folder} holds no {_LOG_FOLDER}: name the log file itself")
