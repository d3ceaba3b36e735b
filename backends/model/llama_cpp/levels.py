"""Scores and compensated rounding for llama.cpp, where each weight has levels of its own.

One sweep gives a matrix's curvature, and all of its levels are rounded from that.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache as remembered

import torch
from torch import Tensor

from mpconsole.backends.formats.gguf_blocks import pack
from mpconsole.backends.formats.gguf_grids import GGUF_GRIDS
from mpconsole.backends.model.blocks import Runner
from mpconsole.backends.model.calibration import fitted_windows
from mpconsole.backends.model.curvature import Curvature, RowCurvature
from mpconsole.backends.model.feedback import Across, Along, Slab, alike_slabs, round_with_feedback
from mpconsole.backends.model.gradients import Call, Observer, sweep
from mpconsole.backends.model.llama_cpp.encodings import Encodings, RoundedLevels, store_of
from mpconsole.backends.model.matrices import Matrix, Setting, runs
from mpconsole.backends.model.rounding import slabs_at_once
from mpconsole.backends.model.scoring import score_settings
from mpconsole.backends.model.windows import Splits, Windows
from mpconsole.core.errors import RunError
from mpconsole.core.files import cache
from mpconsole.core.measure.memory import CURVATURE_SLAB, curvature_bytes, rounding_bytes
from mpconsole.core.measure.preflight import check_space, setup_key
from mpconsole.core.measure.protocol import ROUNDING, ByBlock, ByLevel, Rounding, RoundLevels
from mpconsole.core.precision.formats import Precision, number_format

Levels = Mapping[str, Collection[str]]  # by weight, its types


def score_levels(
    runner: Runner,
    calibration: Windows,
    encodings: Encodings,
    levels: Levels,
    rounded: RoundedLevels | None = None,
    input_blocks: Sequence[int] = (),
) -> tuple[ByLevel, ByBlock]:
    """Against the unrounded model: of the weights' errors, and apart from those, of casting their
    inputs in blocks of these sizes. A head that is the embedding counts towards that."""
    model, dtypes = encodings.model, sorted({dtype for own in levels.values() for dtype in own})
    pairs = [(encodings.matrices[name], dtype) for name, own in levels.items() for dtype in own]
    wanted = ((matrix, Precision.parse(dtype)) for matrix, dtype in pairs)
    found = dict(zip(pairs, encodings.settings(wanted, rounded), strict=True))

    def settings_of(stored: Matrix, used: Matrix) -> list[Setting | None]:
        multiplies = used is not model.embedding
        of_inputs = (
            Setting(input_block=block) if multiplies and used.inputs % block == 0 else None
            for block in input_blocks
        )
        return [Setting(), *(found.get((stored, dtype)) for dtype in dtypes), *of_inputs]

    settings = {matrix: settings_of(matrix, matrix) for matrix, _ in pairs}
    if is_tied := encodings.ties_head and model.embedding in settings:
        settings[model.head] = settings_of(model.embedding, model.head)
    scored, _ = score_settings(runner, calibration, encodings.setup, settings)
    embedding, head = model.embedding.weight.name, model.head.weight.name
    for scores in scored:
        if is_tied and head in scores:
            scores[embedding] = scores.get(embedding, 0) + scores.pop(head)
    by_block = dict(zip(map(str, input_blocks), scored[len(dtypes) :], strict=True))
    return dict(zip(dtypes, scored, strict=False)), by_block


def round_levels(
    runner: Runner, splits: Splits, encodings: Encodings, request: RoundLevels
) -> Rounding:
    setup, levels = request.setup.for_calibration(), request.levels
    fitted = fitted_windows(runner, splits, setup, request.effort)
    key = cache.digest(setup_key(setup.for_text()), fitted.digest, encodings.ties_head)
    missing: dict[Matrix, list[str]] = {}
    for name, dtypes in levels.items():
        matrix = encodings.matrices[name]
        if own := [dtype for dtype in dtypes if not store_of(dtype, key).intact(matrix.weight)]:
            missing[matrix] = own
    if missing:
        sizes = (
            number_format(dtype).bytes_of(matrix.weight.elements)
            for matrix, dtypes in missing.items()
            for dtype in dtypes
        )
        check_space(store_of("", key).folder, int(sum(sizes)), "rounding")
        rounder = _Rounder(encodings, missing, key, slabs_at_once(runner, missing))
        sweep(runner, runner.batches(fitted), rounder, setup.seed, ROUNDING, key)
    checksums = [
        store_of(dtype, key).checksum(encodings.matrices[name].weight)
        for name, dtypes in levels.items()
        for dtype in dtypes
    ]
    rounded = RoundedLevels(key, levels, cache.digest(checksums))
    name = rounded.save()
    if (scores := cache.load("rounding-scores", name, ByLevel)) is None:
        spared = splits.calibration[: setup.score_windows]  # or a fitted one might count as unusual
        scores = score_levels(runner, spared, encodings, levels, rounded)[0] if levels else {}
        cache.store("rounding-scores", name, scores)
    return Rounding(name, {}, digest=rounded.digest, tokens=fitted.size, by_level=scores)


class _Rounder(Observer):
    """Every matrix is fitted within the unrounded model, so any mix of them can be used.

    An embedding that is the head too must suit both uses. The sweep meets the head first, and its
    curvature waits among the results, where a resume finds it.
    """

    def __init__(
        self, encodings: Encodings, levels: Mapping[Matrix, list[str]], key: str, at_once: int
    ) -> None:
        super().__init__()
        self._model, self._levels, self._key = encodings.model, levels, key
        embedding, head, is_tied = self._model.embedding, self._model.head, encodings.ties_head
        self._of_rows = {embedding, head} if is_tied else {embedding}
        self.matrices = [*levels, head] if is_tied and embedding in levels else list(levels)
        self._at_once = at_once
        self.working_bytes = rounding_bytes((matrix.weight for matrix in levels), at_once)
        self._curvatures: dict[tuple[Matrix, int], Curvature | RowCurvature] = {}

    def nbytes(self, matrix: Matrix) -> int:
        if matrix in self._of_rows:
            return matrix.inputs**2 * torch.float32.itemsize
        return matrix.weight.experts * curvature_bytes(matrix.weight)

    def add(self, matrix: Matrix, expert: int, calls: Iterable[Call], *, last: bool) -> None:
        curvature = self._curvature(matrix, expert)
        for call in calls:
            if matrix is self._model.embedding:  # an error in a row is one in the output itself
                curvature.observe(call.gradient, torch.ones_like(call.inputs))
            else:
                curvature.observe(call.inputs, call.gradient)

    def finish(self, matrix: Matrix, expert: int) -> None:
        curvature, model = self._curvature(matrix, expert), self._model
        del self._curvatures[matrix, expert]
        if not curvature.is_finite():
            raise RunError(f"{model.inventory.model} gave gradients that are not finite")
        if isinstance(curvature, Curvature):
            across = (Across(moments.estimate()) for moments in curvature.outputs)
            self._round(matrix, expert, across, curvature.inputs.estimate())
        elif matrix is model.head:
            self.results[matrix.weight.name] = curvature.estimate().cpu()
        else:
            along = curvature.estimate().cpu() + self.results.get(model.head.weight.name, 0)
            apart = remembered(lambda rows: Across(torch.eye(rows, device=model.device)))
            self._round(matrix, expert, map(apart, _slabs(matrix)), along.to(model.device))

    def _round(self, matrix: Matrix, expert: int, across: Iterator[Across], along: Tensor) -> None:
        grids = {dtype: GGUF_GRIDS[dtype] for dtype in self._levels[matrix]}
        one_of_each_size = {grid.size: grid for grid in grids.values()}
        factored = {size: Along(along, grid) for size, grid in one_of_each_size.items()}
        encoded: dict[str, list[Tensor]] = {dtype: [] for dtype in grids}
        stored = matrix.source(expert).to(self._model.device).split(CURVATURE_SLAB)
        for group in alike_slabs(_slabs(matrix), self._at_once):
            pairs = [(rows.float().contiguous(), next(across)) for rows in stored[group]]
            for dtype, grid in grids.items():
                slabs = [Slab(w, own, factored[grid.size], grid.units(w)) for w, own in pairs]
                rounded = round_with_feedback(slabs, grid)
                for slab, (values, scales) in zip(slabs, rounded, strict=True):
                    assert slab.units is not None
                    encoded[dtype].append(pack(values, scales, slab.units, dtype))
        for dtype, parts in encoded.items():
            store_of(dtype, self._key).save(matrix.weight.name, torch.cat(parts), expert)

    def _curvature(self, matrix: Matrix, expert: int) -> Curvature | RowCurvature:
        if (matrix, expert) not in self._curvatures:
            device = self._model.device
            self._curvatures[matrix, expert] = (
                RowCurvature(matrix.inputs, device)
                if matrix in self._of_rows
                else Curvature(_slabs(matrix), matrix.inputs, device)
            )
        return self._curvatures[matrix, expert]


def _slabs(matrix: Matrix) -> list[int]:
    return [slab.stop - slab.start for slab in runs(slice(0, matrix.outputs), CURVATURE_SLAB)]
