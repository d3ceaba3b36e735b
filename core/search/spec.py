"""What a search is asked."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal

import msgspec

from mpconsole.core.errors import unknown
from mpconsole.core.measure.protocol import Count
from mpconsole.core.measure.spec import ModelSpec
from mpconsole.core.precision.targets import DEFAULT_TARGET
from mpconsole.core.quantities import fraction, percentage
from mpconsole.core.runs.settings import About
from mpconsole.core.runs.spec import field_name
from mpconsole.core.streams.accuracy import STATISTICS

DEFAULT_RELATIVE = 0.9
GOALS = ("threshold", "relative", "share")
METRICS = (*STATISTICS, *(f"top5_{name}" for name in STATISTICS))

TargetName = Annotated[str, About("One of `mpconsole targets`.", "NAME")]


def _metric(value: object, name: str) -> str:
    typed = field_name(value).replace(" ", "_")
    metric = {"top1": "mean", "top5": "top5_mean"}.get(typed, typed.removeprefix("top1_"))
    if metric not in METRICS:
        raise unknown(name, str(value), METRICS)
    return metric


class SearchSpec(ModelSpec, frozen=True, kw_only=True, tag="search"):
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = (GOALS, ("test", "command"))

    threshold: Annotated[
        float | None,
        About("Keep accuracy at a threshold, in percent.", "P", example="85", read=percentage),
    ] = None
    relative: Annotated[
        float | None,
        About(
            "Keep a share of the baseline's accuracy.",
            "R",
            str(DEFAULT_RELATIVE),
            example="90%",
            read=fraction,
        ),
    ] = None
    share: Annotated[
        float | None,
        About("Lower a share of the weights, and lose least.", "S", example="50%", read=fraction),
    ] = None
    metric: Annotated[
        str, About("p5, mean, min, median, max or top5_p5...", "NAME", read=_metric)
    ] = "p5"
    strategy: Annotated[Literal["guided", "bisect"], About("How to choose trials.")] = "guided"
    skip_baselines: Annotated[bool, About("Skip baselines that the goal does not need.")] = False

    target: TargetName = DEFAULT_TARGET
    policy: Annotated[
        str | None, About("Start from a policy, and keep its rules.", "NAME|FILE|RULES", "none")
    ] = None
    pin: Annotated[tuple[str, ...], About("Never lower these weights.", "GLOB", "nothing")] = ()
    round: Annotated[bool, About("Round with error compensation, and write a checkpoint.")] = False
    scores: Annotated[
        str | None,
        About("A scores file, in place of the one at tt-xla's path.", "PATH", "on demand"),
    ] = None

    test: Annotated[
        str | None,
        About(
            "Your pytest test, on a real device.",
            "TEST",
            example="tests/benchmark/test_llms.py::test_llama",
        ),
    ] = None
    command: Annotated[
        str | None,
        About(
            "Any command that prints a TOP1 line; {config} is the file.",
            "COMMAND",
            example="python measure.py {config}",
        ),
    ] = None
    pattern: Annotated[
        str | None, About("Your own result line, with a group for the figure.", "REGEX")
    ] = None
    linger: Annotated[
        float, msgspec.Meta(ge=0), About("The wait for teardown after a result.", "SECONDS")
    ] = 30.0
    devices_per_trial: Annotated[
        Count, About("How many of the --devices each trial takes.", "N")
    ] = 1
    confirm: Annotated[
        bool, About("Always end by measuring the winner and the baseline again.")
    ] = False
    trust: Annotated[
        tuple[Literal["config", "baseline"], ...],
        About(
            "Believe that the test loads our config, or a baseline that looks broken.",
            "config|baseline",
            "neither",
        ),
    ] = ()

    output: Annotated[str | None, About("The config to write.", "PATH", "tt-xla's path")] = None
    results: Annotated[str | None, About("The Markdown report to write.", "PATH")] = None
    checkpoint: Annotated[
        str | None, About("The folder for --round.", "PATH", "beside the config")
    ] = None
    save_logs: Annotated[bool, About("Copy each trial's log into the working folder.")] = False
    env_prefix: Annotated[
        str | None, About("Each trial gets its policy as PREFIX_PRECISION.", "PREFIX")
    ] = None
    stats_prefix: Annotated[
        str | None, About("For bionemo: the module that holds the layers.", "PREFIX")
    ] = None
    stats_config: Annotated[
        str | None, About("For bionemo: your stats config, to start from.", "PATH")
    ] = None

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
            return f"keep {self.metric_name} at {self.threshold:.10g}"
        return f"keep {100 * self.kept:.4g} % of baseline"

    @property
    def is_absolute(self) -> bool:
        """Whether the goal can be met without a baseline."""
        return self.threshold is not None or self.share is not None

    @property
    def kept(self) -> float:
        """The share of the baseline to keep, where no other goal is set."""
        return DEFAULT_RELATIVE if self.relative is None else self.relative

    def is_fraction(self, readings: Iterable[float] = ()) -> bool:
        """Whether the user's own figure runs up to 1, as far as is known."""
        return bool(self.pattern) and max([self.threshold or 0, *readings]) <= 1

    def threshold_given(self, baseline: float | None) -> float | None:
        """The accuracy to keep. None if the goal is a share, or the baseline is yet to come."""
        if self.is_absolute:
            return self.threshold
        return None if baseline is None else self.kept * baseline
