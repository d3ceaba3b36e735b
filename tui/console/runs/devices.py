"""Every host's devices: who holds each, and its load and memory of late."""

from collections.abc import Iterable

from mpconsole.core.devices.host import DeviceStatus
from mpconsole.tui.console import look
from mpconsole.tui.console.activity import DeviceLine, DeviceWatch
from mpconsole.tui.console.widgets.columns import Column
from mpconsole.tui.console.widgets.table import Rows


def _memory_percent(device: DeviceStatus) -> float | None:
    used, total = device.memory_used, device.memory_total
    return 100 * used / total if used is not None and total else None


def _trend(percents: Iterable[float | None]) -> str:
    """A bar for each reading, and then the last as a number."""
    known = [min(100.0, percent) for percent in percents if percent is not None]
    bars = "".join(look.bar(percent / 100) for percent in known)
    return f"{bars} {known[-1]:3.0f} %" if known else ""


_COLUMNS: list[Column[DeviceLine]] = [
    Column("device", lambda line: line.now.name),
    Column(
        "held by",
        lambda line: str(line.now.holder or "nobody"),
        style=lambda line: look.ACCENT if line.now.holder else look.MUTED,
        flexible=True,
    ),
    Column("load", lambda line: _trend(then.load for then in line.history), right=True),
    Column("memory", lambda line: _trend(map(_memory_percent, line.history)), right=True),
    Column("model", lambda line: line.now.model, style=look.MUTED, flexible=True, optional=True),
    Column("in use", lambda line: line.now.memory, style=look.MUTED, right=True, optional=True),
]


class DevicePane(Rows[DeviceLine]):
    CURSOR_OUTLASTS_FOCUS = False

    def __init__(self) -> None:
        super().__init__(
            "Devices", _COLUMNS, lambda line: line.now.name, empty="Looking…", id="devices"
        )

    def show(self, watch: DeviceWatch) -> None:
        watch.want_readings(everywhere=True)
        self.set_title(" · ".join(["Devices", *watch.problems]))
        if (lines := watch.lines) != self.rows:
            self.set_rows(lines)
