"""What a sweep would do here, and whether a case fits, decided before anything is allocated."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from mpconsole.core.bench.spec import BenchSpec, read_sweep_file
from mpconsole.core.bench.sweep import Entry, sweep_of
from mpconsole.core.bench.work import Unfit, Work
from mpconsole.core.devices.cards import has_tpu
from mpconsole.core.devices.host import torch_gpus
from mpconsole.core.devices.memory import usable_host_memory
from mpconsole.core.devices.slots import names_cpu, slots_for
from mpconsole.core.devices.vendors import CardReport
from mpconsole.core.errors import InputError
from mpconsole.core.quantities import Ranges, byte_size, plural

MAX_CPU_RANKS = 8
DEFAULT_CPU_RANKS = 2  # what "all devices" means where there is no GPU
_USABLE_DEVICE_SHARE = 0.95
_SCRATCH = 64e6  # chunks of random values, and the libraries' work space
_PROCESS = 300e6  # a further rank, with PyTorch loaded

MAX_EXAMINED = 10_000  # of a sweep with more cases, about this many are looked at


class Capacity(msgspec.Struct, frozen=True):
    host_memory: float
    gpus: int = 0
    gpu_memory: float = 0  # free on each; 0 where that is not known

    def all_devices(self, asked: int | None) -> int:
        return asked or self.gpus or DEFAULT_CPU_RANKS

    def require(self, work: Work) -> None:
        if work.device >= max(1, self.gpus):
            raise Unfit(f"needs device {work.device}, and the run has {max(1, self.gpus)}")
        if work.ranks > (self.gpus or MAX_CPU_RANKS):
            limit = (
                f"the run has {self.gpus} GPUs"
                if self.gpus
                else f"a CPU runs up to {MAX_CPU_RANKS}"
            )
            raise Unfit(f"needs {work.ranks} ranks on one host, and {limit}")
        on_host = work.host_memory + (work.ranks - 1) * _PROCESS
        if not self.gpus:
            on_host += work.ranks * (work.memory + _SCRATCH)
        elif self.gpu_memory:
            _require_bytes(work.memory + _SCRATCH, self.gpu_memory * _USABLE_DEVICE_SHARE, "GPU")
        _require_bytes(on_host, self.host_memory, "host")


def _require_bytes(needed: float, free: float, place: str) -> None:
    if needed > free:
        raise Unfit(
            f"needs about {byte_size(needed)} of {place} memory, and {byte_size(free)} is free"
        )


@dataclass
class EntryPlan:
    entry: Entry
    cases: Ranges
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
class SweepPlan:
    HEADER = ("benchmark", "cases", "ranks", "memory", "skipped", "note")

    entries: list[EntryPlan]
    warnings: tuple[str, ...]
    place: str

    def total(self) -> str:
        cases = sum(len(plan.cases) for plan in self.entries)
        left_out = sum(len(p.cases) if p.entry.error else p.skipped for p in self.entries)
        return f"{cases:,} cases, {cases - left_out:,} to run on {self.place}"


def refuse_idle_tpu(env: Mapping[str, str]) -> None:
    """For built-ins that are about to run on the CPU, though nobody has asked for that."""
    if has_tpu(env):
        raise InputError(
            "this host has a TPU, which PyTorch cannot use, so the built-ins would measure its CPU"
            ": run JAX functions with --map and --python, or ask for that with --devices cpu"
        )


def check_device(spec: BenchSpec) -> None:
    """As far as it is known here. Other hosts' workers see to it themselves."""
    env = {**os.environ, **spec.env}
    if not (spec.remote or names_cpu(spec.devices)) and has_tpu(env) and not _gpus(spec):
        refuse_idle_tpu(env)


def plan_sweep(spec: BenchSpec) -> SweepPlan:
    sweep = sweep_of(read_sweep_file(spec))
    selection = sweep.select(spec.cases)
    capacity, place = _capacity(spec)
    stride = -(-len(selection) // MAX_EXAMINED) | 1  # odd, so as not to fall in step with an axis
    plans = [EntryPlan(e, selection.within(e.first, e.count)) for e in sweep.entries]
    devices = capacity.all_devices(spec.ranks) if capacity else spec.ranks or 1
    for plan in plans:
        _examine(plan, stride, capacity, devices)
    return SweepPlan(plans, sweep.warnings, place)


def _capacity(spec: BenchSpec) -> tuple[Capacity | None, str]:
    if spec.remote:
        return None, "other hosts, which each skip what they cannot fit"
    gpus = _gpus(spec)
    memory = min((gpu.memory_total or 0 for gpu in gpus), default=0)
    capacity = Capacity(usable_host_memory(), len(gpus), memory)
    if gpus:
        return capacity, f"{len(gpus)} {plural('GPU', len(gpus))}"
    return capacity, f"the CPU, with {byte_size(capacity.host_memory)} to use"


def _gpus(spec: BenchSpec) -> list[CardReport]:
    env = {**os.environ, **spec.env}
    names = {name for slot in slots_for(spec.devices, env).slots for name in slot.name.split(",")}
    return [card.reading for card in torch_gpus(env) if card.name in names]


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
