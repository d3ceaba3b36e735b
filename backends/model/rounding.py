"""The `Round` request: a block at a time, and each weight kept once it is done."""

import math
from collections.abc import Iterable

import torch
from msgspec.structs import replace

from mpconsole.backends.formats.blocks import SHARED_EXPONENT, SharedExponent
from mpconsole.backends.model.blocks import Runner
from mpconsole.backends.model.feedback import Curvature, round_slabs
from mpconsole.backends.model.gradients import Call, Observer, sweep
from mpconsole.backends.model.matrices import Matrix
from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.model.rounded import STORED_DTYPE, RoundedWeights
from mpconsole.backends.model.scoring import score_weights
from mpconsole.backends.model.windows import Windows
from mpconsole.core.errors import RunError
from mpconsole.core.files import cache
from mpconsole.core.measure.memory import curvature_bytes, rounding_bytes
from mpconsole.core.measure.preflight import check_roundable, check_space, setup_key
from mpconsole.core.measure.protocol import BlockAxis, Round, Rounding, Score, Scores
from mpconsole.core.precision.formats import Precision


def round_weights(runner: Runner, calibration: Windows, request: Round) -> Rounding:
    model, setup, dtype = runner.model, request.setup, Precision.parse(request.low).weights
    check_roundable(dtype)
    model.check_names(names := set(request.weights))
    variant = "_heads" if request.reorders_heads else ""
    store = RoundedWeights(cache.entry("rounding", f"{dtype}-{setup_key(setup)}{variant}", ""))
    # A port scales a convolution by its batch norm before the cast, which would undo our rounding.
    asked = (matrix for name, matrix in model.matrices.items() if name in names)
    wanted = [matrix for matrix in asked if not matrix.weight.convolution]
    missing = [matrix for matrix in wanted if not store.intact(matrix.weight)]
    needed = sum(matrix.weight.elements for matrix in missing) * STORED_DTYPE.itemsize
    check_space(store.folder, needed, "rounding")
    if missing:
        # Scores from windows that the rounding was fitted to would be too hopeful.
        can_spare = len(calibration) >= 4 * setup.score_windows
        fitted = calibration[setup.score_windows :] if can_spare else calibration
        grids = {matrix: _grid(model, matrix, dtype, request) for matrix in missing}
        if model.inventory.task == "causal":  # every token predicts the next, so all can count
            fitted = Windows(fitted.tokens, torch.ones_like(fitted.scored))
        rounder = _Rounder(store, grids, setup.block_axis, model)
        sweep(runner, runner.batches(fitted), rounder, setup.seed, "rounding", store.folder.name)
    scoring = Score(setup, request.high, request.low, str(store.folder), request.middle)
    stored = sorted(name for name, matrix in model.matrices.items() if matrix.weight in store)
    key = cache.digest(replace(scoring, setup=setup.for_results()), stored)
    if (scores := cache.load("rounding-scores", key, Scores)) is None:
        spared = calibration[: setup.score_windows]  # so that no fitted one is picked as unusual
        scores = score_weights(runner, spared, scoring, store)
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


class _Rounder(Observer):
    """Every matrix is fitted within the unrounded model, so any mix of them can be used."""

    def __init__(
        self,
        store: RoundedWeights,
        grids: dict[Matrix, SharedExponent],
        axis: BlockAxis,
        model: LoadedModel,
    ) -> None:
        super().__init__()
        self.matrices = grids
        self.working_bytes = rounding_bytes(matrix.weight for matrix in grids)
        self._store, self._grids, self._axis, self._model = store, grids, axis, model
        self._curvatures: dict[tuple[Matrix, int], Curvature] = {}

    def nbytes(self, matrix: Matrix) -> int:
        return matrix.weight.experts * curvature_bytes(matrix.weight)

    def add(self, matrix: Matrix, expert: int, calls: Iterable[Call], *, last: bool) -> None:
        for call in calls:
            self._curvature(matrix, expert).observe(call.inputs, call.gradient)

    def finish(self, matrix: Matrix, expert: int) -> None:
        curvature, grid = self._curvature(matrix, expert), self._grids[matrix]
        del self._curvatures[matrix, expert]
        if not all(tensor.isfinite().all() for tensor in curvature.tensors):
            raise RunError(f"{self._model.inventory.model} gave gradients that are not finite")
        stored = torch.empty(matrix.weight.shape[-2:], dtype=STORED_DTYPE)
        slabs = (values for _, values in matrix.slices(expert, None, rows=curvature.slab))
        rounded = round_slabs(slabs, curvature, grid, self._axis)
        for part, slab in zip(matrix.as_matrix(stored).split(curvature.slab), rounded, strict=True):
            part.copy_(slab)
        self._store.save(matrix.weight.name, stored, expert)

    def _curvature(self, matrix: Matrix, expert: int) -> Curvature:
        if (matrix, expert) not in self._curvatures:
            sizes = matrix.outputs, matrix.inputs, self._grids[matrix].size
            self._curvatures[matrix, expert] = Curvature(*sizes, self._model.device)
        return self._curvatures[matrix, expert]
