"""Whether a config meets the goal with 95 % confidence, misses it, or needs measuring further."""

from collections.abc import Iterable
from enum import Enum
from functools import cache

from mpconsole.core.search.evidence import EARLY_RISK, RISK, Evidence
from mpconsole.core.search.goal import Requirement
from mpconsole.core.search.ladder import LadderPoint
from mpconsole.core.search.model.posterior import Posterior
from mpconsole.core.search.study import Config, Study

# The curve may lend its evidence once this many repeats have shown the noise. Its chances are only
# as good as its priors, so it may take no more than half the risk.
_LEAST_FREEDOM = 4
_CURVE_RISK = RISK / 2
_HOPELESS = 0.5  # with less chance of a pass, a config is not worth measuring further


class Verdict(Enum):
    FAIL = 0
    OPEN = 1
    PASS = 2


class Verdicts:
    """Of one snapshot of a study. Without a posterior, each config stands on its own readings."""

    def __init__(self, study: Study, evidence: Evidence, posterior: Posterior | None) -> None:
        self.study, self.evidence = study, evidence
        self._posterior = posterior
        self.on = cache(self._on)

    def of(self, config: Config) -> Verdict:
        if config.fault or not config.measured:
            return Verdict.FAIL
        verdicts = (self.on(config, each) for each in self.study.goal.requirements)
        return min(verdicts, key=lambda verdict: verdict.value, default=Verdict.PASS)

    def is_inaccurate(self, config: Config) -> bool:
        """Whether it has failed for a cause that all configs below it share."""
        if config.fault or not config.measured:
            return True
        return any(self.on(config, each) is Verdict.FAIL for each in self.study.goal.accuracy)

    def may_be_accurate(self, config: Config) -> bool:
        return not self.is_inaccurate(config) and self._may_meet(config, self.study.goal.accuracy)

    def is_promising(self, config: Config) -> bool:
        """Whether it has passed, or probably will if it is measured further."""
        if self.of(config) is Verdict.FAIL:
            return False
        return self._may_meet(config, self.study.goal.requirements)

    def next_to_settle(self, config: Config) -> LadderPoint:
        """The config itself, or the baseline where that is the less certain of the two."""
        baseline, size = self.study.baseline, self.evidence.size
        unsettled = (r for r in self.study.goal.requirements if self.on(config, r) is Verdict.OPEN)
        noisy = (each for each in unsettled if self.evidence.margin(config, each).error)
        if not (baseline and any(each.relative for each in noisy)):
            return config.point
        # A config's windows say nothing until the baseline has the same ones to pair them with.
        lead = 1 if config.windows else 0
        return baseline.point if size(baseline) < size(config) + lead else config.point

    def _on(self, config: Config, requirement: Requirement) -> Verdict:
        study, evidence = self.study, self.evidence
        looks_right = requirement.holds(config.values, study.baseline_values)
        margin = evidence.margin(config, requirement)
        if not margin.error:
            if evidence.may_be_a_tie(config, requirement):
                return Verdict.OPEN
            return Verdict.PASS if looks_right else Verdict.FAIL
        looks, size = evidence.looks(config), evidence.size(config)
        # A look waits for the baseline to catch up, or it would count as two.
        yardstick = study.baseline if requirement.relative else None
        is_due = yardstick is None or size <= evidence.size(yardstick)
        is_last = is_due and size >= looks[-1]
        if looks_right:
            if is_last:
                is_shown = margin.value >= margin.allowance(evidence.last_risk(config))
            else:
                is_clear = is_due and size in looks and margin.value >= margin.allowance(EARLY_RISK)
                is_shown = is_clear and evidence.has_shown_its_tail(config, requirement)
            if self._is_proved(config, requirement, by_itself=is_shown):
                return Verdict.PASS
        if is_last or margin.value < -margin.allowance(EARLY_RISK):
            return Verdict.FAIL
        return Verdict.OPEN

    def _is_proved(self, config: Config, requirement: Requirement, *, by_itself: bool) -> bool:
        """A noisy card's readings of nearby configs are evidence too, for it or against it.

        The emulator's are not, since they come from the same windows. Nor are those of a test that
        may have changed since.
        """
        posterior = self._curve_for(config, requirement)
        if posterior is None or config.windows or any(row.earlier for row in self.study.standing):
            return by_itself
        chance = posterior.chance_to_hold(config)
        freedom = self.evidence.noise(requirement.figure.name).freedom
        if freedom < _LEAST_FREEDOM:  # a few readings can lie close by luck, and hide the noise
            return by_itself and chance >= 1 - EARLY_RISK
        return len(config.measured) > 1 and chance >= 1 - (RISK if by_itself else _CURVE_RISK)

    def _may_meet(self, config: Config, requirements: Iterable[Requirement]) -> bool:
        unsettled = (each for each in requirements if self.on(config, each) is Verdict.OPEN)
        return all(self._may_pass(config, each) for each in unsettled)

    def _may_pass(self, config: Config, requirement: Requirement) -> bool:
        if posterior := self._curve_for(config, requirement):
            return posterior.chance_to_pass(config) >= _HOPELESS
        margin = self.evidence.margin(config, requirement)
        return margin.value >= self.evidence.final_allowance(config, requirement)

    def _curve_for(self, config: Config, requirement: Requirement) -> Posterior | None:
        """The posterior, if its losses are those of this requirement and config."""
        posterior, goal = self._posterior, self.study.goal
        is_modelled = goal.objective.cost and not requirement.figure.cost
        return posterior if posterior and is_modelled and posterior.has_seen(config) else None
