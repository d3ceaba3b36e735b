"""The `Round` request: as many weights at a time as memory allows, each kept once it is done."""

import math
from collections.abc import Iterator

import psutil
import torch
from torch import Tensor

from mpconsole.backends.formats.blocks import SHARED_EXPONENT, SharedExponent
from mpconsole.backends.model.feedback import Curvature, round_matrix
from mpconsole.backends.model.gradients import backpropagate, unrounded_for_gradients
from mpconsole.backends.model.matrices import Matrix
from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.model.rounded import STORED_DTYPE, RoundedWeights
from mpconsole.backends.model.scoring import score_weights
from mpconsole.backends.model.windows import Windows
from mpconsole.backends.serving import progress
from mpconsole.core.devices.host import host_bytes
from mpconsole.core.errors import RunError, unknown
from mpconsole.core.files import cache
from mpconsole.core.measure.preflight import check_roundable, check_space, setup_key
from mpconsole.core.measure.protocol import Round, Rounding, Score, Scores, Setup
from mpconsole.core.precision.formats import Precision

_LEAST_BUDGET = 2 << 30  # lets a small model finish in one pass over the text

Grids = dict[Matrix, SharedExponent]


def round_weights(model: LoadedModel, calibration: Windows, request: Round) -> Rounding:
    setup, dtype = request.setup, Precision.parse(request.low).weights
    check_roundable(dtype)
    if strangers := set(request.weights) - model.matmuls.keys():
        raise unknown("weight", min(strangers), model.matmuls)
    variant = "_heads" if request.reorders_heads else ""
    store = RoundedWeights(cache.entry("rounding", f"{dtype}-{setup_key(setup)}{variant}", ""))
    # A port scales a convolution by its batch norm before the cast, which would undo our rounding.
    asked = (matrix for name, matrix in model.matrices.items() if name in request.weights)
    wanted = [matrix for matrix in asked if not matrix.weight.convolution]
    missing = [matrix for matrix in wanted if not store.intact(matrix.weight.name)]
    needed = sum(matrix.weight.elements for matrix in missing) * STORED_DTYPE.itemsize
    check_space(store.folder, needed, "rounding")
    if missing:
        # Scores from windows that the rounding was fitted to would be too hopeful.
        can_spare = len(calibration) >= 4 * setup.score_windows
        fitted = calibration[setup.score_windows :] if can_spare else calibration
        grids = {matrix: _grid(model, matrix, dtype, request) for matrix in missing}
        _round_into(store, model, fitted, grids, setup)
    scoring = Score(setup, request.high, request.low, str(store.folder), request.middle)
    key = cache.digest(scoring, sorted(name for name in model.matrices if name in store))
    if (scores := cache.load("rounding-scores", key, Scores)) is None:
        spared = calibration[: setup.score_windows]  # so that no fitted one is picked as unusual
        scores = score_weights(model, spared, scoring, store)
        cache.store("rounding-scores", key, scores)
    return Rounding(str(store.folder), scores.scores, scores.middle)


def _grid(model: LoadedModel, matrix: Matrix, dtype: str, request: Round) -> SharedExponent:
    """Where a head's outputs get reordered, they share one scale, which suits any order."""
    grid = SHARED_EXPONENT[dtype]
    moves_blocks = request.reorders_heads and request.setup.block_axis == "output"
    if not moves_blocks or matrix.weight.role not in ("q", "k", "qkv"):
        return grid
    config = model.network.config.get_text_config()
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return SharedExponent(math.lcm(grid.size, head), grid.elements)


def _round_into(
    store: RoundedWeights,
    model: LoadedModel,
    windows: Windows,
    grids: Grids,
    setup: Setup,
) -> None:
    """Every matrix is fitted within the unrounded model, so any mix of them can be used."""
    with unrounded_for_gradients(model):
        stages = list(_stages(grids, _budget(model)))
        for number, stage in enumerate(stages, 1):
            part = f", part {number} of {len(stages)}" if len(stages) > 1 else ""
            curvatures = _calibrate(model, windows, stage, setup.seed, f"calibrating{part}")
            for done, (matrix, grid) in enumerate(stage.items()):
                progress(f"rounding{part}", done, len(stage))
                experts = zip(matrix.original(), curvatures.pop(matrix), strict=True)
                rounded = [round_matrix(*expert, grid, setup.block_axis) for expert in experts]
                store.save(matrix.weight.name, matrix.as_stored(torch.stack(rounded)))
            progress(f"rounding{part}", len(stage), len(stage))


def _budget(model: LoadedModel) -> int:
    """Bytes for curvatures: about a float32 copy of the model, and at most half of what is free."""
    if model.device.type == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(model.device)[0]
    else:
        free = min(psutil.virtual_memory().available, host_bytes())
    return min(free // 2, max(_LEAST_BUDGET, model.inventory.parameters * torch.float32.itemsize))


def _stages(grids: Grids, budget: int) -> Iterator[Grids]:
    """Runs of matrices whose curvatures fit the budget together, or else single matrices."""
    stage: Grids = {}
    taken = 0
    for matrix, grid in grids.items():
        needed = sum(part.nbytes for one in _empty(matrix, grid, "meta") for part in one.tensors)
        if stage and taken + needed > budget:
            yield stage
            stage, taken = {}, 0
        stage[matrix] = grid
        taken += needed
    yield stage


def _calibrate(
    model: LoadedModel, windows: Windows, grids: Grids, seed: int, label: str
) -> dict[Matrix, list[Curvature]]:
    """A curvature for each expert of each matrix."""
    curvatures = {matrix: _empty(matrix, grid, model.device) for matrix, grid in grids.items()}

    def observe(matrix: Matrix, expert: int, inputs: Tensor, gradient: Tensor) -> None:
        curvatures[matrix][expert].observe(inputs, gradient)

    if model.inventory.task == "causal":  # every token predicts the next, so all can count
        windows = Windows(windows.tokens, torch.ones_like(windows.scored))
    batches = windows.batches()
    generator = torch.Generator().manual_seed(seed)
    for done, batch in enumerate(batches):
        progress(label, done, len(batches))
        backpropagate(model, batch, generator, observe, grids)
    progress(label, len(batches), len(batches))
    sums = (tensor for each in curvatures.values() for one in each for tensor in one.tensors)
    if not all(tensor.isfinite().all() for tensor in sums):
        raise RunError(f"{model.inventory.model} gave gradients that are not finite")
    return curvatures


def _empty(matrix: Matrix, grid: SharedExponent, device: torch.device | str) -> list[Curvature]:
    experts, outputs, inputs = matrix.values.shape
    return [Curvature(outputs, inputs, grid.size, device) for _ in range(experts)]
