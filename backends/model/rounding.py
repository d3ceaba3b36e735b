"""The `Round` request: a block at a time, and each weight kept once it is done."""

import math
from collections.abc import Iterable

import torch
from msgspec.structs import replace

from mpconsole.backends.formats.blocks import SHARED_EXPONENT, SharedExponent
from mpconsole.backends.formats.grids import FP8_TILE, Grid, exponent_grid, spread
from mpconsole.backends.formats.products import cast_weights
from mpconsole.backends.model.blocks import Runner
from mpconsole.backends.model.calibration import fitted_windows
from mpconsole.backends.model.curvature import Curvature
from mpconsole.backends.model.feedback import round_slabs
from mpconsole.backends.model.gradients import Call, Observer, sweep
from mpconsole.backends.model.matrices import Matrix, runs
from mpconsole.backends.model.rounded import STORED_DTYPE, RoundedWeights
from mpconsole.backends.model.scoring import score_weights
from mpconsole.backends.model.windows import Splits
from mpconsole.core.errors import RunError
from mpconsole.core.files import cache
from mpconsole.core.measure.memory import CURVATURE_SLAB, curvature_bytes, rounding_bytes
from mpconsole.core.measure.preflight import check_roundable, check_space, setup_key
from mpconsole.core.measure.protocol import ROUNDING, Round, Rounding, Score, Scores
from mpconsole.core.precision.formats import Precision

_MOST_SLABS = 16  # their tiles then outnumber the processors of any GPU


def round_weights(runner: Runner, splits: Splits, request: Round) -> Rounding:
    model, setup, dtype = runner.model, request.setup, Precision.parse(request.low).weights
    check_roundable(dtype, packed=setup.packed)
    model.check_names(names := set(request.weights))
    fitted = fitted_windows(runner, splits, setup, request.effort)
    key = cache.digest(setup_key(setup), request.reorders_heads, fitted.digest)
    store = RoundedWeights(cache.entry("rounding", f"{dtype}-{key}", ""))
    # A port scales a convolution by its batch norm before the cast, which would undo our rounding.
    asked = (matrix for name, matrix in model.matrices.items() if name in names)
    wanted = [matrix for matrix in asked if not matrix.weight.convolution]
    missing = [matrix for matrix in wanted if not store.intact(matrix.weight)]
    needed = sum(matrix.weight.elements for matrix in missing) * STORED_DTYPE.itemsize
    check_space(store.folder, needed, "rounding")
    if missing:
        rounder = _Rounder(store, missing, request, runner)
        sweep(runner, runner.batches(fitted), rounder, setup.seed, ROUNDING, store.folder.name)
    scoring = Score(setup, request.high, request.low, str(store.folder), request.middle)
    stored = {
        m.weight.name: store.checksum(m.weight)
        for m in model.matrices.values()
        if m.weight in store
    }
    key = cache.digest(replace(scoring, setup=setup.for_results()), stored)
    if (scores := cache.load("rounding-scores", key, Scores)) is None:
        spared = splits.calibration[: setup.score_windows]  # or a fitted one might count as unusual
        scores = score_weights(runner, spared, scoring, store)
        cache.store("rounding-scores", key, scores)
    digest = cache.digest([stored[matrix.weight.name] for matrix in wanted])
    return Rounding(str(store.folder), scores.scores, scores.middle, digest, fitted.size)


def slabs_at_once(runner: Runner, matrices: Iterable[Matrix]) -> int:
    """A GPU takes a step of several slabs in one's launches. A CPU would only lose its cache."""
    weights = [matrix.weight for matrix in matrices]
    count = 1 if runner.model.device.type == "cpu" else _MOST_SLABS
    # The other half of the room is for the sweep that the rounding is part of.
    while count > 1 and rounding_bytes(weights, count) > runner.budget.spare // 2:
        count -= 1
    return count


class _Rounder(Observer):
    """Every matrix is fitted within the unrounded model, so any mix of them can be used."""

    def __init__(
        self, store: RoundedWeights, matrices: list[Matrix], request: Round, runner: Runner
    ) -> None:
        super().__init__()
        self.matrices = matrices
        self._at_once = slabs_at_once(runner, matrices)
        self.working_bytes = rounding_bytes((each.weight for each in matrices), self._at_once)
        self._store, self._request, self._setup = store, request, request.setup
        self._model = runner.model
        self._curvatures: dict[tuple[Matrix, int], Curvature] = {}

    def nbytes(self, matrix: Matrix) -> int:
        return matrix.weight.experts * curvature_bytes(matrix.weight)

    def add(self, matrix: Matrix, expert: int, calls: Iterable[Call], *, last: bool) -> None:
        for call in calls:
            self._curvature(matrix, expert).observe(call.inputs, call.gradient)

    def finish(self, matrix: Matrix, expert: int) -> None:
        curvature, grid = self._curvature(matrix, expert), self._grid(matrix, expert)
        del self._curvatures[matrix, expert]
        if not curvature.is_finite():
            raise RunError(f"{self._model.inventory.model} gave gradients that are not finite")
        source = matrix.source(expert).to(self._model.device)
        stored = source.new_empty(matrix.weight.shape[-2:], dtype=STORED_DTYPE)
        packed, axis, all_scales = self._setup.packed, self._setup.block_axis, []
        rounded = round_slabs(source, curvature, grid, axis, self._shard(matrix), self._at_once)
        parts = matrix.as_matrix(stored).split(curvature.slabs)
        for part, (values, scales) in zip(parts, rounded, strict=True):
            if packed:
                values = grid.elements.nearest(values / spread(scales, grid.size, matrix.inputs))
                all_scales.append(scales)
            elif self._store.format == "mxfp8":  # the cast may pick a finer scale, and clip
                shards = values.split(self._shard(matrix) * (axis == "input") or matrix.inputs, 1)
                values = torch.cat([cast_weights(shard, "mxfp8", axis) for shard in shards], 1)
            part.copy_(values)
        self._store.save(
            matrix.weight.name, stored, expert, torch.cat(all_scales) if packed else None
        )

    def _curvature(self, matrix: Matrix, expert: int) -> Curvature:
        if (matrix, expert) not in self._curvatures:
            on_outputs = self._setup.block_axis == "output"
            block = self._shared_exponent(matrix).size if on_outputs else FP8_TILE
            step = max(1, CURVATURE_SLAB // block) * block
            slabs = runs(slice(0, matrix.outputs), step, self._shard(matrix) * on_outputs)
            sizes = [slab.stop - slab.start for slab in slabs]
            self._curvatures[matrix, expert] = Curvature(sizes, matrix.inputs, self._model.device)
        return self._curvatures[matrix, expert]

    def _grid(self, matrix: Matrix, expert: int) -> Grid:
        if self._setup.packed:
            return matrix.grid(self._store.format, expert)
        return exponent_grid(self._shared_exponent(matrix))

    def _shared_exponent(self, matrix: Matrix) -> SharedExponent:
        """Where a head's outputs get reordered, they share one scale, which suits any order."""
        shared = SHARED_EXPONENT[self._store.format]
        moves_blocks = self._request.reorders_heads and self._setup.block_axis == "output"
        if not moves_blocks or matrix.weight.role not in ("q", "k", "qkv"):
            return shared
        config = self._model.network.config.get_text_config()
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return SharedExponent(math.lcm(shared.size, head), shared.elements)

    def _shard(self, matrix: Matrix) -> int:
        """Only if its edge falls within a block."""
        if self._setup.packed:
            return 0
        shard = matrix.weight.shard(self._setup.block_axis, self._setup.shards)
        return shard if shard % self._shared_exponent(matrix).size else 0
