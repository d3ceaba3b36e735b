"""What a search or an eval is asked."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from mpconsole.core.errors import unknown
from mpconsole.core.measure.figures import PATTERN, SIZE, TOP_FIGURES
from mpconsole.core.measure.protocol import Count, Effort
from mpconsole.core.measure.spec import TrialSpec
from mpconsole.core.precision.targets import DEFAULT_TARGET
from mpconsole.core.quantities import byte_size, fraction, percentage, size_in_bytes
from mpconsole.core.runs.settings import About, comma_separated
from mpconsole.core.runs.spec import field_name
from mpconsole.core.search.goal import DEFAULT_RELATIVE, Goal, Requirements, figure_name
from mpconsole.core.search.options import Options

# Settings of which a search takes one at most.
EXCLUSIVE_GOALS = (("threshold", "relative", "share"), ("share", "fit"), ("maximize", "minimize"))
# Those that change what is tried and what passes, but not what a trial measures.
GOALS = (
    "threshold",
    "relative",
    "share",
    "fit",
    "require",
    "maximize",
    "minimize",
    "effort",
    "max_trials",
    "memory",
    "confirm",
    "long_tokens",
    "evidence",
)
# Those that fit one model or one target, and so do not outlive it.
BOUND = ("pin", "scores", "gguf", "output", "results", "checkpoint")

TargetName = Annotated[str, About("The toolchain to export for: see `mpconsole targets`.", "NAME")]
LevelList = Annotated[
    str | None,
    About(
        "The dtypes or precisions to choose among, highest first.",
        "LIST",
        "the target's own",
        example="bf16,bfp8,bfp4",
        read=comma_separated,
    ),
]


def _metric(value: object, name: str) -> str:
    if figure_name(str(value)) not in TOP_FIGURES:
        raise unknown(name, str(value), TOP_FIGURES)
    return field_name(value)


class SearchSpec(TrialSpec, frozen=True, kw_only=True, tag="search"):
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = (
        *EXCLUSIVE_GOALS,
        ("test", "command", "runtime"),
        ("model", "modules"),
    )

    threshold: Annotated[
        float | None,
        About("Keep accuracy at a threshold, in percent.", "P", example="85", read=percentage),
    ] = None
    relative: Annotated[
        float | None,
        About(
            "Keep a share of the baseline's accuracy.",
            "R",
            f"{DEFAULT_RELATIVE}, if no other goal is set",
            example="90%",
            read=fraction,
        ),
    ] = None
    share: Annotated[
        float | None,
        About("Lower a share of the weights, and lose least.", "S", example="50%", read=fraction),
    ] = None
    fit: Annotated[
        int | None,
        About(
            "Fit the whole model in a size, and lose least.",
            "SIZE",
            example="200MB",
            read=size_in_bytes,
        ),
    ] = None
    require: Requirements = ()
    maximize: Annotated[
        str | None,
        About("Make a figure as high as it can be.", "NAME", example="tokens_per_second"),
    ] = None
    minimize: Annotated[
        str | None,
        About(
            "Make a figure as low as it can be.",
            "NAME",
            f"{SIZE}, if accuracy is the only goal",
            example="ttft_ms",
        ),
    ] = None
    metric: Annotated[
        str,
        About(
            "Which accuracy the goal holds: p5, mean, min, median, max, top5_p5...",
            "NAME",
            read=_metric,
        ),
    ] = "p5"
    strategy: Annotated[
        Literal["guided", "bisect"], About("Choose trials by a forecast, or by halving the range.")
    ] = "guided"
    effort: Annotated[
        Effort, About("More trials for a smaller gain, and more text for --round.")
    ] = "normal"
    max_trials: Annotated[
        Count | None, About("The most configs to try, with the baseline.", "N", "no limit")
    ] = None
    skip_baselines: Annotated[bool, About("Skip baselines that the goal does not need.")] = False

    target: TargetName = DEFAULT_TARGET
    levels: LevelList = None
    kv_tokens: Annotated[Count, About("Tokens in the KV cache, to weigh its bytes by.", "N")] = 4096
    policy: Annotated[
        str | None,
        About("Start from these rules of precision, and keep them.", "NAME|FILE|RULES", "none"),
    ] = None
    pin: Annotated[tuple[str, ...], About("Never lower these weights.", "GLOB", "nothing")] = ()
    round: Annotated[bool, About("Lose less by compensated rounding; writes a checkpoint.")] = False
    scores: Annotated[
        str | None,
        About(
            "A file that ranks the weights, in place of the one at tt-xla's path.",
            "PATH",
            "on demand",
        ),
    ] = None

    pattern: Annotated[
        str | None, About("Your own result line, with a group for the figure.", "REGEX")
    ] = None

    output: Annotated[
        str | None,
        About("The config to write; for llama.cpp, the GGUF file.", "PATH", "tt-xla's path"),
    ] = None
    results: Annotated[str | None, About("The Markdown report to write.", "PATH")] = None
    checkpoint: Annotated[
        str | None, About("The folder for --round.", "PATH", "beside the config")
    ] = None
    save_logs: Annotated[bool, About("Copy each trial's log into the working folder.")] = False
    stats_prefix: Annotated[
        str | None, About("For bionemo: the module that holds the layers.", "PREFIX")
    ] = None
    stats_config: Annotated[
        str | None, About("For bionemo: your stats config, to start from.", "PATH")
    ] = None

    @property
    def goal(self) -> Goal:
        return Goal.of_search(
            metric=PATTERN if self.pattern else self.metric,
            threshold=self.threshold,
            relative=self.relative,
            share=self.share,
            fit=self.fit,
            require=self.require,
            maximize=self.maximize,
            minimize=self.minimize,
            own=self.figure,
        )

    @property
    def options(self) -> Options:
        return Options(
            bisects=self.strategy == "bisect",
            effort=self.effort,
            max_configs=self.max_trials,
            skip_baselines=self.skip_baselines,
            **_measuring(self),
        )

    def unused(self) -> Iterator[str]:
        yield from super().unused()
        if not self.has_own_test:
            yield "pattern"
        if self.modules:
            yield from ("round", "fit")
        if self.pattern:
            yield "metric"
        if self.is_for_llama_cpp or not self.round:
            yield "checkpoint"
        if self.levels is None:
            yield "kv_tokens"
        if self.target != "bionemo":
            yield from ("stats_prefix", "stats_config")

    @property
    def metric_name(self) -> str:
        """`TOP1 p5`, say."""
        return self.goal.figure.label

    @property
    def goal_text(self) -> str:
        aims = {
            f"maximise {self.maximize}": self.maximize,
            f"minimise {self.minimize}": self.minimize,
            f"lower {100 * (self.share or 0):.4g} %": self.share is not None,
            f"fit in {byte_size(self.fit or 0)}": self.fit,
            f"keep {self.metric_name} at {self.threshold or 0:.10g}": self.threshold is not None,
            f"keep {100 * self.kept:.4g} % of baseline": self.is_relative,
            f"keep {', '.join(self.require)}": self.require,
        }
        return ", ".join(text for text, given in aims.items() if given)

    @property
    def is_relative(self) -> bool:
        """Whether `relative` counts, given or by default."""
        spelt = sum(each is not None for each in (self.threshold, self.share, self.fit))
        return len(self.goal.requirements) > spelt + len(self.require)

    @property
    def times_types(self) -> bool:
        """Whether llama.cpp is the device, and the goal has just one of its two times."""
        return bool(self.runtime) and len(self.goal.timed) == 1

    @property
    def kept(self) -> float:
        """The share of the baseline to keep, where no other goal is set."""
        return DEFAULT_RELATIVE if self.relative is None else self.relative


class EvalSpec(TrialSpec, frozen=True, kw_only=True, tag="eval"):
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = (
        ("checkpoint", "config", "rules"),
        ("test", "command", "runtime"),
        ("model", "modules"),
    )
    destinations: ClassVar[tuple[str, ...]] = ("output",)

    checkpoint: Annotated[
        str | None,
        About("Anyone's checkpoint of the model: a folder, a hub name or a GGUF file.", "PATH"),
    ] = None
    config: Annotated[
        str | None, About("A tt-xla config, a policy, a recipe or any export of ours.", "PATH")
    ] = None
    rules: Annotated[
        str | None, About("In place of --config: a policy's rules or name.", "TEXT")
    ] = None
    require: Requirements = ()
    target: Annotated[
        str | None, About("The toolchain: see `mpconsole targets`.", "NAME", "the config's")
    ] = None
    levels: LevelList = None
    kv_cache: Annotated[
        str | None, About("The KV cache's format, which few configs say.", "DTYPE", "the target's")
    ] = None
    output: Annotated[
        str | None,
        About(
            "Where your test reads its config; it is put back. Or a GGUF file to write.",
            "PATH",
            "tt-xla's path",
        ),
    ] = None
    blame: Annotated[bool, About("Find each matrix's part of the KL.")] = True
    tasks: Annotated[
        str | None,
        About(
            "lm-eval's tasks, to run on the model and on the checkpoint.",
            "LIST",
            example="arc_easy,gsm8k",
            read=comma_separated,
        ),
    ] = None
    task_options: Annotated[
        str | None, About("More options for lm-eval.", "TEXT", example="--limit 500")
    ] = None
    against: Annotated[
        str | None,
        About(
            "Fail if it is worse than this run, beyond noise.", "RUN|previous", example="previous"
        ),
    ] = None

    def unused(self) -> Iterator[str]:
        yield from super().unused()
        if self.checkpoint:
            yield from ("target", "levels", "output", "protocol", "shards", "confirm")
        if not self.emulated:
            yield "blame"
        if not self.tasks:
            yield "task_options"

    @property
    def is_judged(self) -> bool:
        """If not, it only measures, and to end well is no pass."""
        return bool(self.require or self.tasks or self.against)

    @property
    def runs_users_python(self) -> bool:
        return super().runs_users_python or bool(self.tasks)

    @property
    def goal(self) -> Goal:
        return Goal.of_gate(self.require, self.figure, "kl" if self.checkpoint else "top1_p5")

    @property
    def options(self) -> Options:
        return Options(given=True, gauges_noise=self.against is not None, **_measuring(self))


def _measuring(spec: TrialSpec) -> dict[str, Any]:
    """The options that a search and an eval share."""
    names = ("windows", "scored_tokens", "confirm", "retries", "trust")
    return {name: getattr(spec, name) for name in names} | {"in_runtime": bool(spec.runtime)}
