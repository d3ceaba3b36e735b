"""Sensitivity scores from output gradients. `protocol.Scores` gives the formula."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from mpconsole.backends.formats.products import is_plain, multiply, rounds_inputs
from mpconsole.backends.model.gradients import backpropagate, unrounded_for_gradients
from mpconsole.backends.model.matrices import Matrix, caster, device_values, rounded_source
from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.backends.model.windows import Batch, Windows
from mpconsole.backends.serving import progress
from mpconsole.core.errors import RunError
from mpconsole.core.measure.protocol import Score, Scores, Setup
from mpconsole.core.precision.formats import Precision

_BATCH_TOKENS = 256  # a backward pass holds every layer's activations
# TOP1 p5 is set by the worst few windows. They are often odd ones, such as another language, that
# lean on weights which the rest hardly use, and that a small fair sample would miss.
_UNUSUAL_SHARE = 1 / 4

Change = Callable[[Tensor, int], Tensor]  # from inputs and an expert, the change in outputs


def score_weights(
    model: LoadedModel, calibration: Windows, request: Score, rounded: RoundedWeights | None
) -> Scores:
    count = min(request.setup.score_windows, len(calibration))
    typical = calibration[: count - int(_UNUSUAL_SHARE * count)]
    batches = typical.batches(_BATCH_TOKENS)
    for_scale = len(batches)
    if count > len(typical):
        unusual = calibration[len(typical) :].most_unusual(count - len(typical))
        batches += unusual.batches(_BATCH_TOKENS)
    matrices = model.matmuls if request.setup.unties_head else model.matrices
    squares = _damage(model, matrices.values(), batches, request, rounded)
    if not squares.isfinite().all():
        raise RunError(f"{model.inventory.model} gave gradients that are not finite")
    # All windows share out the damage, but only a fair sample can tell how much there is.
    typical_part = (squares[:for_scale].sum() / squares.sum()).nan_to_num()
    damages = squares.sum(0) * typical_part / (2 * typical.scored.sum())
    scores = {
        name: damage / matrix.weight.elements
        for (name, matrix), damage in zip(matrices.items(), damages.tolist(), strict=True)
    }
    return Scores(dict(sorted(scores.items(), key=lambda item: -item[1])))


def _damage(
    model: LoadedModel,
    matrices: Iterable[Matrix],
    batches: list[Batch],
    request: Score,
    rounded: RoundedWeights | None,
) -> Tensor:
    """The formula's sum of squares: [batch, matrix]."""
    generator = torch.Generator().manual_seed(request.setup.seed)
    columns = {matrix: column for column, matrix in enumerate(matrices)}
    squares = torch.zeros(len(batches), len(columns), device=model.device)
    progress("scoring", 0, len(batches))
    with unrounded_for_gradients(model):
        changes = {matrix: _change(matrix, request, rounded) for matrix in columns}
        by_token = {matrix for matrix in columns if _errs_by_token(matrix, request, rounded)}

        def observe(matrix: Matrix, expert: int, inputs: Tensor, gradient: Tensor) -> None:
            effects = changes[matrix](inputs, expert) * gradient
            if matrix not in by_token:
                # An expert sees only some tokens, so its windows cannot be told apart.
                whole = len(effects) == batch.tokens.numel() and not matrix.weight.fused
                effects = effects.unflatten(
                    0, batch.tokens.shape if whole else (1, len(effects))
                ).mT
            squares[row, columns[matrix]] += effects.sum(-1, dtype=torch.float32).square().sum()

        for row, batch in enumerate(batches):
            backpropagate(model, batch, generator, observe, columns)
            progress("scoring", row + 1, len(batches))
        changes.clear()  # before the working copy comes back
    return squares.cpu().double()


def _errs_by_token(matrix: Matrix, request: Score, rounded: RoundedWeights | None) -> bool:
    """Whether errors are related within a token, rather than within an output.

    A plain cast errs independently for each output, and alike for a window's tokens, which are
    alike. But a rounded input reaches all of its token's outputs, and compensation sets one
    output's error against another's.
    """
    low = Precision.parse(request.low)
    compensated = rounded_source(matrix, low.weights, rounded) is not None
    return compensated or rounds_inputs(low)


def _change(matrix: Matrix, request: Score, rounded: RoundedWeights | None) -> Change:
    high, low = Precision.parse(request.high), Precision.parse(request.low)
    high_values = device_values(matrix, high.weights, request.setup)
    low_values = device_values(matrix, low.weights, request.setup, rounded)
    if is_plain(high) and is_plain(low):
        difference = (low_values - high_values).bfloat16()
        return lambda inputs, expert: multiply(inputs, difference[expert].to(inputs.dtype))
    # bfloat16 holds block formats exactly, and scaled ones far finer than their own steps.
    at_high = partial(_outputs, high_values.bfloat16(), high, request.setup)
    at_low = partial(_outputs, low_values.bfloat16(), low, request.setup)
    return lambda inputs, expert: at_low(inputs, expert) - at_high(inputs, expert)


def _outputs(
    values: Tensor, precision: Precision, setup: Setup, inputs: Tensor, expert: int
) -> Tensor:
    on = caster(precision.activations, setup)
    return multiply(inputs.float(), values[expert].float(), precision, on)
