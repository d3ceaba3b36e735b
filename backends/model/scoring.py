"""Sensitivity scores from output gradients. `protocol.Scores` gives the formula."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache

import torch
from torch import Tensor

from mpconsole.backends.formats.products import is_plain, multiply, rounds_inputs
from mpconsole.backends.model.gradients import backpropagate, unrounded_for_gradients
from mpconsole.backends.model.kv_cache import cast_states, narrowed
from mpconsole.backends.model.matrices import Matrix, caster, device_values, rounded_source
from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.backends.model.windows import Batch, Windows
from mpconsole.backends.serving import progress
from mpconsole.core.errors import RunError
from mpconsole.core.measure.protocol import Score, Scores
from mpconsole.core.precision.formats import Precision

_BATCH_TOKENS = 256  # a backward pass holds every layer's activations
# TOP1 p5 is set by the worst few windows. They are often odd ones, such as another language, that
# lean on weights which the rest hardly use, and that a small fair sample would miss.
_UNUSUAL_SHARE = 1 / 4

Level = tuple[Precision, RoundedWeights | None]
# From inputs and an expert, the change in outputs at each level.
Changes = Callable[[Tensor, int], Iterable[Tensor]]


def score_weights(
    model: LoadedModel, calibration: Windows, request: Score, rounded: RoundedWeights | None
) -> Scores:
    count = min(request.setup.score_windows, len(calibration))
    share = 0 if model.inventory.task == "image" else _UNUSUAL_SHARE  # pixels have no rare tokens
    typical = calibration[: count - int(share * count)]
    batches = typical.batches(_BATCH_TOKENS)
    for_scale = len(batches)
    if count > len(typical):
        unusual = calibration[len(typical) :].most_unusual(count - len(typical))
        batches += unusual.batches(_BATCH_TOKENS)
    held = model.matmuls if request.setup.unties_head else model.matrices
    reaches = request.setup.convolutions
    matrices = {name: m for name, m in held.items() if reaches or not m.weight.convolution}
    formats = request.kv_caches if model.has_kv_cache else ()
    squares, kv_squares = _damage(model, matrices.values(), formats, batches, request, rounded)
    if not (squares.isfinite().all() and kv_squares.isfinite().all()):
        raise RunError(f"{model.inventory.model} gave gradients that are not finite")
    divisor = 2 * typical.scored.sum()

    def ranked(level: Tensor) -> dict[str, float]:
        # All windows share out the damage, but only a fair sample can tell how much there is.
        typical_part = (level[:for_scale].sum() / level.sum()).nan_to_num()
        damages = level.sum(0) * typical_part / divisor
        scores = {
            name: damage / matrix.weight.elements
            for (name, matrix), damage in zip(matrices.items(), damages.tolist(), strict=True)
        }
        return dict(sorted(scores.items(), key=lambda item: -item[1]))

    *middle, low = map(ranked, squares)
    kv_damages = (kv_squares[:for_scale].sum(0) / divisor).tolist()
    return Scores(low, tuple(middle), dict(zip(formats, kv_damages, strict=True)))


def _damage(
    model: LoadedModel,
    matrices: Iterable[Matrix],
    kv_formats: Sequence[str],
    batches: list[Batch],
    request: Score,
    rounded: RoundedWeights | None,
) -> tuple[Tensor, Tensor]:
    """The formula's sums of squares: [level, batch, matrix], and the KV cache's [batch, format]."""
    generator = torch.Generator().manual_seed(request.setup.seed)
    columns = {matrix: column for column, matrix in enumerate(matrices)}
    # Compensation was for the lowest level, so any other is scored as a plain cast.
    levels: list[Level] = [(Precision.parse(label), None) for label in request.middle]
    levels += [(Precision.parse(request.low), rounded)]
    squares = torch.zeros(len(levels), len(batches), len(columns), device=model.device)
    kv_squares = torch.zeros(len(batches), len(kv_formats), device=model.device)
    kv_casts = {column: name for column, name in enumerate(kv_formats) if narrowed(name)}

    def observe(matrix: Matrix, expert: int, inputs: Tensor, gradient: Tensor) -> None:
        for number, change in enumerate(changes[matrix](inputs, expert)):
            effects = change * gradient
            if not _errs_by_token(matrix, *levels[number]):
                effects = _by_window(effects, matrix, batch).mT
            sums = effects.sum(-1, dtype=torch.float32)
            squares[number, row, columns[matrix]] += sums.square().sum()

    def observe_kv(states: Tensor, gradient: Tensor) -> None:
        for column, name in kv_casts.items():
            # A cast that truncates shrinks all that a head holds, so those errors add up.
            effects = (cast_states(states, name) - states).float() * gradient
            kv_squares[row, column] += effects.sum((-2, -1)).square().sum()

    progress("scoring", 0, len(batches))
    with unrounded_for_gradients(model):
        changes = {matrix: _changes(matrix, request, levels) for matrix in columns}
        for row, batch in enumerate(batches):
            kv = observe_kv if kv_casts else None
            backpropagate(model, batch, generator, observe, columns, kv)
            progress("scoring", row + 1, len(batches))
        changes.clear()  # before the working copy comes back
    return squares.cpu().double(), kv_squares.cpu().double()


def _by_window(effects: Tensor, matrix: Matrix, batch: Batch) -> Tensor:
    """[windows, tokens, out]. An expert sees only some tokens, whose windows are not known."""
    if batch.tokens.ndim == 4:  # an image's patches are its tokens, however many a layer has
        images = len(batch.tokens)
        return torch.unflatten(effects, 0, (1 if len(effects) % images else images, -1))
    whole = len(effects) == batch.tokens.numel() and not matrix.weight.fused
    return torch.unflatten(effects, 0, batch.tokens.shape if whole else (1, len(effects)))


def _errs_by_token(matrix: Matrix, level: Precision, rounded: RoundedWeights | None) -> bool:
    """Whether errors are related within a token, rather than within an output.

    A plain cast errs independently for each output, and alike for a window's tokens, which are
    alike. But a rounded input reaches all of its token's outputs, and compensation sets one
    output's error against another's.
    """
    return rounded_source(matrix, level.weights, rounded) is not None or rounds_inputs(level)


def _changes(matrix: Matrix, request: Score, levels: Sequence[Level]) -> Changes:
    """Holds a bfloat16 copy of the matrix for each weight dtype, which fidelities share."""
    high, setup = Precision.parse(request.high), request.setup

    @cache
    def cast(dtype: str, rounded: RoundedWeights | None) -> Tensor:
        return device_values(matrix, dtype, setup, rounded)

    # bfloat16 holds block formats exactly, and scaled ones far finer than their own steps.
    halved = cache(lambda dtype, rounded: cast(dtype, rounded).bfloat16())
    held: list[Tensor] = []
    for level, rounded in levels:
        key = level.weights, rounded_source(matrix, level.weights, rounded)
        is_linear = is_plain(high) and is_plain(level)
        held.append(
            (cast(*key) - cast(high.weights, None)).bfloat16() if is_linear else halved(*key)
        )
    all_plain = is_plain(high) and all(is_plain(level) for level, _ in levels)
    high_values = None if all_plain else halved(high.weights, None)
    cast.cache_clear()

    def outputs(values: Tensor, precision: Precision, inputs: Tensor) -> Tensor:
        on = caster(precision.activations, setup)
        return multiply(inputs.float(), values.float(), precision, on)

    def changes(inputs: Tensor, expert: int) -> Iterable[Tensor]:
        at_high = None if high_values is None else outputs(high_values[expert], high, inputs)
        for (level, _), values in zip(levels, held, strict=True):
            if at_high is None or (is_plain(high) and is_plain(level)):
                yield multiply(inputs, values[expert].to(inputs.dtype))
            else:
                yield outputs(values[expert], level, inputs) - at_high

    return changes
