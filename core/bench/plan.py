"""What a sweep would do here, with nothing run."""

import os
from dataclasses import dataclass

from mpconsole.core.bench.capacity import Capacity, usable_host_memory
from mpconsole.core.bench.selection import Selection
from mpconsole.core.bench.sources import read_source, sweep_of
from mpconsole.core.bench.spec import BenchSpec
from mpconsole.core.bench.sweep import Entry
from mpconsole.core.bench.work import Unfit
from mpconsole.core.devices.cards import find_cards
from mpconsole.core.devices.slots import slots_for
from mpconsole.core.errors import InputError
from mpconsole.core.units import byte_size, plural

MAX_EXAMINED = 10_000  # of a sweep with more cases, about this many are looked at

_GPUS = ("cuda", "rocm")  # on other cards, PyTorch runs the built-ins on the CPU


@dataclass
class EntryPlan:
    entry: Entry
    cases: Selection
    examined: int = 0
    memory: float = 0  # the most that one rank of one case needs
    ranks: int = 0
    unfit: int = 0  # of the examined cases
    reason: str = ""  # of the first of them

    @property
    def skipped(self) -> int:
        """An estimate if not every case was examined."""
        return round(self.unfit * len(self.cases) / self.examined) if self.unfit else 0

    def cells(self) -> tuple[str, ...]:
        about = "~" * (0 < self.examined < len(self.cases))
        own = self.entry.function and f"your own {self.entry.function}"
        return (
            self.entry.name,
            f"{len(self.cases):,}",
            str(self.ranks or ""),
            about + byte_size(self.memory) if self.memory else "",
            f"{about}{self.skipped:,}" if self.unfit else "",
            self.entry.error or own or self.reason,
        )


@dataclass
class Plan:
    HEADER = ("benchmark", "cases", "ranks", "memory", "skipped", "note")

    entries: list[EntryPlan]
    warnings: tuple[str, ...]
    place: str

    def total(self) -> str:
        cases = sum(len(plan.cases) for plan in self.entries)
        left_out = sum(len(p.cases) if p.entry.error else p.skipped for p in self.entries)
        return f"{cases:,} cases, {cases - left_out:,} to run on {self.place}"


def plan_sweep(spec: BenchSpec) -> Plan:
    sweep = sweep_of(read_source(spec))
    selection = Selection.parse(spec.cases, sweep.count)
    capacity, place = _capacity(spec)
    stride = -(-len(selection) // MAX_EXAMINED) | 1  # odd, so as not to fall in step with an axis
    plans = [EntryPlan(e, selection.within(e.first, e.count)) for e in sweep.entries]
    devices = capacity.all_devices(spec.ranks) if capacity else spec.ranks or 1
    for plan in plans:
        _examine(plan, stride, capacity, devices)
    return Plan(plans, sweep.warnings, place)


def _capacity(spec: BenchSpec) -> tuple[Capacity | None, str]:
    if spec.ray is not None:
        return None, "the cluster, whose hosts each skip what they cannot fit"
    env = {**os.environ, **spec.env}
    names = {name for slot in slots_for(spec.devices, env).slots for name in slot.name.split(",")}
    gpus = [c.reading for c in find_cards(env).visible if c.name in names and c.vendor in _GPUS]
    memory = min((gpu.memory_total or 0 for gpu in gpus), default=0)
    capacity = Capacity(usable_host_memory(), len(gpus), memory)
    if gpus:
        return capacity, f"{len(gpus)} {plural('GPU', len(gpus))}"
    return capacity, f"the CPU, with {byte_size(capacity.host_memory)} to use"


def _examine(plan: EntryPlan, stride: int, capacity: Capacity | None, devices: int) -> None:
    entry = plan.entry
    if entry.builtin is None:
        return
    for span in plan.cases.spans:
        for number in sorted(span[::-stride]):  # from the last, which tends to be the largest
            plan.examined += 1
            try:
                work = entry.builtin.problem(entry.parameters(number - entry.first), devices).work()
                plan.memory = max(plan.memory, work.memory)
                plan.ranks = max(plan.ranks, work.ranks)
                if capacity:
                    capacity.require(work)
            except (Unfit, InputError) as reason:
                plan.unfit += 1
                plan.reason = plan.reason or f"case {number}: {reason}"
