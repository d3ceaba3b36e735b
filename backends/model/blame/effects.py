"""Each part's KL to second order, from one reverse sweep over the original.

With g the sweep's gradient at a module's outputs and d the error that the config makes there, the
KL is half the mean square of a window's sum of g x d. That has only one sample for each window. So
we keep the terms that share a token, or an output, and drop the others, which are nearly all noise.

A quantiser that tunes several matrices together, as AutoRound does, sets their errors against one
another. So each layer's parts are scaled to what they give when they are summed token by token,
and then the layers likewise.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot
from torch.utils._pytree import tree_leaves

from mpconsole.backends.model.blame.fits import Folded
from mpconsole.backends.model.blocks import Runner
from mpconsole.backends.model.embedding import Embedding
from mpconsole.backends.model.gradients import Cached, Call, Observer, sweep
from mpconsole.backends.model.matrices import Matrix, Setting, Substitute
from mpconsole.backends.model.model import Config, LoadedModel
from mpconsole.backends.model.windows import Batch, Windows
from mpconsole.core.files import cache
from mpconsole.core.measure.blame import cache_name
from mpconsole.core.measure.memory import SCORING_TOKENS, SLICE_ELEMENTS

_BY_TOKEN = "by token: "  # before a matrix's name, among the results


def estimate_parts(
    runner: Runner,
    windows: Windows,
    config: Config,
    folded: Mapping[tuple[Matrix, int], Folded],
    apart: Iterable[str],
    seed: int,
) -> dict[str, float]:
    """In nats a token, by name. `apart` are the parameters whose errors no matrix accounts for."""
    model, batches = runner.model, runner.batches(windows, SCORING_TOKENS)
    effects = _Effects(model, config, folded, batches)
    key = cache.digest("blame", str(list(config.settings.values())), str(config.kv_cache))
    with effects.watching(apart):
        sweep(runner, batches, effects, seed, "finding the blame", key)
    divisor = 2 * int(windows.scored.sum())
    return {name: squares / divisor for name, squares in effects.totals().items()}


def bias_name(matrix: Matrix) -> str:
    return f"{matrix.weight.module}.bias"


class _Effects(Observer):
    """A matrix's calls wait until its block is done, so that its values are decoded once."""

    def __init__(
        self,
        model: LoadedModel,
        config: Config,
        folded: Mapping[tuple[Matrix, int], Folded],
        batches: Sequence[Batch],
    ) -> None:
        super().__init__()
        self.matrices, self.sees_kv = config.settings.keys(), config.kv_cache is not None
        self._model, self._config, self._folded, self._batches = model, config, folded, batches
        self._calls: dict[tuple[Matrix, int], list[Call]] = defaultdict(list)

    def nbytes(self, matrix: Matrix) -> int:
        is_head = matrix is self._model.head
        tokens = sum(int(each.scored.sum()) if is_head else each.size for each in self._batches)
        experts = matrix.weight.experts * self._model.inventory.routed_share
        each = (matrix.inputs + matrix.outputs) * self._model.wiring.dtype.itemsize
        return int(tokens * each * (experts if matrix.weight.fused else 1))

    def add(self, matrix: Matrix, expert: int, calls: Iterable[Call], *, last: bool) -> None:
        self._calls[matrix, expert] += calls

    def finish(self, matrix: Matrix, expert: int) -> None:
        name, size = matrix.weight.name, max(batch.size for batch in self._batches)
        self._count(name, torch.zeros(()))
        by_token = self.results.setdefault(_BY_TOKEN + name, torch.zeros(len(self._batches), size))
        for calls in _in_groups(self._calls.pop((matrix, expert), [])):
            for call, errors in zip(calls, self._errors(matrix, expert, calls), strict=True):
                effects = errors.mul_(call.gradient)
                self._count(name, _squares(effects, call.windows))
                if call.places is not None:
                    by_token[call.batch].index_add_(0, call.places.cpu(), effects.sum(1).cpu())

    def totals(self) -> dict[str, float]:
        """By name, with what the matrices' errors do to one another."""
        totals = {n: float(its) for n, its in self.results.items() if not n.startswith(_BY_TOKEN)}
        layers: dict[int | None, dict[str, Tensor]] = defaultdict(dict)
        for weight in (matrix.weight for matrix in self.matrices):
            layers[weight.layer][weight.name] = self.results[_BY_TOKEN + weight.name].double()
        sums = [torch.stack(list(own.values())).sum(0) for own in layers.values()]
        across = _together(sums) if sums else 1.0
        for own in layers.values():
            within = _together(list(own.values()))
            totals |= {name: totals[name] * within * across for name in own}
        return totals

    def add_kv(self, cached: Cached) -> None:
        assert self._config.kv_cache
        states = cached.states.float()
        errors = self._config.kv_cache(states, cached.layer, cached.side) - states
        by_token = (errors * cached.gradient).transpose(1, 2).flatten(2)
        self._count(cache_name(cached.layer), _squares_by_row(by_token))

    @contextmanager
    def watching(self, apart: Iterable[str]) -> Iterator[None]:
        """Routers, which an unrounded model does not tap, and modules with no matrix of ours."""
        with ExitStack() as stack:
            for router in self._model.routers:
                router.is_watched = True
                stack.callback(setattr, router, "is_watched", False)
            for name in apart:
                module = self._model.network.get_submodule(name.rpartition(".")[0])
                if not module._modules:  # a larger one may write to the KV cache
                    hook = partial(self._watch, {name: self._config.parameters[name]})
                    stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            yield

    def _watch(
        self, own: dict[str, Substitute], module: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> None:
        first = tree_leaves(output)[0]
        if not first.requires_grad:
            return
        with torch.no_grad(), self._model.substituting(own):
            errors = tree_leaves(module.forward(*args, **kwargs))[0].float() - first.float()

        def on_gradient(gradient: Tensor) -> None:
            effects = errors * gradient
            by_row = effects.reshape(len(effects) if effects.ndim > 2 else 1, -1, effects.shape[-1])
            self._count(next(iter(own)), _squares_by_row(by_row))

        first.register_hook(on_gradient)

    def _errors(self, matrix: Matrix, expert: int, calls: Sequence[Call]) -> list[Tensor]:
        """In each call's outputs, with any folded factors taken out again."""
        setting, folded = (
            self._config.settings[matrix],
            self._folded.get((matrix, expert), Folded()),
        )
        if isinstance(matrix, Embedding):
            tokens = torch.cat([call.inputs for call in calls])
            errors = matrix.rows(tokens, setting.cast) - matrix.rows(tokens, None)
            return list(errors.split([len(call.inputs) for call in calls]))
        inputs = [call.inputs.float() for call in calls]
        scaled = inputs if folded.columns is None else [each / folded.columns for each in inputs]
        theirs = matrix.twin(setting).products(scaled, expert)
        originals = matrix.twin(Setting()).products(inputs, expert)
        their_bias, bias = self._biases(matrix)
        rows = 1 if folded.rows is None else folded.rows
        return [
            own.add_(their_bias).div_(rows).sub_(original).sub_(bias)
            for own, original in zip(theirs, originals, strict=True)
        ]

    def _biases(self, matrix: Matrix) -> tuple[Tensor | float, Tensor | float]:
        """The checkpoint's and the original's, where they differ."""
        if (substitute := self._config.parameters.get(bias_name(matrix))) is None:
            return 0.0, 0.0
        return substitute.values, self._model.network.get_parameter(bias_name(matrix))

    def _count(self, name: str, squares: Tensor) -> None:
        self.results[name] = squares.double().cpu() + self.results.get(name, 0)


def _in_groups(calls: Sequence[Call]) -> Iterator[list[Call]]:
    """As many together as memory allows, since each group reads the matrix again."""
    group: list[Call] = []
    for call in calls:
        if group and sum(each.gradient.numel() for each in (*group, call)) > SLICE_ELEMENTS:
            yield group
            group = []
        group.append(call)
    if group:
        yield group


def _squares(effects: Tensor, windows: Tensor) -> Tensor:
    """Of [tokens, outputs]. A term that shares both its token and its output counts once."""
    if not len(effects):
        return effects.sum()
    by_token = effects.sum(1).square().sum()
    by_output = (one_hot(windows).T.float() @ effects).square().sum()
    # Among very few outputs, as a router has, that difference can fall below zero.
    return (by_token + by_output - effects.square().sum()).maximum(by_token.minimum(by_output))


def _squares_by_row(effects: Tensor) -> Tensor:
    """Of [windows, tokens, outputs]."""
    rows = torch.arange(len(effects), device=effects.device)
    return _squares(effects.flatten(0, 1).float(), rows.repeat_interleave(effects.shape[1]))


def _together(by_token: Sequence[Tensor]) -> float:
    """The square of their sum, over the sum of their squares."""
    together = torch.stack(list(by_token)).sum(0).square().sum()
    ratio = together / sum(each.square().sum() for each in by_token)
    return float(ratio.nan_to_num(1, 1))
