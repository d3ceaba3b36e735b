"""The tabs. A view's module is imported when its tab is first shown."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mpconsole.tui.console.run_view import RunView


@dataclass(frozen=True)
class Tab:
    title: str
    module: str
    view: str

    def view_class(self) -> "type[RunView]":
        module = import_module(f"mpconsole.tui.console.{self.module}")
        return getattr(module, self.view)  # type: ignore[no-any-return]


# A kind of run is shown in the tab of its name.
TABS = {
    "search": Tab("Search", "search.view", "SearchView"),
    "tune": Tab("Autotune", "autotune.view", "AutotuneView"),
    "bench": Tab("Bench", "bench.view", "BenchView"),
    "runs": Tab("Runs", "runs.view", "RunsView"),
}
