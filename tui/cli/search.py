"""`mpconsole search`, `score` and `eval`."""

from typing import Any

import click
from click import option

from mpconsole.core.evaluation.kind import EvalSpec
from mpconsole.core.scores.kind import ScoreSpec
from mpconsole.core.search.spec import SearchSpec
from mpconsole.tui.cli.launching import launch, not_blank, options, path_option, run_options

_model = option(
    "--model",
    required=True,
    callback=not_blank,
    metavar="NAME",
    help="A Hugging Face name, or a folder.",
)
_emulator_options = options(
    path_option("--corpus", help="Your own text, JSONL or FASTA for the emulator."),
    option("--windows", metavar="N", help="Windows of text to measure.  [default: 32]"),
    option("--window-tokens", metavar="N", help="Tokens in a window.  [default: 128]"),
    option("--scored-tokens", metavar="N", help="Those of them that count.  [default: 64]"),
    option("--score-windows", metavar="N", help="Windows that scoring reads."),
    option("--seed", metavar="N", help="Chooses the windows.  [default: 0]"),
    option("--trust-remote-code", is_flag=True, help="Run the code that comes with the model."),
)
_target = option("--target", metavar="NAME", help="One of `mpconsole targets`.  [default: tt-xla]")


@click.command()
@_model
@option("--threshold", metavar="P", help="Keep this accuracy, in percent.")
@option("--relative", metavar="R", help="Keep this share of the baseline.  [default: 0.9]")
@option("--share", metavar="S", help="Or lower at least this share, and lose least.")
@option("--metric", metavar="NAME", help="p5, mean, min, median, max or top5_p5...  [default: p5]")
@option("--strategy", metavar="guided|bisect", help="How to choose trials.  [default: guided]")
@option("--skip-baselines", is_flag=True, help="Measure only the baselines that the goal needs.")
@_target
@option("--policy", metavar="NAME|FILE|RULES", help="Start from a policy, and keep its rules.")
@option("--pin", metavar="GLOB", multiple=True, help="Never lower these weights.")
@option("--round", is_flag=True, help="Round with error compensation, and write a checkpoint.")
@path_option("--scores", help="A scores file.  [default: tt-xla's path, else computed]")
@option("--test", metavar="TEST", help="Your pytest test, for trials on a real device.")
@option("--command", metavar="COMMAND", help="Or any command; {config} stands for the file.")
@option("--pattern", metavar="REGEX", help="Your own result line, with a group for the figure.")
@option("--linger", metavar="SECONDS", help="Wait for teardown after a result.  [default: 30]")
@path_option("--output", help="The config to write.")
@path_option("--results", help="The Markdown report to write.")
@path_option("--checkpoint", help="The folder for --round.  [default: beside the config]")
@option("--save-logs", is_flag=True, help="Copy each trial's log into the working folder.")
@option("--env-prefix", metavar="PREFIX", help="For ttnn: the PREFIX of PREFIX_PRECISION.")
@option("--stats-prefix", metavar="PREFIX", help="For bionemo: the module that holds the layers.")
@path_option("--stats-config", help="For bionemo: your stats config, to start from.")
@_emulator_options
@run_options
def search(**values: Any) -> None:
    """Find the smallest mixed-precision config that keeps its accuracy."""
    launch(SearchSpec, values)


@click.command()
@_model
@_target
@path_option("--output", help="The scores file.  [default: where search looks]")
@_emulator_options
@run_options
def score(**values: Any) -> None:
    """Rate how much each weight minds being lowered."""
    launch(ScoreSpec, values)


@click.command("eval")
@_model
@path_option("--config", help="A tt-xla config, a policy file or any export of ours.")
@option("--rules", metavar="TEXT", help="Or a policy's rules or name.")
@option("--target", metavar="NAME", help="One of `mpconsole targets`.  [default: the config's]")
@_emulator_options
@run_options
def evaluate(**values: Any) -> None:
    """Measure a config or a policy on the emulator."""
    launch(EvalSpec, values)
