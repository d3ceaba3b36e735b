"""What a sampler is, and what those that keep to the ladder share."""

from abc import ABC, abstractmethod
from collections.abc import Collection

from mpconsole.core.search.ladder import LadderPoint
from mpconsole.core.search.study import Config, ladder_steps
from mpconsole.core.search.verdicts import Verdicts


class Sampler(ABC):
    """It chooses new configs. Repeats, and the baseline, are not its concern."""

    @abstractmethod
    def propose(self, verdicts: Verdicts, pending: Collection[LadderPoint]) -> LadderPoint | None:
        """The next point beside those `pending`, or None if no other is worth a trial."""

    @abstractmethod
    def leader(self, verdicts: Verdicts) -> Config | None:
        """The config that is to be the result, if it passes."""

    @abstractmethod
    def expected_trials(self) -> int:
        """How many configs a search usually tries, for the progress bar."""


def bracket(verdicts: Verdicts) -> tuple[int, int]:
    """The highest step that may be accurate enough or is too large, and the next that was tried."""
    study = verdicts.study
    accurate = [
        config
        for config in study.measured
        if verdicts.may_be_accurate(config) and not _is_above_a_failure(verdicts, config)
    ]
    low = max(ladder_steps(accurate) or ladder_steps(study.too_large), default=0)
    above = (step for step in ladder_steps(study.configs) if step > low)
    return low, min(above, default=len(study.ladder) + 1)


def promising_steps(verdicts: Verdicts) -> list[Config]:
    low, _ = bracket(verdicts)
    steps = (c for c in verdicts.study.measured if not c.point.extra and c.point.step <= low)
    return list(filter(verdicts.is_promising, steps))


def _is_above_a_failure(verdicts: Verdicts, config: Config) -> bool:
    """A pass above a step that has failed on the same windows is luck, which other text would not
    repeat. To stop at the first failure also keeps the risk of many verdicts at that of one."""
    if not config.windows:
        return False
    failed = filter(verdicts.is_inaccurate, verdicts.study.lowered)
    return any(step < config.point.step for step in ladder_steps(failed))
