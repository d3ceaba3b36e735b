"""Each part's share of a config's KL, from one reverse sweep over that config.

Let d be the error that a part makes in its own outputs, and g the KL's gradient there. Were all the
errors scaled by t, the KL would grow about as t squared, and so be half of its slope at t = 1. That
slope is the sum of g x d over the parts. So half of each term is that part's share, with all that
its error adds to the others' or takes from them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mpconsole.backends.model.blame.fits import Folded
from mpconsole.backends.model.blocks import Runner
from mpconsole.backends.model.embedding import Embedding
from mpconsole.backends.model.gradients import Cached, Call, Observer, sweep
from mpconsole.backends.model.matrices import Matrix, Substitute
from mpconsole.backends.model.model import Config, LoadedModel
from mpconsole.backends.model.references import Reference
from mpconsole.backends.model.windows import Batch, Windows
from mpconsole.core.files import cache
from mpconsole.core.measure.blame import cache_name
from mpconsole.core.measure.memory import SCORING_TOKENS

Folds = Mapping[tuple[Matrix, int], Folded]  # by matrix and expert

_CAST = "cast for "  # before a part's name, among the results


class Estimates(NamedTuple):
    """By name."""

    kl: dict[str, float]  # in nats a token
    # Relative, of a checkpoint's own casts of a matrix's inputs or a layer's keys and values.
    cast_errors: dict[str, float]


def estimate_parts(
    runner: Runner,
    windows: Windows,
    reference: Reference,
    config: Config,
    folds: Folds,
    apart: Iterable[str],
) -> Estimates:
    """`apart` are the parameters whose errors no matrix accounts for."""
    batches = runner.batches(windows, SCORING_TOKENS)
    slopes = _Slopes(runner.model, config, folds, reference, batches)
    described = *config.settings.values(), config.parameters, config.kv_cache
    key = cache.digest("blame", str(described))
    with slopes.watching(apart):
        sweep(runner, batches, slopes, 0, "finding the blame", key, config)
    divisor = 2 * int(windows.scored.sum())
    estimates = Estimates({}, {})
    for key, sums in slopes.results.items():
        if key.startswith(_CAST):
            estimates.cast_errors[key.removeprefix(_CAST)] = float((sums[0] / sums[1]).sqrt())
        else:
            estimates.kl[key] = float(sums) / divisor
    return estimates


def bias_name(matrix: Matrix) -> str:
    return f"{matrix.weight.module}.bias"


class _Slopes(Observer):
    """In place of a call's inputs, it keeps the error in its outputs."""

    def __init__(
        self,
        model: LoadedModel,
        config: Config,
        folds: Folds,
        reference: Reference,
        batches: Sequence[Batch],
    ) -> None:
        super().__init__()
        self.matrices, self.sees_kv = config.settings.keys(), config.kv_cache is not None
        self._model, self._config, self._folds, self._reference = model, config, folds, reference
        self._starts = list(accumulate((int(batch.scored.sum()) for batch in batches), initial=0))
        self._originals = {name: model.network.get_parameter(name) for name in config.parameters}

    def nbytes(self, matrix: Matrix) -> int:
        return 0

    @torch.no_grad()
    def kept(self, matrix: Matrix, expert: int, inputs: Tensor, outputs: Tensor) -> Tensor:
        if isinstance(matrix, Embedding):
            return outputs - matrix.rows(inputs, None)
        cast = matrix.setting.cast
        if cast and cast.given and cast.given.input_cast:
            errors = cast.given.input_cast(inputs, expert) - inputs
            self._note_cast(matrix.weight.name, inputs, errors)
        folded = self._folds.get((matrix, expert), Folded())
        if folded.columns is not None:
            inputs = inputs * folded.columns
        (expected,) = matrix.unrounded().products([inputs], expert)
        their_bias = self._config.parameters.get(bias_name(matrix))
        if their_bias:
            expected += self._originals[bias_name(matrix)]
        if folded.rows is not None:
            expected *= folded.rows
        errors = outputs - expected
        return errors.add_(their_bias.values) if their_bias else errors

    @torch.no_grad()
    def gradient_at(self, logits: Tensor, batch: int, first: int) -> Tensor:
        start = self._starts[batch] + first
        (expected,) = self._reference([slice(start, start + len(logits))])
        return logits.softmax(-1).sub_(expected.softmax(-1))

    def add(self, matrix: Matrix, expert: int, calls: Iterable[Call], *, last: bool) -> None:
        for call in calls:
            self._count(matrix.weight.name, call.inputs, call.gradient)

    def finish(self, matrix: Matrix, expert: int) -> None:
        self.results.setdefault(matrix.weight.name, torch.zeros(()))

    def add_kv(self, cached: Cached) -> None:
        assert self._config.kv_cache
        errors = self._config.kv_cache(cached.states, cached.layer, cached.side) - cached.states
        self._count(cache_name(cached.layer), errors, cached.gradient)
        if self._config.kv_cache.own:
            self._note_cast(cache_name(cached.layer), cached.states, errors)

    @contextmanager
    def watching(self, apart: Iterable[str]) -> Iterator[None]:
        """The modules of those parameters, such as norms."""
        with ExitStack() as stack:
            for name in apart:
                module = self._model.network.get_submodule(name.rpartition(".")[0])
                if not module._modules:  # a larger one may write to the KV cache
                    hook = partial(self._watch, name)
                    stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            yield

    def _watch(self, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        theirs = tree_leaves(output)[0]
        if theirs.requires_grad:
            original = {name: Substitute("", self._originals[name])}
            with torch.no_grad(), self._model.substituting(original):
                errors = theirs - tree_leaves(module.forward(*args, **kwargs))[0]
            theirs.register_hook(partial(self._count, name, errors))

    def _count(self, name: str, errors: Tensor, gradient: Tensor) -> None:
        slope = (errors * gradient).sum().double().cpu()
        self.results[name] = slope + self.results.get(name, 0)

    def _note_cast(self, name: str, values: Tensor, errors: Tensor) -> None:
        if values.isfinite().all() and values.any():  # or else an earlier part is at fault
            squares = torch.stack([errors.square().sum(), values.square().sum()]).double().cpu()
            self.results[_CAST + name] = squares + self.results.get(_CAST + name, 0)
