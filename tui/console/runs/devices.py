"""The devices of this host: who holds each, with load and memory where they are known."""

from mpconsole.core.devices.host import DeviceStatus
from mpconsole.tui.console import look
from mpconsole.tui.console.device_watch import DeviceWatch
from mpconsole.tui.console.widgets.columns import Column
from mpconsole.tui.console.widgets.table import Rows

_COLUMNS: list[Column[DeviceStatus]] = [
    Column("device", lambda device: device.name),
    Column("model", lambda device: device.model, style=look.MUTED, flexible=True),
    Column(
        "held by",
        lambda device: str(device.holder or "nobody"),
        style=lambda device: look.ACCENT if device.holder else look.MUTED,
    ),
    Column("load", lambda device: device.load, "{:.0f} %".format, right=True),
    Column("memory", lambda device: device.memory, right=True, optional=True),
]


class DevicePane(Rows[DeviceStatus]):
    CURSOR_OUTLASTS_FOCUS = False

    def __init__(self) -> None:
        super().__init__(
            "Devices", _COLUMNS, lambda device: device.name, empty="Looking…", id="devices"
        )

    def show(self, watch: DeviceWatch) -> None:
        watch.want_readings()
        self.set_title(" · ".join(["Devices", *watch.problems]))
        if watch.devices != self.rows:
            self.set_rows(watch.devices)
