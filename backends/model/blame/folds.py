"""Scales that a quantiser has moved between neighbours, as AWQ and SmoothQuant do.

It multiplies a matrix's columns by factors, and divides whatever gives that matrix its inputs by
the same: a norm, or the rows of the matrix before it. Each alone then looks broken, though together
they compute what they did. We find such factors from the values, whatever the method was.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import itemgetter

import torch
from torch import Tensor

from mpconsole.backends.model.blame.fits import Fit, Folded, fit
from mpconsole.backends.model.matrices import Matrix, Substitute
from mpconsole.backends.model.model import Config, LoadedModel
from mpconsole.backends.serving import progress

# By its role, those of the matrices whose outputs reach a matrix through nothing that mixes them.
_FED_BY = {"o": ("v", "qkv"), "down": ("up", "gate_up")}
_CANCELLED = 0.5  # of the factors' spread, at most, is left where a neighbour has their inverses
_LEAST_MOVED = 0.05  # in the logarithm of a factor; rounding alone gives less
_OVERGROWN = 3.0


@dataclass
class Unfolded:
    folded: dict[tuple[Matrix, int], Folded] = field(default_factory=lambda: defaultdict(Folded))
    fits: dict[Matrix, list[Fit]] = field(default_factory=dict)  # once the factors are allowed for
    groups: list[set[str]] = field(default_factory=list)  # of parameters that share factors

    def join(self, *names: str) -> None:
        touched = [group for group in self.groups if not group.isdisjoint(names)]
        self.groups = [group for group in self.groups if group not in touched]
        self.groups.append(set(names).union(*touched))


def unfold(model: LoadedModel, config: Config) -> Unfolded:
    found, layers = Unfolded(), defaultdict(list)
    for matrix in config.settings:
        layers[matrix.weight.layer].append(matrix)
    for done, (layer, matrices) in enumerate(layers.items()):
        progress("comparing the weights", done, len(layers))
        _Layer(model, config, found, matrices).unfold(layer)
    progress("comparing the weights", 1, 1)
    return found


class _Layer:
    def __init__(
        self, model: LoadedModel, config: Config, found: Unfolded, matrices: Sequence[Matrix]
    ) -> None:
        self._model, self._config, self._found, self._matrices = model, config, found, matrices
        for matrix in matrices:
            found.fits[matrix] = [self._fit(matrix, e) for e in range(matrix.weight.experts)]

    def unfold(self, layer: int | None) -> None:
        norms = list(self._changed_norms(layer))
        for readers in self._readers():
            self._unfold_norm(norms, readers)
        for producer, consumer in self._neighbours():
            self._unfold_rows(producer, consumer)

    def _changed_norms(self, layer: int | None) -> Iterator[tuple[str, Tensor]]:
        """Each with the factors on its outputs."""
        for name, substitute in self._config.parameters.items():
            is_norm = substitute.values.ndim == 1 and name.endswith(".weight")
            if is_norm and self._model.layer_of(name) == layer:
                theirs, original = substitute.values, self._model.network.get_parameter(name)
                offset = float(self._adds_one(name, original))
                yield name, _usable((theirs + offset) / (original + offset))

    def _adds_one(self, name: str, weight: Tensor) -> bool:
        """Whether the norm multiplies by one more than its weights, as Gemma's do."""
        module = self._model.network.get_submodule(name.rpartition(".")[0])
        inputs, outputs = torch.arange(len(weight)).to(weight)[None], []
        with suppress(Exception):  # whatever a module raises that is no plain norm
            for value in (0, 1):
                with self._model.substituting(
                    {name: Substitute("", torch.full_like(weight, value))}
                ):
                    outputs.append(module(inputs))
            return torch.allclose(2 * outputs[0], outputs[1], rtol=1e-3)
        return False

    def _readers(self) -> Iterator[list[Matrix]]:
        """Those that read one tensor share a norm, though a broken one shows no factors."""
        left = {m.weight.name: m for m in self._matrices if m.weight.role not in _FED_BY}
        for names in self._model.inventory.shared_inputs:
            if own := [left.pop(name) for name in names if name in left]:
                yield own
        yield from ([matrix] for matrix in left.values())

    def _unfold_norm(self, norms: Sequence[tuple[str, Tensor]], readers: Sequence[Matrix]) -> None:
        """A layer's norms often get much the same factors, so the nearest counts."""
        matches = [
            (self._left_over(factors, reader, 0), name, factors)
            for name, factors in norms
            for reader in readers
            if reader.inputs == len(factors)
        ]
        left_over, name, factors = min(matches, key=itemgetter(0), default=(math.inf, "", None))
        if factors is None or left_over >= _CANCELLED:
            return
        for reader in readers:
            for expert in range(reader.weight.experts):
                self._fold(reader, expert, columns=1 / factors)
            self._found.join(name, name.removesuffix("weight") + "bias", reader.weight.name)

    def _unfold_rows(self, producer: Matrix, consumer: Matrix) -> None:
        if (sources := self._sources(producer, consumer)) is None:
            return
        for expert in range(producer.weight.experts):
            if (gains := self._moved(producer, consumer, expert, sources)) is not None:
                rows = torch.ones(producer.outputs).to(gains).index_put_((sources,), gains)
                self._fold(producer, expert, rows=rows)
                self._fold(consumer, expert, columns=1 / gains)
                self._found.join(producer.weight.name, consumer.weight.name)

    def _moved(
        self, producer: Matrix, consumer: Matrix, expert: int, sources: Tensor
    ) -> Tensor | None:
        """The factors on the consumer's inputs, if it has their inverses."""
        rows, columns = (self._found.fits[matrix][expert] for matrix in (producer, consumer))
        gains = _usable(rows.row_gains)[sources]
        inverses = 1 / _usable(columns.column_gains)
        if self._left_over(gains, consumer, expert) < _CANCELLED:
            # A row that has grown far more than its column has shrunk has a wrong scale. One that
            # has shrunk may not: a few huge weights can hide how far their column has grown.
            return inverses.where(gains > _OVERGROWN * inverses.clamp(min=1), gains)
        # A ruined matrix shows no factors. Where a norm shows the method, its neighbour's count.
        has_folds = any(producer.weight.name in group for group in self._found.groups)
        if has_folds and (rows.is_ruined or columns.is_ruined):
            gains = inverses if rows.is_ruined else gains
            return gains if gains.log().abs().median() > _LEAST_MOVED else None
        return None

    def _neighbours(self) -> Iterator[tuple[Matrix, Matrix]]:
        def parent(matrix: Matrix) -> str:
            return matrix.weight.module.rpartition(".")[0]

        for consumer in self._matrices:
            roles = _FED_BY.get(consumer.weight.role, ())
            for producer in self._matrices:
                if producer.weight.role in roles and parent(producer) == parent(consumer):
                    yield producer, consumer

    def _sources(self, producer: Matrix, consumer: Matrix) -> Tensor | None:
        """For each of the consumer's inputs, the producer's output that it comes from."""
        count = producer.outputs
        if producer.weight.role == "qkv":
            count = (count - consumer.inputs) // 2
        elif producer.weight.role == "gate_up":
            count //= 2
        heads = 1 if count == consumer.inputs else self._model.inventory.kv_heads
        if count <= 0 or not heads or consumer.inputs % count or count % heads:
            return None
        last = torch.arange(producer.outputs - count, producer.outputs, device=self._model.device)
        # Several heads may read the values of one.
        return last.view(heads, 1, -1).expand(-1, consumer.inputs // count, -1).flatten()

    def _left_over(self, factors: Tensor, consumer: Matrix, expert: int) -> float:
        """The share of these that the consumer's columns do not undo, but perhaps for one scale."""
        moved = factors.log()
        left = moved + _usable(self._found.fits[consumer][expert].column_gains).log()
        pairs = (left, moved), (left - left.median(), moved - moved.median())
        shares = (one.abs().median() / other.abs().median() for one, other in pairs)
        return min(float(share.nan_to_num(math.inf)) for share in shares)

    def _fold(self, matrix: Matrix, expert: int, **factors: Tensor) -> None:
        found = self._found
        found.folded[matrix, expert] = replace(found.folded[matrix, expert], **factors)
        found.fits[matrix][expert] = self._fit(matrix, expert)

    def _fit(self, matrix: Matrix, expert: int) -> Fit:
        cast = self._config.settings[matrix].cast
        return fit(matrix, expert, cast, self._found.folded[matrix, expert])


def _usable(factors: Tensor) -> Tensor:
    """A quantiser's factors are positive. Any other is a fault, and is left to show as one."""
    return torch.where(factors.isfinite() & (factors > 0), factors, 1)
