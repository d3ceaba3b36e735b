"""Sensitivity scores from output gradients. `protocol.Scores` gives the formula."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from mpconsole.backends.formats import gguf_blocks, statistical
from mpconsole.backends.formats.products import is_plain, multiply, rounds_inputs
from mpconsole.backends.model.blocks import Runner
from mpconsole.backends.model.embedding import Embedding
from mpconsole.backends.model.gradients import Cached, Call, Observer, sweep
from mpconsole.backends.model.kv_cache import cast_states, narrowed
from mpconsole.backends.model.matrices import Matrix, Setting
from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.backends.model.seeds import matrix_seed, sign_seeds
from mpconsole.backends.model.windows import Windows
from mpconsole.core.errors import RunError
from mpconsole.core.files import cache
from mpconsole.core.measure.memory import SCORING_TOKENS
from mpconsole.core.measure.protocol import SCORING, Score, Scores, Setup
from mpconsole.core.precision.formats import Precision

# TOP1 p5 is set by the worst few windows. They are often odd ones, such as another language, that
# lean on weights which the rest hardly use, and that a small fair sample would miss.
_UNUSUAL_SHARE = 1 / 4
_KV = "the KV cache"  # among the results

# A run of outputs, with its values at the first level, if those are needed, and at each other.
# Where only the weights differ between two levels, their difference stands for the lower one.
_Slice = tuple[slice, Tensor | None, list[Tensor]]


def score_weights(
    runner: Runner, calibration: Windows, request: Score, rounded: RoundedWeights | None
) -> Scores:
    model, setup = runner.model, request.setup
    held = model.matmuls if setup.unties_head else model.matrices
    high, *middle, low = map(Precision.parse, (request.high, *request.middle, request.low))
    # Compensation was for the lowest level, so any other is scored as a plain cast.
    settings = {
        matrix: [
            *(matrix.setting_for(level, setup) for level in (high, *middle)),
            matrix.setting_for(low, setup, rounded),
        ]
        for matrix in held.values()
        if setup.convolutions or not matrix.weight.convolution
    }
    formats = request.kv_caches if model.has_kv_cache else ()
    by_level, kv_caches = score_settings(runner, calibration, setup, settings, formats)
    return Scores(by_level[-1], tuple(by_level[:-1]), kv_caches)


def score_settings(
    runner: Runner,
    calibration: Windows,
    setup: Setup,
    settings: Mapping[Matrix, Sequence[Setting | None]],
    kv_formats: Sequence[str] = (),
) -> tuple[list[dict[str, float]], dict[str, float]]:
    """The scores of each level after the first, and those of the KV cache.

    Each matrix has a setting for each level, or None for a level at which it is not to be scored.
    """
    model = runner.model
    count = min(setup.score_windows, len(calibration))
    share = 0 if model.inventory.task == "image" else _UNUSUAL_SHARE  # pixels have no rare tokens
    typical = calibration[: count - int(share * count)]
    batches = runner.batches(typical, SCORING_TOKENS)
    for_scale = len(batches)
    if count > len(typical):
        unusual = calibration[len(typical) :].most_unusual(count - len(typical))
        batches += runner.batches(unusual, SCORING_TOKENS)
    damage = _Damage(settings, kv_formats, len(batches))
    sweep(runner, batches, damage, setup.seed, SCORING, damage.key)
    if not all(sums.isfinite().all() for sums in damage.results.values()):
        raise RunError(f"{model.inventory.model} gave gradients that are not finite")
    # Nothing says what a matrix is worth that no prediction has depended on.
    scored = [m for m in settings if damage.results[m.weight.name][-1].any()]
    if not scored:
        raise RunError(f"the predictions of {model.inventory.model} depend on none of its matrices")
    squares = torch.stack([damage.results[m.weight.name][:-1] for m in scored], -1).cpu().double()
    divisor = 2 * typical.scored.sum()

    def ranked(level: int) -> dict[str, float]:
        # All windows share out the damage, but only a fair sample can tell how much there is. A
        # level that only some matrices have is too small a sample, and goes by all the levels.
        is_whole = all(settings[matrix][level + 1] for matrix in scored)
        sample = squares[level] if is_whole else squares.sum(0)
        typical_part = (sample[:for_scale].sum() / sample.sum()).nan_to_num()
        damages = (squares[level].sum(0) * typical_part / divisor).tolist()
        scores = {
            matrix.weight.name: own / matrix.weight.elements
            for matrix, own in zip(scored, damages, strict=True)
            if settings[matrix][level + 1]
        }
        return dict(sorted(scores.items(), key=lambda item: -item[1]))

    kv_squares = damage.results.get(_KV, torch.zeros(len(batches), len(kv_formats))).cpu().double()
    kv_damages = (kv_squares[:for_scale].sum(0) / divisor).tolist()
    return list(map(ranked, range(len(squares)))), dict(zip(kv_formats, kv_damages, strict=True))


class _Damage(Observer):
    """A matrix's result is the formula's sums of squares, [level, batch], and then a row that
    tells whether it had any gradient. The KV cache's is [batch, format]."""

    def __init__(
        self,
        settings: Mapping[Matrix, Sequence[Setting | None]],
        kv_formats: Sequence[str],
        batches: int,
    ) -> None:
        super().__init__()
        self.matrices, self.sees_kv = settings.keys(), any(map(narrowed, kv_formats))
        self._kv_formats, self._batches = kv_formats, batches
        self._levels = max(map(len, settings.values()), default=1) - 1
        self._settings = {matrix: list(filter(None, own)) for matrix, own in settings.items()}
        self._places = {
            matrix: [place for place, setting in enumerate(own[1:]) if setting]
            for matrix, own in settings.items()
        }
        self.key = cache.digest(str(list(settings.values())), kv_formats)
        self._held: dict[tuple[Matrix, int], list[_Slice]] = {}

    def nbytes(self, matrix: Matrix) -> int:
        settings = self._settings[matrix]
        copies = len(settings) - all(is_plain(setting.precision) for setting in settings)
        return copies * matrix.weight.elements * torch.bfloat16.itemsize

    def add(self, matrix: Matrix, expert: int, calls: Iterable[Call], *, last: bool) -> None:
        if not (calls := list(calls)):
            return
        for call in calls:
            self._squares(matrix)[-1, call.batch] += bool(call.gradient.any())
        if isinstance(matrix, Embedding):
            self._add_lookups(matrix, calls)
            return
        if not (last or (matrix, expert) in self._held):
            self._held[matrix, expert] = list(self._slices(matrix, expert))
        high, *levels = self._settings[matrix]
        squares, places = self._squares(matrix), self._places[matrix]
        by_token: dict[tuple[int, int], Tensor] = {}
        slices = self._held.get((matrix, expert)) or self._slices(matrix, expert)
        for part, at_high, lower in slices:
            seed = matrix_seed(matrix.weight.name, expert) + part.start
            for index, call in enumerate(calls):
                changes = _changes(call.inputs, high, levels, at_high, lower, seed)
                for level, change in enumerate(changes):
                    effects = (change * call.gradient[:, part]).float()
                    if _errs_by_token(levels[level]):
                        by_token[level, index] = effects.sum(1) + by_token.get((level, index), 0)
                    else:
                        by_window = one_hot(call.windows).T.float() @ effects
                        squares[places[level], call.batch] += by_window.square().sum().cpu()
        for (level, index), sums in by_token.items():
            squares[places[level], calls[index].batch] += sums.square().sum().cpu()

    def _add_lookups(self, embedding: Embedding, calls: Sequence[Call]) -> None:
        high, *levels = self._settings[embedding]
        for call in calls:
            before = embedding.rows(call.inputs, high.cast)
            for place, level in zip(self._places[embedding], levels, strict=True):
                effects = (embedding.rows(call.inputs, level.cast) - before) * call.gradient
                self._squares(embedding)[place, call.batch] += effects.sum(1).square().sum().cpu()

    def finish(self, matrix: Matrix, expert: int) -> None:
        self._held.pop((matrix, expert), None)
        self._squares(matrix)

    def add_kv(self, cached: Cached) -> None:
        squares = torch.zeros(self._batches, len(self._kv_formats))
        for column, name in enumerate(self._kv_formats):
            if narrowed(name):
                # A cast that truncates shrinks all that a head holds, so those errors add up.
                effects = (
                    cast_states(cached.states, name) - cached.states
                ).float() * cached.gradient
                squares[cached.batch, column] = effects.sum((-2, -1)).square().sum()
        self.results[_KV] = squares + self.results.get(_KV, 0)

    def _squares(self, matrix: Matrix) -> Tensor:
        empty = torch.zeros(self._levels + 1, self._batches)
        return self.results.setdefault(matrix.weight.name, empty)

    def _slices(self, matrix: Matrix, expert: int) -> Iterator[_Slice]:
        """bfloat16 holds block formats exactly, and scaled ones far finer than their own steps."""
        high, *levels = self._settings[matrix]
        casts = list(dict.fromkeys(setting.cast for setting in (high, *levels)))
        for pieces in zip(*(matrix.slices(expert, cast) for cast in casts), strict=True):
            values = {cast: piece for cast, (_, piece) in zip(casts, pieces, strict=True)}
            linear = [_is_linear(high, level) for level in levels]
            apart = [
                own and not _is_of_inputs(level) for level, own in zip(levels, linear, strict=True)
            ]
            lower = [
                (values[level.cast] - values[high.cast] if alone else values[level.cast]).bfloat16()
                for level, alone in zip(levels, apart, strict=True)
            ]
            yield pieces[0][0], None if all(linear) else values[high.cast].bfloat16(), lower


def _changes(
    inputs: Tensor,
    high: Setting,
    levels: Sequence[Setting],
    high_values: Tensor | None,
    level_values: Sequence[Tensor],
    seed: int,
) -> Iterator[Tensor]:
    """In the outputs, from the first level to each other. All meet the same noise."""

    def outputs(values: Tensor, setting: Setting) -> Tensor:
        rows, precision, on = inputs.float(), setting.precision, setting.inputs_on
        if precision is None or not statistical.has_noise(precision):
            return multiply(rows, values.float(), precision, on)
        return statistical.multiply(rows, values, precision, on, sign_seeds(rows) + seed)

    at_high = None if high_values is None else outputs(high_values, high)
    for level, values in zip(levels, level_values, strict=True):
        if _is_of_inputs(level):
            errors = gguf_blocks.cast_inputs(inputs.float(), level.input_block) - inputs
            yield multiply(errors.to(inputs.dtype), values.to(inputs.dtype))
        elif at_high is None or _is_linear(high, level):
            yield multiply(inputs, values.to(inputs.dtype))
        else:
            yield outputs(values, level) - at_high


def _is_of_inputs(level: Setting) -> bool:
    """Whether it is llama.cpp's cast of the inputs alone, which is scored apart from any type."""
    return level.cast is None and level.input_block > 0


def _is_linear(high: Setting, level: Setting) -> bool:
    return is_plain(high.precision) and is_plain(level.precision)


def _errs_by_token(level: Setting) -> bool:
    """Whether errors are related within a token, rather than within an output.

    A plain cast errs independently for each output, and alike for a window's tokens, which are
    alike. But a rounded input reaches all of its token's outputs, and compensation sets one
    output's error against another's.
    """
    if _is_of_inputs(level):
        return True
    assert level.precision and level.cast
    return level.cast.rounded is not None or rounds_inputs(level.precision)
