"""The texts beyond a trial's own windows: further corpora, and long windows.

A long window is made of the trials' windows, end to end, and the same tokens are scored. So where a
figure differs there, the position is the cause, and not the text.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.measure.preflight import inspected
from mpconsole.core.measure.protocol import FitLongWindow, LongWindow, Measure, Setup
from mpconsole.core.measure.spec import TrialSpec
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.runs.intake import FURTHER_INTAKES
from mpconsole.core.runs.run import Run

_FEWEST_JOINED = 4  # or its far half would be a single window


@dataclass(frozen=True)
class Texts:
    name: str  # of the trials' own
    further: Mapping[str, Setup]  # by name
    joined: int = 0  # the windows in a long one; 0 if there is none

    @staticmethod
    async def of(
        run: Run, spec: TrialSpec, emulator: EmulatorClient, inventory: Inventory
    ) -> "Texts":
        setup, name = emulator.setup, next(iter(spec.corpora), "the default text")
        named = spec.further_texts(setup.for_text()).items()
        further = {name: emulator.on_text(text) for name, text in named}
        if further:
            run.note(FURTHER_INTAKES, [inspected(text).intake for text in further.values()])
        wanted = min(spec.long_tokens // setup.window_tokens, setup.most_windows)
        if inventory.task != "causal" or setup.protocol != "windows" or wanted < _FEWEST_JOINED:
            return Texts(name, further)
        request = FitLongWindow(setup, spec.long_tokens, setup.memory)
        fit = await emulator.ask("long windows", request, LongWindow, LongWindow.is_whole)
        if not fit.is_whole() and fit.without_limit >= _FEWEST_JOINED:
            short, long = (n * setup.window_tokens for n in (max(fit.joined, 1), fit.without_limit))
            run.warn(f"memory allows a window of {short:,} tokens, so none of {long:,} is checked")
        return Texts(name, further, fit.joined if fit.joined >= _FEWEST_JOINED else 0)

    def long_window(self, request: Measure, number: int) -> Measure:
        picked = tuple(range(number * self.joined, (number + 1) * self.joined))
        return replace(request, picked=picked, joined=self.joined, start=0, stop=1)
