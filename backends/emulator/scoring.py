"""Sensitivity scores from output gradients. `protocol.Scores` gives the formula."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mpconsole.backends.emulator import arithmetic
from mpconsole.backends.emulator.gradients import backpropagate, unrounded_for_gradients
from mpconsole.backends.emulator.lowering import device_values, rounded_source
from mpconsole.backends.emulator.matrix import Matrix
from mpconsole.backends.emulator.model import LoadedModel
from mpconsole.backends.emulator.windows import Windows
from mpconsole.backends.rounding.store import RoundedWeights
from mpconsole.backends.serving import progress
from mpconsole.core.emulation.protocol import Score, Scores
from mpconsole.core.errors import RunError
from mpconsole.core.policies.precision import Precision

_BATCH_TOKENS = 512  # a backward pass holds every layer's activations

Change = Callable[[Tensor, int], Tensor]  # from inputs and an expert, the change in outputs


def score_weights(
    model: LoadedModel, calibration: Windows, request: Score, rounded: RoundedWeights | None
) -> Scores:
    windows = calibration[: request.setup.score_windows]
    batches = windows.batches(_BATCH_TOKENS)
    chance = torch.Generator().manual_seed(request.setup.seed)
    totals = {matrix: torch.zeros((), device=model.device) for matrix in model.matrices.values()}
    progress("scoring", 0, len(batches))
    with unrounded_for_gradients(model):
        changes = {matrix: _change(matrix, request, rounded) for matrix in totals}
        by_token = {matrix for matrix in totals if _errs_by_token(matrix, request, rounded)}

        def observe(matrix: Matrix, expert: int, inputs: Tensor, gradient: Tensor) -> None:
            effects = changes[matrix](inputs, expert) * gradient
            if matrix not in by_token:
                # An expert sees only some tokens, so its windows cannot be told apart.
                whole = len(effects) == batch.tokens.numel() and not matrix.weight.fused
                effects = effects.unflatten(
                    0, batch.tokens.shape if whole else (1, len(effects))
                ).mT
            totals[matrix] += effects.sum(-1, dtype=torch.float32).square().sum()

        for done, batch in enumerate(batches, 1):
            backpropagate(model, batch, chance, observe)
            progress("scoring", done, len(batches))
        changes.clear()  # before the working copy comes back
    if not all(total.isfinite() for total in totals.values()):
        raise RunError(f"{model.inventory.model} gave gradients that are not finite")
    tokens = int(windows.scored.sum())
    scores = {
        matrix.weight.name: total.item() / (2 * tokens * matrix.weight.elements)
        for matrix, total in totals.items()
    }
    return Scores(dict(sorted(scores.items(), key=lambda item: -item[1])))


def _errs_by_token(matrix: Matrix, request: Score, rounded: RoundedWeights | None) -> bool:
    """Whether errors are related within a token, rather than within an output.

    A plain cast errs independently for each output, and alike for a window's tokens, which are
    alike. But a rounded input reaches all of its token's outputs, and compensation sets one
    output's error against another's.
    """
    low = Precision.parse(request.low)
    compensated = rounded_source(matrix, low.weights, rounded) is not None
    return compensated or arithmetic.rounds_inputs(low)


def _change(matrix: Matrix, request: Score, rounded: RoundedWeights | None) -> Change:
    high, low = Precision.parse(request.high), Precision.parse(request.low)
    high_values = device_values(matrix, high.weights, request.setup.block_axis)
    low_values = device_values(matrix, low.weights, request.setup.block_axis, rounded)
    if arithmetic.is_plain(high) and arithmetic.is_plain(low):
        difference = (low_values - high_values).bfloat16()
        return lambda inputs, expert: arithmetic.multiply(
            inputs, difference[expert].to(inputs.dtype)
        )
    # bfloat16 holds block formats exactly, and scaled ones far finer than their own steps.
    at_high = partial(_outputs, high_values.bfloat16(), high)
    at_low = partial(_outputs, low_values.bfloat16(), low)
    return lambda inputs, expert: at_low(inputs, expert) - at_high(inputs, expert)


def _outputs(values: Tensor, precision: Precision, inputs: Tensor, expert: int) -> Tensor:
    return arithmetic.multiply(inputs.float(), values[expert].float(), precision)
