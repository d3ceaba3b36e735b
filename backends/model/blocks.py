"""The block runner: layers are the outer loop, and windows the inner.

A *block* is a run of a model's stages. A pass holds a block's matrices, takes every batch through
it, and drops them. A model that fits its budget is resident: its blocks are longer, and nothing is
dropped.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from mpconsole.backends.model import deferred, shards
from mpconsole.backends.model.activations import Activations
from mpconsole.backends.model.allocator import return_freed_memory
from mpconsole.backends.model.matrices import Matrix
from mpconsole.backends.model.model import Config, LoadedModel, Output
from mpconsole.backends.model.windows import Batch, Windows
from mpconsole.backends.serving import progress
from mpconsole.core.files import cache
from mpconsole.core.measure.memory import BATCH_TOKENS, LOGIT_ROWS, Budget, kept_cuts


@dataclass(frozen=True)
class Lane:
    """One config on one set of windows. Lanes of one pass share the reading of each block."""

    config: Config
    windows: Windows
    # Its blocks' outputs may be kept, for a later lane to start from, in place of this chunk's.
    kept_as: int | None = None


class Runner:
    def __init__(self, model: LoadedModel, budget: Budget, scratch: Path) -> None:
        self.model = model
        self.budget = budget
        self.scratch = scratch
        self.outputs = Activations(scratch, model.device, budget.outputs)
        self._kept: dict[int, set[str]] = {}  # the keys of outputs, by chunk
        self._held: list[Matrix] = []

    def blocks(self, size_of: Callable[[range], float], room: float) -> list[range]:
        """Of a resident model, as long as `room` allows. Of any other, as short as can be.

        They are filled from the end, since the last is the one that a sweep computes only once.
        """
        edges = [0, *self.model.cuts, self.model.stages.stop]
        *others, last = (range(*pair) for pair in pairwise(edges))
        blocks, taken = [last], size_of(last)
        for block in reversed(others):
            if self.budget.resident and taken + (size := size_of(block)) <= room:
                blocks[0], taken = range(block.start, blocks[0].stop), taken + size
            else:
                blocks.insert(0, block)
                taken = size_of(block)
        return blocks

    def batches(self, windows: Windows, tokens: int = BATCH_TOKENS) -> list[Batch]:
        """Larger where a block cannot be held, since each batch then reads it again."""
        return windows.batches(tokens * self.budget.batch_factor)

    def visit(self, blocks: Sequence[range]) -> Iterator[range]:
        """Each in turn, while the next is read from disk. Matrices are dropped in between."""
        for block, following in zip(blocks, [*blocks[1:], range(0)], strict=False):
            if not self.budget.resident:
                recipes = (matrix.recipe for matrix in self.model.matrices_of(following))
                shards.read_ahead(one for recipe in recipes for one in deferred.sources(recipe))
            try:
                yield block
            finally:
                self.drop()

    def hold(self, matrices: Iterable[Matrix], more_room: int = 0) -> None:
        """At their settings: as many as there is room for, the smallest first."""
        room = self.budget.weights + more_room
        for matrix in sorted(matrices, key=lambda each: each.weight.elements):
            room -= matrix.weight.elements * matrix.dtype.itemsize
            is_unused = matrix in self.model.routers and matrix.setting.cast is None
            if (room >= 0 or self.budget.resident) and not is_unused:
                matrix.hold()
                self._held.append(matrix)

    def hold_block(self, block: range, *, with_head: bool = False) -> None:
        model = self.model
        own = (m for m in model.matrices_of(block) if with_head or m is not model.head)
        self.hold([*model.prologue, *own])

    def drop(self) -> None:
        if not self.budget.resident:
            for matrix in self._held:
                matrix.drop()
        self._held.clear()

    @contextmanager
    def holding_all(self, more_room: int = 0) -> Iterator[None]:
        """For writing, where each token takes every block. Those that do not fit are read again."""
        if self.budget.resident or more_room:
            self.hold([*self.model.prologue, *self.model.matrices_of(self.model.stages)], more_room)
        try:
            yield
        finally:
            self.drop()

    @contextmanager
    def holding_heads(self, lanes: int) -> Iterator[int]:
        """The head as it is set, and unrounded. Gives how many pieces of logits to make at once:
        many, where there is no room to hold both, since each time reads them again."""
        heads = [head for head in (self.model.head, self.model.unrounded_head) if head]
        needed = sum(head.weight.elements for head in heads) * torch.float32.itemsize
        if not (self.budget.resident or needed <= self.budget.weights):
            piece = (lanes + 1) * LOGIT_ROWS * heads[0].outputs * torch.float32.itemsize
            yield max(1, (self.budget.weights + self.budget.spare) // piece)
            return
        self.hold(heads)
        try:
            yield 1
        finally:
            self.drop()

    def forward(self, lanes: Sequence[Lane], label: str) -> list[Tensor]:
        """For each lane, what reaches the head: [scored tokens, width]."""
        model = self.model
        wanted = kept_cuts(model.inventory, self.budget, max(lane.windows.size for lane in lanes))
        spacing = -(-len(model.stages) // (wanted + 1))
        blocks = self.blocks(len, spacing)
        stops = {block.stop for block in blocks[:-1] if self._is_stop(block, spacing)}
        walks = [_Walk(self, lane.config, self._batches_of(lane), blocks) for lane in lanes]
        starts = {key for walk in walks for key in walk.keys(walk.reached)}
        for lane, walk in zip(lanes, walks, strict=True):
            if lane.kept_as is not None:
                stale = self._kept.get(lane.kept_as, set())
                self._kept[lane.kept_as] = {key for stop in stops for key in walk.keys(stop)}
                self._release(stale - starts)  # a lane has yet to start from those
                break
        done = 0
        total = sum(len(walk.batches) * (len(model.stages) - walk.reached) for walk in walks)
        progress(label, 0, total)
        for block in self.visit([b for b in blocks if b.start >= min(w.reached for w in walks)]):
            due = [walk for walk in walks if walk.reached == block.start]
            for walk in due:
                for _ in walk.through(block):
                    progress(label, done := done + len(block), total)
            for walk in due:  # two lanes that begin alike have the same keys
                self._release(walk.keys(block.start))
        head_inputs = [torch.cat(list(walk.outputs(walk.reached))).float() for walk in walks]
        for walk in walks:
            self._release(walk.keys(walk.reached))
        return_freed_memory()
        return head_inputs

    def walk(self, config: Config, batches: Sequence[Batch], blocks: Sequence[range]) -> "_Walk":
        return _Walk(self, config, batches, blocks)

    def _is_stop(self, block: range, spacing: int) -> bool:
        return self.budget.resident or block.stop // spacing > block.start // spacing

    def _batches_of(self, lane: Lane) -> list[Batch]:
        precisions = {setting.precision for setting in lane.config.settings.values()}
        # A scale for a whole tensor is taken from each batch, so those must stay as they are.
        by_batch = any(
            own and own.activations in ("fp8_tensor", "fp8_block", "nvfp4") for own in precisions
        )
        return lane.windows.batches() if by_batch else self.batches(lane.windows)

    def _release(self, keys: Iterable[str]) -> None:
        for key in set(keys).difference(*self._kept.values()):
            del self.outputs[key]


class _Walk:
    """One config's batches on their way through the blocks, from the last that has been done."""

    def __init__(
        self, runner: Runner, config: Config, batches: Sequence[Batch], blocks: Sequence[range]
    ) -> None:
        self.batches = batches
        self._runner, self._config = runner, config
        model = runner.model

        def described(matrices: Iterable[Matrix]) -> list[object]:
            return [
                str(config.settings.get(matrix)) for matrix in matrices if matrix is not model.head
            ]

        texts = [batch.digest for batch in batches]
        substitutes: dict[int | None, list[str]] = defaultdict(list)
        for name, substitute in config.parameters.items():
            substitutes[model.layer_of(name)].append(f"{name} {substitute}")
        arithmetic = str(config.kv_cache), str(model.wiring.dtype), config.in_bfloat16
        state = cache.digest(texts, arithmetic, described(model.prologue), substitutes[None])
        self._states = {}
        for stage in model.stages:
            matrices = model.matrices_of(range(stage, stage + 1))
            state = cache.digest(state, described(matrices), substitutes[stage])
            self._states[stage + 1] = state
        self.reached = max((b.stop for b in blocks if self.has(b.stop)), default=0)

    def keys(self, cut: int) -> list[str]:
        return [f"{self._states[cut]}-{n}" for n in range(len(self.batches))] if cut else []

    def has(self, cut: int) -> bool:
        return all(key in self._runner.outputs for key in self.keys(cut))

    def outputs(self, cut: int) -> Iterator[Output]:
        """For each batch, what reaches this cut."""
        if not cut:
            return iter([None] * len(self.batches))
        return (self._runner.outputs[key] for key in self.keys(cut))

    def through(self, block: range) -> Iterator[None]:
        """Yields after each batch."""
        runner, self.reached = self._runner, block.stop
        if self.has(block.stop):
            yield from (None for _ in self.batches)
            return
        model = runner.model
        model.apply(self._config)
        steps = zip(self.batches, self.outputs(block.start), self.keys(block.stop), strict=True)
        with model.halved() if self._config.in_bfloat16 else nullcontext():
            runner.hold_block(block)
            for batch, before, key in steps:
                with model.autocast():
                    runner.outputs[key] = model.run(batch, block, before)
                yield
