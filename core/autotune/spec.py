"""What a tuning run is asked with."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Annotated, Literal

import msgspec

from mpconsole.core.autotune.method import Method
from mpconsole.core.files.documents import parse_yaml
from mpconsole.core.measure.protocol import Effort
from mpconsole.core.quantities import fraction, whole_number
from mpconsole.core.runs.settings import About, comma_separated
from mpconsole.core.runs.spec import CheckAfter, RunSpec, Seconds

# Each field that picks where timings come from, with the optional fields that go with it.
SOURCE_FIELDS = {
    "in_features": ("grid", "candidates", "arch"),
    "kernel": ("grid", "candidates", "arch"),
    "command": ("grid", "candidates", "check_outputs", "scratch"),
    "replay": ("shape_columns",),
}


def _grid_items(value: object, name: str) -> object:
    """A spec file may give a grid as a mapping of axes."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        value = parse_yaml(value, name)
    if isinstance(value, Mapping):
        return [f"{axis}={comma_separated(values)}" for axis, values in value.items()]
    return [value] if isinstance(value, str) else value


def _names(value: object, name: str) -> object:
    return comma_separated(value).replace(",", " ").split()


class TuneSpec(RunSpec, frozen=True, kw_only=True, tag="tune"):
    alternatives = (tuple(SOURCE_FIELDS),)

    in_features: Annotated[
        Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] | None,
        About(
            "Tune the built-in gather matmuls at this width.",
            "N",
            example="4096",
            read=whole_number,
        ),
    ] = None
    mode: Annotated[Literal["row", "col", "auto"], About("Which gather matmul; auto is both.")] = (
        "auto"
    )
    command: Annotated[
        str | None,
        About(
            "Tune a program, run for each shape: 'prog --m {m}'.", "COMMAND", example="prog --m {m}"
        ),
    ] = None
    kernel: Annotated[
        str | None,
        About("Tune your kernel in a warm worker.", "FILE.py[:NAME]", example="FILE.py"),
    ] = None
    replay: Annotated[
        str | None,
        About("Try the strategy on a CSV of recorded timings.", "FILE", example="FILE.csv"),
    ] = None
    shape_columns: Annotated[
        str | None, About("Which columns of the CSV are the shape.", "NAMES", read=comma_separated)
    ] = None
    grid: Annotated[
        tuple[str, ...],
        About(
            "An axis of shapes: m=1,2,4 or m=1..8 or m=16..64:16 or m=16..256*2; or a YAML file.",
            "NAME=VALUES",
            example="m=1,2 n=16..64*2",
            read=_grid_items,
        ),
    ] = ()
    candidates: Annotated[
        tuple[str, ...],
        About("An axis of configs, as for --grid.", "NAME=VALUES", read=_grid_items),
    ] = ()
    strategy: Annotated[
        Literal["guided", "exhaustive", "observe"] | None,
        About(
            "How to choose configs; observe leaves that to a command, and reads what it prints.",
            unset="guided; for a command, exhaustive",
        ),
    ] = None
    effort: Annotated[Effort, About("How small an expected gain guided still measures for.")] = (
        "normal"
    )
    budget: Annotated[
        Annotated[float, msgspec.Meta(gt=0)] | None,
        About(
            "In place of --effort: the share of all measurements to take.", "SHARE", read=fraction
        ),
    ] = None
    start_from: Annotated[
        str | None, About("Try the winners in this table first: another device's.", "TABLE")
    ] = None
    check_outputs: Annotated[
        bool, About("Let a command's configs win only if their outputs agree.")
    ] = True
    scratch: Annotated[
        tuple[str, ...],
        About(
            "A tensor that configs may fill differently: ARGUMENT, or KERNEL.ARGUMENT.",
            "NAME",
            example="workspace",
            read=_names,
        ),
    ] = ()
    fresh: Annotated[bool, About("Reuse no timing from an earlier run.")] = False
    table: Annotated[str | None, About("A table to extend. Shapes in it are skipped.", "FILE")] = (
        None
    )
    force: Annotated[bool, About("Let interpreted or another device's timings into the table.")] = (
        False
    )
    only: Annotated[
        tuple[str, ...],
        About(
            "Tune just these again, in the table or not: 'm=8 n=64', or in a rerun, failed.",
            "SHAPE",
        ),
    ] = ()
    arch: Annotated[
        str | None, About("With no GPU, drop configs that sm80, sm90... would.", "NAME")
    ] = None
    candidate_timeout: Annotated[
        Seconds, About("A candidate that takes longer has hung.", "SECONDS")
    ] = 60.0
    check_after: CheckAfter = 3

    @property
    def method(self) -> Method:
        usual = "exhaustive" if self.command else "guided"
        return Method(self.strategy or usual, self.effort, self.budget)

    def unused(self) -> Iterator[str]:
        yield from super().unused()
        used = [own for name, own in SOURCE_FIELDS.items() if getattr(self, name) is not None]
        yield from set(chain(*SOURCE_FIELDS.values())) - set(chain(*used))
        if self.in_features is None:
            yield "mode"
        if self.method.name != "guided":
            yield from ("effort", "budget", "start_from")
        if self.strategy == "observe":
            yield "check_outputs"
        if self.strategy == "observe" or not self.check_outputs:
            yield "scratch"
        if self.table is None:
            yield "force"
