"""How a device has behaved over a study: its controls, its repeats, and what they show."""

import math
import statistics
from collections.abc import Iterable, Sequence
from itertools import pairwise

from mpconsole.core.measure.figures import Figure, figure_named
from mpconsole.core.search.evidence import EARLY_RISK, Estimate, Evidence
from mpconsole.core.search.ladder import BASELINE, LadderPoint
from mpconsole.core.search.plausibility import Plausibility
from mpconsole.core.search.study import Config, Row, Study

MOST_CONTROLS = 4  # in a row that are off, by when a shift can be told from noise
_SHIFT_OVER_SCATTER = 3.0  # a shift this many times the gaps between controls is no noise
# Of the share: two steps this far apart never read alike, nor three a third as far apart.
_WIDE_SPAN = 0.25
WIDE_TIMES = 0.1  # times this far apart are not noise


class Conduct:
    def __init__(self, study: Study, plausible: Plausibility, evidence: Evidence) -> None:
        self._study, self._plausible, self._evidence = study, plausible, evidence
        self.control = self._choose_control()
        control = study.config(self.control)
        # The control's trials, from its first reading on.
        self.controls: Sequence[Row] = ()
        if control and control.measured:
            self.controls = control.rows[control.rows.index(control.measured[0]) :]

    def has_shifted(self, first: Row, off: Sequence[Row]) -> bool:
        """Whether controls that are off show a fault, and not just a noisy card."""
        plausible = self._plausible
        if all(not row.measured or plausible.is_broken(row) for row in off[-2:]):
            return True
        values = [plausible.value(row) for row in off if row.measured]
        scatter = max((abs(one - other) for one, other in pairwise(values)), default=0.0)
        if len(values) < 2 or (scatter and len(values) < MOST_CONTROLS):
            return False
        # A drift widens the gaps between other repeats too, so there they are no measure of noise.
        if scatter and not self.is_sliding([first, *off]) and (gaps := self._gaps(self.others)):
            scatter = max(scatter, statistics.median(gaps))
        shift = abs(statistics.fmean(values) - plausible.value(first))
        return shift > _SHIFT_OVER_SCATTER * scatter

    def _choose_control(self) -> LadderPoint:
        """The baseline or, where that does not fit the card, the first config that passed."""
        study = self._study
        passed = (config.point for config in study.measured if study.looks_accurate(config))
        return next(passed, BASELINE) if study.too_large else BASELINE

    @property
    def others(self) -> list[Config]:
        """The configs that are neither the baseline nor the control."""
        return [c for c in self._study.configs if c.point.rungs not in ((), self.control.rungs)]

    def controlled_since(self, row: Row) -> bool:
        if self.controls:
            return self.controls[-1].number > row.number
        return self._study.config(BASELINE) is not None  # it does not fit, so none is to be had

    def after(self, row: Row) -> list[Row]:
        return [later for later in self._study.standing if later.number > row.number]

    def are_identical(self, one: Row, other: Row) -> bool:
        first, second = (self._study.accuracies(row.reading.figures) for row in (one, other))
        return first == second and one.rejected == other.rejected

    def time_changes(self, one: Row, other: Row, figures: Iterable[Figure]) -> float:
        """The largest difference between two trials in these times, as a share."""
        pairs = (
            (one.reading.figures.get(f.name), other.reading.figures.get(f.name)) for f in figures
        )
        return max((abs(a - b) / max(abs(a), abs(b)) for a, b in pairs if a and b), default=0.0)

    def is_noisy_beside(self, excepted: Config | None) -> bool:
        others = (config for config in self._study.measured if config is not excepted)
        pairs = (pair for config in others for pair in pairwise(config.measured))
        return not all(self.are_identical(*pair) for pair in pairs)

    def _gaps(self, configs: Iterable[Config]) -> list[float]:
        """Between each repeat and the reading before it."""
        value = self._plausible.value
        pairs = (pair for config in configs for pair in pairwise(config.measured))
        return [abs(value(one) - value(other)) for one, other in pairs]

    def beyond_one_cliff(self, one: Row, other: Row) -> bool:
        plausible = self._plausible
        both_collapsed = plausible.has_collapsed(one) and plausible.has_collapsed(other)
        return both_collapsed or plausible.agree(one, other)

    def is_sliding(self, rows: Sequence[Row]) -> bool:
        """Whether three or more readings each beat the one before, or each fell short of it."""
        values = [self._plausible.value(row) for row in rows if row.measured]
        changes = [after - before for before, after in pairwise(values)]
        return len(changes) > 1 and (min(changes) > 0 or max(changes) < 0)

    def is_stuck(self) -> bool:
        """Whether several steps, or two far apart, gave the same figures, unlike the baseline."""
        study = self._study
        newest = study.accuracies(study.lowered[-1].figures)
        alike = [c for c in study.measured if study.accuracies(c.figures) == newest]
        # Off the ladder, configs that differ only in harmless groups do give the same figures.
        shares = [study.ladder.share(c.point) for c in alike if not c.point.extra]
        span = max(shares, default=0) - min(shares, default=0)
        return (
            span > (_WIDE_SPAN if len(shares) < 3 else _WIDE_SPAN / 3)
            and study.baseline not in alike
        )

    def has_felt_a_config(self) -> bool:
        """Whether anything proves that the test loads our config."""
        study = self._study
        if any(row.reading.applied for row in study.standing):
            return True
        if any(map(_has_failed_of_itself, study.configs)):
            return True
        # The baseline is left out, as it may have been slow only for being first.
        rows = [config.row for config in study.lowered]
        if any(self.time_changes(rows[0], row, study.goal.timed) > WIDE_TIMES for row in rows):
            return True
        highest, *lower = sorted(study.measured, key=lambda config: len(config.point.rungs))
        named = {figure.name: figure for figure in study.goal.figures}
        figures = [named.get(n) or figure_named(n) for n in study.accuracies(highest.figures)]
        return any(self._has_fallen(each, highest, other) for each in figures for other in lower)

    def _has_fallen(self, figure: Figure, higher: Config, lower: Config) -> bool:
        """Beyond the noise. On a card that is known to repeat itself, any change will do.

        A figure in whole tokens can tie by chance, so that takes several readings to know.
        """
        if figure.name not in lower.figures:
            return False
        first, second = (self._evidence.estimate(config, figure) for config in (higher, lower))
        fall = figure.sign * (first.value - second.value)
        if error := math.hypot(first.error, second.error):
            return fall > Estimate(fall, error, first.freedom).allowance(EARLY_RISK / 2)
        step = self._evidence.step(figure)
        if step and min(len(higher.measured), len(lower.measured)) < MOST_CONTROLS:
            return fall > 1.5 * step
        return fall != 0

    def said(self, row: Row) -> str:
        """What the device gave, for a sentence."""
        if row.fault and not row.measured:
            return f"no result ({row.fault.detail})"
        return self._study.figure.text(self._plausible.value(row))

    def change(self, first: Row, later: Row) -> str:
        return f"{first.trial.label} gave {self.said(first)} at first, and later {self.said(later)}"


def _has_failed_of_itself(config: Config) -> bool:
    """One crash may be the card's."""
    faults = [row.fault for row in config.rows if row.fault]
    is_sure = len(faults) > 1 or any(f.cause in ("rejected", "out_of_memory") for f in faults)
    return bool(config.fault) and is_sure
