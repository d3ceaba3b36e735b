"""How a checkpoint's matrix lies to the original's, and whether rounding alone explains that."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from mpconsole.backends.model.matrices import Cast, Matrix
from mpconsole.core.measure.checkpoints import StoredAs

_SLICE_ELEMENTS = 1 << 20  # several copies of a slice are made
_TINY = 1e-30

# Each error is relative, and of the root mean square. Rounding to 4 bits gives 0.1 to 0.2, and to
# 2 bits up to 0.5. Flushing everything to zero gives 1.
_WORSE_THAN_ANY_ROUNDING = 0.8
_WORSE_THAN_ANY_FLOAT = 0.5  # where the file does not say what its values were rounded to
_TIMES_ITS_PEERS = 3.0
_LEAST_COSINE = 0.3
_LEAST_NOTABLE = 0.1
_FEWEST_PEERS = 3
_OUTGROWN = 1.5  # times the largest value of its row
_FEWEST_FAR, _MOSTLY = 10, 0.85  # values of a row, and the share of those that have one gain
# Rounding shrinks values by about the square of its error. A gain beyond that is a wrong scale.
# Casting FP8 again, to the scale of merged modules, can alone shrink them by 3.3 %.
_MATRIX_GAIN, _ROW_GAIN, _SHRINKAGE = 0.05, 0.25, 2.0
_IDLE_ROW = 0.1  # of the mean row's energy. A shared scale may rightly flush such a row


@dataclass(frozen=True)
class Folded:
    """The factors that a quantiser moved into a matrix, and out of its neighbours."""

    columns: Tensor | None = None
    rows: Tensor | None = None

    def applied(self, values: Tensor, part: slice) -> Tensor:
        """To some rows of the original."""
        if self.columns is not None:
            values = values * self.columns
        return values if self.rows is None else values * self.rows[part, None]


@dataclass(frozen=True)
class Fit:
    """Of one expert. With w the original's values and q the checkpoint's, sums along each row."""

    ww: Tensor
    wq: Tensor
    qq: Tensor
    errors: Tensor  # of (q - w)^2
    column_gains: Tensor
    group_gains: Tensor  # as `_overgrown` gives them

    @property
    def row_gains(self) -> Tensor:
        """The factor that takes each row of the original nearest to the checkpoint's."""
        return _gains(self.wq, self.ww)

    @property
    def is_ruined(self) -> bool:
        """Whether it bears no likeness to the original."""
        return not self.wq.sum() > _LEAST_COSINE * (self.ww.sum() * self.qq.sum()).sqrt()

    @property
    def error(self) -> float:
        return math.sqrt(self.errors.sum() / (self.ww.sum() + _TINY))


def fit(matrix: Matrix, expert: int, cast: Cast | None, folded: Folded) -> Fit:
    rows = max(1, _SLICE_ELEMENTS // matrix.inputs)
    pairs = zip(*(matrix.slices(expert, own, rows=rows) for own in (None, cast)), strict=True)
    sums, by_column, group_gains = [], torch.zeros(()), []
    for (part, original), (_, theirs) in pairs:
        original = folded.applied(original, part)
        ww, wq, errors = original.square(), original * theirs, (theirs - original).square_()
        sums.append(torch.stack([ww.sum(1), wq.sum(1), theirs.square().sum(1), errors.sum(1)]))
        # A few rows with a wrong scale must not blur the columns' gains.
        gains = _gains(wq.sum(1), ww.sum(1))
        evened = (gains.nanmedian() / gains).nan_to_num(0, 0, 0)
        by_column = by_column + torch.stack([evened @ wq, evened.ne(0).float() @ ww])
        group_gains.append(_overgrown(original, theirs, ww, errors))
    ww, wq, qq, errors = torch.cat(sums, 1).double()
    return Fit(ww, wq, qq, errors, _gains(*by_column), torch.cat(group_gains))


def faults(fits: Mapping[Matrix, list[Fit]], formats: Mapping[str, StoredAs]) -> dict[Matrix, str]:
    """For each matrix whose error is no rounding's, what is wrong with it."""
    unknown = StoredAs("", 16)
    stored = {matrix: formats.get(matrix.weight.name, unknown) for matrix in fits}
    peers: dict[str, list[float]] = defaultdict(list)
    for matrix, own in fits.items():
        peers[stored[matrix].weights] += [each.error for each in own if math.isfinite(each.error)]
    found = {}
    for matrix, own in fits.items():
        most = _most_error(stored[matrix], peers[stored[matrix].weights])
        for expert, each in enumerate(own):
            if fault := _fault(each, most):
                found[matrix] = f"expert {expert}: {fault}" if matrix.weight.fused else fault
                break
    return found


def _most_error(stored: StoredAs, peers: list[float]) -> float:
    if not stored.is_quantised:
        return _WORSE_THAN_ANY_FLOAT
    if len(peers) < _FEWEST_PEERS:
        return _WORSE_THAN_ANY_ROUNDING
    beyond_peers = max(_TIMES_ITS_PEERS * statistics.median(peers), _LEAST_NOTABLE)
    return min(beyond_peers, _WORSE_THAN_ANY_ROUNDING)


def _fault(fit: Fit, most_error: float) -> str:
    if not fit.qq.isfinite().all():
        return "some values are not finite"
    if not fit.ww.any():
        return "it should be all zero" if fit.qq.any() else ""
    if not fit.qq.any():
        return "all its values are zero"
    misscaled = _is_misscaled(fit.wq, fit.ww, fit.qq, _ROW_GAIN)
    rows = (misscaled & (fit.ww > _IDLE_ROW * fit.ww.mean())).nonzero()[:, 0].tolist()
    if _is_misscaled(fit.wq.sum(), fit.ww.sum(), fit.qq.sum(), _MATRIX_GAIN):
        gain = float(fit.wq.sum() / fit.ww.sum())
        if abs(float(fit.row_gains.median()) - gain) < abs(1 - gain) / 2:
            return f"a wrong scale: {gain:.3g} times the original"
    if rows:
        gain = float(fit.row_gains[rows].median())
        return f"a wrong scale in {_rows(rows)}: {gain:.3g} times the original"
    if rows := (fit.group_gains != 1).nonzero()[:, 0].tolist():
        gain = float(fit.group_gains[rows].median())
        return f"a wrong scale in a group of {_rows(rows)}: {gain:.3g} times the original"
    if fit.error > most_error:
        return f"its values are {fit.error:.0%} off, more than rounding explains"
    return ""


def _rows(numbers: list[int]) -> str:
    return f"{len(numbers)} rows" if numbers[1:] else f"row {numbers[0]}"


def _is_misscaled(wq: Tensor, ww: Tensor, qq: Tensor, tolerance: float) -> Tensor:
    unexplained = (1 - wq.square() / (ww * qq)).nan_to_num(0)  # the error that no gain removes
    return (_gains(wq, ww) - 1).abs() > tolerance + _SHRINKAGE * unexplained


def _gains(wq: Tensor, ww: Tensor) -> Tensor:
    return torch.where(ww > 0, wq / ww, 1).float()


def _overgrown(original: Tensor, theirs: Tensor, squares: Tensor, errors: Tensor) -> Tensor:
    """For each row, the gain of a group whose scale is far too large, or else 1.

    A reordered group lies anywhere in its row. Compensation may move values as far, but either
    way, where a wrong scale moves every one of them away from zero.
    """
    usual = squares.mean(1, keepdim=True).clamp_(min=float(squares.mean()))
    is_far = errors > usual
    gains = torch.ones(len(original), device=original.device)
    for row in (is_far.sum(1) >= _FEWEST_FAR).nonzero()[:, 0].tolist():
        ratios = (theirs[row] / original[row])[is_far[row]].nan_to_num()
        gain = ratios.median()
        alike = (ratios / gain).log().abs() < math.log(2)
        # Beside a huge value, rounding may flush small ones, or lift them all to its lowest level.
        outgrows = theirs[row].abs().max() > _OUTGROWN * original[row].abs().max()
        if (gain < 0 or (gain > 1 and outgrows)) and alike.float().mean() >= _MOSTLY:
            gains[row] = gain
    return gains
