"""What a search is asked."""

from collections.abc import Callable, Mapping
from typing import Annotated, ClassVar, Literal

import msgspec

from mpconsole.core.errors import unknown
from mpconsole.core.measure.spec import ModelSpec
from mpconsole.core.precision.targets import DEFAULT_TARGET
from mpconsole.core.quantities import fraction, percentage
from mpconsole.core.runs.spec import field_name
from mpconsole.core.streams.accuracy import STATISTICS

DEFAULT_RELATIVE = 0.9
GOALS = ("threshold", "relative", "share")
METRICS = (*STATISTICS, *(f"top5_{name}" for name in STATISTICS))


def _metric(value: object, name: str) -> str:
    typed = field_name(value).replace(" ", "_")
    metric = {"top1": "mean", "top5": "top5_mean"}.get(typed, typed.removeprefix("top1_"))
    if metric not in METRICS:
        raise unknown(name, str(value), METRICS)
    return metric


class SearchSpec(ModelSpec, frozen=True, kw_only=True, tag="search"):
    readers: ClassVar[Mapping[str, Callable[[object, str], object]]] = {
        "threshold": percentage,
        "relative": fraction,
        "share": fraction,
        "metric": _metric,
    }
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = (GOALS, ("test", "command"))

    threshold: float | None = None
    relative: float | None = None
    share: float | None = None
    metric: str = "p5"
    strategy: Literal["guided", "bisect"] = "guided"
    skip_baselines: bool = False

    target: str = DEFAULT_TARGET
    policy: str | None = None
    pin: tuple[str, ...] = ()
    round: bool = False
    scores: str | None = None

    test: str | None = None
    command: str | None = None
    pattern: str | None = None
    linger: Annotated[float, msgspec.Meta(ge=0)] = 30.0

    output: str | None = None
    results: str | None = None
    checkpoint: str | None = None
    save_logs: bool = False
    env_prefix: str | None = None
    stats_prefix: str | None = None
    stats_config: str | None = None

    @property
    def emulated(self) -> bool:
        return self.test is None and self.command is None

    @property
    def device_name(self) -> str:
        return self.test or self.command or "emulator"

    @property
    def metric_name(self) -> str:
        """`TOP1 p5`, say."""
        if self.pattern:
            return "accuracy"
        rank, _, statistic = self.metric.rpartition("_")
        return f"{rank.upper() or 'TOP1'} {statistic}"

    @property
    def goal_text(self) -> str:
        if self.share is not None:
            return f"lower {100 * self.share:.4g} %"
        if self.threshold is not None:
            return f"keep {self.metric_name} at {self.threshold:g}"
        return f"keep {100 * self.kept:.4g} % of baseline"

    @property
    def kept(self) -> float:
        """The share of the baseline to keep, where no other goal is set."""
        return DEFAULT_RELATIVE if self.relative is None else self.relative

    def threshold_given(self, baseline: float | None) -> float | None:
        """The accuracy to keep. None if the goal is a share, or the baseline is yet to come."""
        if self.share is not None or self.threshold is not None:
            return self.threshold
        return None if baseline is None else self.kept * baseline
