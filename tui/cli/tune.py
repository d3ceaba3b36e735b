"""`mpconsole tune`."""

from typing import Any

import click

from mpconsole.core.autotune.spec import TuneSpec
from mpconsole.tui.cli.launching import launch, run_options


@click.command()
@click.option("--in-features", metavar="N", help="Tune the built-in gather matmuls at this width.")
@click.option("--mode", metavar="row|col|auto", help="Which of them.  [default: auto, both]")
@click.option("--command", metavar="COMMAND", help="Or run a script per shape: 'prog --m {m}'.")
@click.option("--kernel", metavar="FILE.py[:NAME]", help="Or tune your kernel in a warm worker.")
@click.option("--replay", type=click.Path(), help="Or run the strategy on a CSV of timings.")
@click.option(
    "--grid",
    metavar="NAME=VALUES",
    multiple=True,
    help="An axis of shapes: m=1,2,4 or m=1..8 or m=16..64:16 or m=16..256*2; or a YAML file.",
)
@click.option(
    "--candidates", metavar="NAME=VALUES", multiple=True, help="An axis of configs, as for --grid."
)
@click.option(
    "--strategy", metavar="guided|exhaustive", help="[default: guided, but for a command]"
)
@click.option("--budget", metavar="SHARE", help="The share of all measurements that guided takes.")
@click.option("--table", type=click.Path(), help="A table to extend. Shapes in it are skipped.")
@click.option("--force", is_flag=True, help="Put interpreted or another device's timings in it.")
@click.option(
    "--only",
    metavar="SHAPE",
    multiple=True,
    help="Tune just these again, in the table or not: 'm=8 n=64', or in a rerun, failed.",
)
@click.option("--shape-columns", metavar="NAMES", help="Which columns of the CSV are the shape.")
@click.option("--arch", metavar="NAME", help="With no GPU, drop configs that sm80, sm90... would.")
@click.option("--candidate-timeout", metavar="SECONDS", help="Then it has hung.  [default: 60]")
@run_options
def tune(**values: Any) -> None:
    """Find the fastest config of a Triton kernel for each shape."""
    launch(TuneSpec, values)
