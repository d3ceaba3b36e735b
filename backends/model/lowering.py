"""Putting a model's matrices at their precisions, touching only those that change."""

from collections.abc import Hashable, Mapping

from torch import Tensor

from mpconsole.backends.model.arithmetic import cast_weights
from mpconsole.backends.model.matrix import Matrix
from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.model.store import RoundedWeights
from mpconsole.core.errors import unknown
from mpconsole.core.measure.protocol import BlockAxis
from mpconsole.core.precision.formats import Precision


def apply_precisions(
    model: LoadedModel,
    precisions: Mapping[str, Precision],
    axis: BlockAxis,
    rounded: RoundedWeights | None = None,
) -> None:
    """Matrices that are not named go back to their unrounded values."""
    if strangers := precisions.keys() - model.matmuls.keys():
        raise unknown("weight", min(strangers), model.matmuls)
    for name, matrix in model.matmuls.items():
        matrix.precision = precision = precisions.get(name)
        if precision is None:
            matrix.restore()
            continue
        source = rounded_source(matrix, precision.weights, rounded)
        wanted: Hashable = (precision.weights, axis, source and source.folder)
        if matrix.holds != wanted:
            matrix.assign(device_values(matrix, precision.weights, axis, rounded), wanted)


def device_values(
    matrix: Matrix, dtype: str, axis: BlockAxis, rounded: RoundedWeights | None = None
) -> Tensor:
    """[experts, out, in] as a device would hold them, given the checkpoint or `rounded`."""
    if source := rounded_source(matrix, dtype, rounded):
        # Cast all the same, as the device will: this measures what it would really compute.
        values = matrix.as_matrices(source.load(matrix.weight.name)).to(matrix.values.device)
        return cast_weights(values.float(), dtype, axis)
    return cast_weights(matrix.original(), dtype, axis)


def rounded_source(
    matrix: Matrix, dtype: str, rounded: RoundedWeights | None
) -> RoundedWeights | None:
    if rounded is not None and rounded.format == dtype and matrix.weight.name in rounded:
        return rounded
    return None
