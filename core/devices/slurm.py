"""What Slurm gave a job. On a node with no device isolation, a job sees other jobs' cards too."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

_JOB = "SLURM_JOB_ID"
_GPU_NUMBERS = ("SLURM_STEP_GPUS", "SLURM_JOB_GPUS")  # as the node counts them; a step's come first
_GPU_COUNT = "SLURM_GPUS_ON_NODE"
_CORES = "SLURM_CPUS_ON_NODE"

VARIABLES = (_JOB, *_GPU_NUMBERS, _GPU_COUNT, _CORES)


@dataclass(frozen=True)
class Allocation:
    """A job's part of one node."""

    job: str
    numbers: frozenset[int]  # of its cards, where Slurm tells them
    count: int  # of its cards
    cores: int

    def places(self, cards: int, *, listed: bool, node_cores: int) -> set[int]:
        """Which of the node's cards are the job's. `listed` is whether a variable names some."""
        every = set(range(cards))
        if self.count >= cards:  # the node shows it no others, and so numbers them from 0
            return every
        if self.numbers and self.numbers <= every:
            return set(self.numbers)
        # Where Slurm manages no cards, a job has them only if it leaves no core to another job.
        has_the_node = not self.count and self.cores >= node_cores
        return every if listed or has_the_node else set()


def allocation(env: Mapping[str, str]) -> Allocation | None:
    """None outside a job."""
    if _JOB not in env:
        return None
    listing = next(filter(None, map(env.get, _GPU_NUMBERS)), "")
    numbers = frozenset(map(int, re.findall(r"\d+", listing)))
    count = len(numbers) or _count(env, _GPU_COUNT)
    return Allocation(env[_JOB], numbers, count, _count(env, _CORES))


def _count(env: Mapping[str, str], variable: str) -> int:
    value = env.get(variable, "")
    return int(value) if value.isdecimal() else 0
