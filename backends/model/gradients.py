"""How much the model's predictions depend on each matmul's outputs, from a reverse sweep.

A forward pass keeps what reaches each block or, of much text, every few blocks. Then each block,
from the last, is computed again and differentiated. No weight gets a gradient.

The gradients have the covariance of those from labels sampled at the scored positions, so the mean
of (gradient . change in outputs)^2 / 2 is the KL divergence that the change causes.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import count, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mpconsole.backends.formats import noise
from mpconsole.backends.formats.blocks import cached_rows
from mpconsole.backends.model.activations import Activations
from mpconsole.backends.model.allocator import return_freed_memory
from mpconsole.backends.model.blocks import Runner
from mpconsole.backends.model.kv_cache import Side
from mpconsole.backends.model.matrices import Matrix
from mpconsole.backends.model.model import Config, Output, each_tensor
from mpconsole.backends.model.seeds import text_seed, token_seeds
from mpconsole.backends.model.windows import Batch
from mpconsole.backends.serving import progress
from mpconsole.core.files import cache
from mpconsole.core.measure.memory import LOGIT_ROWS, layers_graph_bytes, sweep_spacing

_FORWARD, _REVERSE = 1, 3  # a block's share of the time, for the progress bar


class Call(NamedTuple):
    """One matmul. Its tensors may be bfloat16."""

    inputs: Tensor  # [tokens, in]
    gradient: Tensor  # at its outputs, [tokens, out]
    windows: Tensor  # [tokens]: the row of the batch that each is from, or 0 where that is unknown
    batch: int


class Cached(NamedTuple):
    """The keys, or the values, that a layer writes to its cache."""

    states: Tensor
    gradient: Tensor
    layer: int
    side: Side
    batch: int


class Observer(ABC):
    """Sees a matrix's calls as they come if there is room for it, or else together afterwards."""

    matrices: Collection[Matrix]
    working_bytes = 0  # that `finish` needs
    sees_kv = False

    def __init__(self) -> None:
        self.results: dict[str, Tensor] = {}  # by matrix. They are kept for a resume

    @abstractmethod
    def nbytes(self, matrix: Matrix) -> int:
        """What it holds for a matrix, from its first call to its finish."""

    @abstractmethod
    def add(self, matrix: Matrix, expert: int, calls: Iterable[Call], *, last: bool) -> None:
        """With `last`, no more are to come, so it need hold nothing."""

    @abstractmethod
    def finish(self, matrix: Matrix, expert: int) -> None:
        """For every expert, in order, whether or not it was called."""

    def kept(self, matrix: Matrix, expert: int, inputs: Tensor, outputs: Tensor) -> Tensor:
        """What a call is to have as its inputs."""
        return inputs.to(outputs.dtype)

    def gradient_at(self, logits: Tensor, batch: int, first: int) -> Tensor | None:
        """For a batch's scored tokens from `first` on, to start from in place of the labels'."""
        return None

    def add_kv(self, cached: Cached) -> None:
        """Only if it `sees_kv`."""
        raise NotImplementedError


def sweep(
    runner: Runner,
    batches: Sequence[Batch],
    observer: Observer,
    seed: int,
    label: str,
    key: str,
    config: Config | None = None,
) -> None:
    """`key` names what is observed, so that a stopped sweep resumes.

    It is over the unrounded model, or else over `config` as a trial runs it. The gradient then
    passes through each cast as if it were not there.
    """
    model = runner.model
    with nullcontext() if config else model.halved():
        config = config or Config()
        model.apply(config)
        _Sweep(runner, config, batches, observer, seed, label, key).run()


class _Sweep:
    def __init__(
        self,
        runner: Runner,
        config: Config,
        batches: Sequence[Batch],
        observer: Observer,
        seed: int,
        label: str,
        key: str,
    ) -> None:
        self._runner, self._model, self._observer = runner, runner.model, observer
        self._batches, self._label = batches, label
        self._seed = text_seed(f"labels {seed}")
        self._key = cache.digest(key, seed, [batch.digest for batch in batches])
        self._observed = set(observer.matrices)
        # Their calls are carried from block to block, and observed after the last.
        self._carried = {*self._model.prologue, *self._model.shared} & self._observed
        self._room = runner.budget.spare - observer.working_bytes
        self._blocks = runner.blocks(lambda b: self._graph(b) + self._states(b), self._room)
        self._walk = runner.walk(config, batches, self._blocks[:-1])
        self._done, self._total = 0.0, 0

    def run(self) -> None:
        runner, walk, store = self._runner, self._walk, self._runner.outputs
        stop = self._resumed()
        blocks = [block for block in self._blocks if block.stop <= stop]
        tokens = sum(batch.size for batch in self._batches)
        kept = blocks[:: sweep_spacing(self._model.inventory, tokens, len(self._blocks))]
        forward = sum(len(block) for block in blocks[:-1] if not walk.has(block.stop))
        forward += sum(len(block) for block, after in pairwise(blocks) if after not in kept)
        self._total = len(self._batches) * (_FORWARD * forward + _REVERSE * stop)
        progress(self._label, 0, self._total)
        self._reach(kept[-1].start if kept else 0, kept)
        for block in runner.visit(blocks[::-1]):
            self._reach(block.start, blocks)
            self._reverse(block)
            store[self._at(block.start, "results")] = self._observer.results
            for key in (*walk.keys(block.start), *self._keys(block.stop)):
                del store[key]
        for matrix in self._carried:
            for expert in range(matrix.weight.experts):
                self._observer.add(matrix, expert, self._carried_calls(matrix, expert), last=True)
                self._observer.finish(matrix, expert)
        for key in self._keys(0):
            del store[key]

    def _reach(self, cut: int, kept: Sequence[range]) -> None:
        """From the last cut that is there, keeping what reaches the `kept` blocks on the way."""
        walk, before = self._walk, [block for block in self._blocks if block.stop <= cut]
        start = next((block.stop for block in reversed(before) if walk.has(block.stop)), 0)
        for block in self._runner.visit([block for block in before if block.start >= start]):
            for _ in walk.through(block):
                self._advance(_FORWARD * len(block))
            for key in () if block in kept else walk.keys(block.start):
                del self._runner.outputs[key]

    def _resumed(self) -> int:
        """The lowest cut above which all is done."""
        model, store = self._model, self._runner.outputs
        for cut in (block.start for block in self._blocks):
            if all(key in store for key in self._keys(cut)):
                results = store[self._at(cut, "results")]
                later = self._own(model.stages[cut:])
                if all(matrix.weight.name in results for matrix in later):
                    self._observer.results = {
                        name: each.cpu().clone() for name, each in results.items()
                    }
                    return cut
        return model.stages.stop

    def _reverse(self, block: range) -> None:
        runner, observer = self._runner, self._observer
        own = self._own(block)
        room, live = self._room - self._graph(block), set()
        for matrix in sorted(own, key=observer.nbytes):
            if observer.nbytes(matrix) <= room:
                room -= observer.nbytes(matrix)
                live.add(matrix)
        waiting = Activations(runner.scratch / "calls", self._model.device, max(room, 0), False)
        keys: dict[Matrix, dict[int, list[str]]] = {matrix: {} for matrix in own}
        numbers = count()

        def observe(matrix: Matrix, expert: int, call: Call) -> None:
            if matrix in live:
                observer.add(matrix, expert, [call], last=False)
            else:
                waiting[key := str(next(numbers))] = tuple(call)
                keys.setdefault(matrix, {}).setdefault(expert, []).append(key)

        runner.hold_block(block, with_head=True)
        for number, before in enumerate(self._walk.outputs(block.start)):
            self._differentiate(block, number, before, observe)
            self._advance((_REVERSE - 1) * len(block))
        runner.drop()
        return_freed_memory()
        for matrix in sorted(keys, key=lambda each: each not in live):
            for expert in range(matrix.weight.experts):
                if matrix not in live:
                    calls = (Call(*waiting.pop(key)) for key in keys[matrix].get(expert, ()))
                    observer.add(matrix, expert, calls, last=True)
                observer.finish(matrix, expert)
            self._advance(len(self._batches) * len(block) / len(keys))
        self._advance(0 if keys else len(self._batches) * len(block))

    def _differentiate(self, block: range, number: int, before: Output, observe: Any) -> None:
        """Leaves the gradient at the block's start, and the calls that are carried."""
        model, batch, store = self._model, self._batches[number], self._runner.outputs
        is_last = block.stop == model.stages.stop
        above, early = (None, {}) if is_last else store[self._at(block.stop, number)]
        early, uses = dict(early), count()

        def tap(
            matrix: Matrix, expert: int, inputs: Tensor, outputs: Tensor, tokens: Tensor | None
        ) -> None:
            if not (matrix in self._observed and outputs.requires_grad):
                return
            kept = self._observer.kept(matrix, expert, inputs.detach(), outputs.detach())
            windows = _windows(batch, inputs, tokens)
            # The prologue runs again with each block, and its gradient is the sum of all theirs.
            place = 0 if matrix in model.prologue else block.start
            use = _name(matrix, expert, place, next(uses)) if matrix in self._carried else None

            def on_gradient(gradient: Tensor) -> None:
                if use is None:
                    observe(matrix, expert, Call(kept, gradient, windows, number))
                else:
                    total = gradient + early[use][1] if use in early else gradient
                    early[use] = kept, total, windows, number

            outputs.register_hook(on_gradient)

        def tap_kv(states: Tensor, layer: int, side: Side) -> Tensor:
            cached, kept = states.clone(), states.detach()  # only the cache's readers count
            if model.kv_cache:
                cached += model.kv_cache(kept, layer, side) - kept
            if cached.requires_grad:
                cached.register_hook(
                    lambda gradient: self._observer.add_kv(
                        Cached(kept, gradient, layer, side, number)
                    )
                )
            return cached

        origin = torch.zeros((), device=model.device, requires_grad=True)
        before = each_tensor(before, lambda t: t.detach().requires_grad_(t.is_floating_point()))
        with torch.enable_grad(), model.wired(tap=tap):
            with model.autocast(), model.adding_to_inputs(origin):
                output = model.run(batch, block, before, tap_kv if self._observer.sees_kv else None)
            pairs = zip(
                tree_leaves(output),
                tree_leaves(self._through_head(output, number) if is_last else above),
                strict=True,
            )
            flowing = [(made, its) for made, its in pairs if its is not None and made.requires_grad]
            if flowing:
                torch.autograd.backward([made for made, _ in flowing], [its for _, its in flowing])
        store[self._at(block.start, number)] = each_tensor(before, lambda t: t.grad), early

    def _through_head(self, hidden: Tensor, number: int) -> Tensor:
        model, batch = self._model, self._batches[number]
        pieces = [piece.requires_grad_() for piece in hidden.detach().split(LOGIT_ROWS)]
        places = batch.scored.flatten().nonzero()[:, 0].to(model.device).split(LOGIT_ROWS)
        seeds = token_seeds(batch).flatten().to(model.device) + self._seed
        for first, piece, tokens in zip(count(0, LOGIT_ROWS), pieces, places, strict=False):
            with model.autocast():
                logits = model.tapped_logits(piece, tokens)
            gradient = self._observer.gradient_at(logits.detach(), number, first)
            if gradient is None:
                gradient = _label_noise(logits.detach(), seeds[tokens])
            logits.backward(gradient)
        return torch.cat([piece.grad for piece in pieces if piece.grad is not None])

    def _carried_calls(self, matrix: Matrix, expert: int) -> Iterator[Call]:
        for number in range(len(self._batches)):
            _, early = self._runner.outputs[self._at(0, number)]
            own = (call for use, call in early.items() if use.startswith(_name(matrix, expert)))
            yield from (Call(*call) for call in own)

    def _graph(self, block: range) -> int:
        weights = [matrix.weight for matrix in self._model.matrices_of(block)]
        layers = len(self._model.layers[block.start : block.stop])
        tokens, length = max(b.size for b in self._batches), self._batches[0].scored.shape[1]
        return layers_graph_bytes(self._model.inventory, weights, layers, tokens, length)

    def _states(self, block: range) -> int:
        return sum(map(self._observer.nbytes, self._own(block)))

    def _own(self, block: range) -> list[Matrix]:
        matrices = self._model.matrices_of(block)
        return [m for m in matrices if m in self._observed and m not in self._carried]

    def _at(self, cut: int, what: object) -> str:
        return f"{self._key}-{cut}-{what}"

    def _keys(self, cut: int) -> list[str]:
        return [self._at(cut, what) for what in ("results", *range(len(self._batches)))]

    def _advance(self, steps: float) -> None:
        self._done += steps
        progress(self._label, min(round(self._done), self._total), self._total)


def _name(matrix: Matrix, *numbers: int) -> str:
    return "".join(f"{word} " for word in (matrix.weight.name, *numbers))


def _windows(batch: Batch, inputs: Tensor, tokens: Tensor | None) -> Tensor:
    rows, length = len(batch.tokens), batch.tokens.shape[1]
    if tokens is not None:
        return tokens // length
    numbers = torch.arange(len(inputs), device=inputs.device)
    # An image's patches are its tokens, however many a layer has.
    is_whole = len(inputs) % rows == 0 if batch.tokens.ndim == 4 else len(inputs) == rows * length
    return numbers // (len(inputs) // rows) if is_whole and len(inputs) else 0 * numbers


def _label_noise(logits: Tensor, seeds: Tensor) -> Tensor:
    """Noise with the covariance of (a sampled label, one-hot) - p, which is diag(p) - p p'.

    Random signs reach that with every token of the vocabulary at once, where a sampled label
    reaches it through rare large values, so far less text is needed.
    """
    gradient = torch.empty_like(logits)
    for rows in cached_rows(logits):
        # The roots of the probabilities, times a factor for each row that is taken out at the end.
        roots = (logits[rows] / 2).softmax(-1, torch.float32)
        lengths = torch.linalg.vector_norm(roots, dim=-1, keepdim=True)
        signs = noise.signs(seeds[rows], logits.shape[1]).div_(lengths)
        total = torch.linalg.vecdot(signs, roots)[:, None]
        gradient[rows] = signs.addcmul_(roots, total / lengths.square(), value=-1).mul_(roots)
    return gradient
