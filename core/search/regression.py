"""`eval --against`: whether this run is worse than an earlier one, beyond noise."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.measure.breakdown import Slice
from mpconsole.core.measure.figures import (
    PRINTED_FIGURES,
    SHARE,
    SPEED,
    TOP_FIGURES,
    TTFT,
    Figure,
    figure_named,
    known_figure,
)
from mpconsole.core.measure.preflight import inspected
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.runs import against
from mpconsole.core.runs.against import Change
from mpconsole.core.runs.intake import Intake
from mpconsole.core.runs.settings import settings_of
from mpconsole.core.search.gate import EvalResults, Gate
from mpconsole.core.search.spec import EvalSpec

if TYPE_CHECKING:
    from mpconsole.core.runs.run import Run

_RISK = 0.05  # of a false alarm, over all figures together
# The figures that are judged whether --require names them or not, if the run has them.
_ON_WINDOWS = ("kl", "top1_mean", SPEED, TTFT)
_PRINTED = ("top1_mean", "top1_p5", *(name for name in PRINTED_FIGURES if name not in TOP_FIGURES))
# Those that choose the windows, beside the corpus.
_WINDOW_SETTINGS = ("windows", "window_tokens", "scored_tokens", "seed", "protocol", "corpus_field")
_SAME_PERPLEXITY = 1e-3  # a share, within which the original has read the same windows


def check_against(spec: EvalSpec) -> None:
    """Before a run exists."""
    if spec.against is None:
        return
    required = {each.figure.name for each in spec.goal.requirements}
    for name in spec.figure:
        if name not in required and not known_figure(name):
            raise InputError(
                f"--against cannot tell whether more {name} is better: say so with a bound, "
                f"as in --require '{name}>=0'"
            )
    if (yardstick := against.find_yardstick(spec)) is None:
        return
    plan, intake = Gate.of(spec).plan, None
    if not spec.has_own_test:
        setup = spec.setup(plan.target, plan.inventory.revision)
        intake = inspected(setup.for_inspection()).intake
    with against.refusing(spec, yardstick):
        _check_comparable(EvalResults(yardstick), spec, plan.inventory, intake)


async def judge_against(spec: EvalSpec, run: "Run") -> None:
    """Last of all."""
    if spec.against is None:
        return
    if (yardstick := against.kept_yardstick(run.state)) is None:
        against.note_first_night(run, spec)
        return
    before, now = EvalResults(yardstick), EvalResults(run.state)
    if reason := why_incomparable(before, now):  # the text may have changed while the run queued
        raise InputError(f"--against: run {yardstick.id} {reason}")
    changes = changes_between(before, now, _judged_figures(before, now), further_corpora=True)
    against.note_changes(run, yardstick, changes, basis_between(before, now))
    for change in changes:
        if change.verdict == "unclear":
            run.warn(
                f"--against: {change.label} varies so much here that half the speed could pass"
            )


def why_incomparable(before: EvalResults, now: EvalResults) -> str:
    """With the earlier run as its subject. Empty if the two can be compared."""
    assert now.start
    try:
        _check_comparable(before, now.spec, now.start.inventory, Intake.of(now.state))
    except InputError as error:
        return str(error)
    return ""


def usual_figures(spec: EvalSpec) -> tuple[str, ...]:
    return _PRINTED if spec.has_own_test else _ON_WINDOWS


def changes_between(
    before: EvalResults, now: EvalResults, figures: list[Figure], *, further_corpora: bool = False
) -> list[Change]:
    """Of comparable runs. The risk of a false alarm is shared among the figures."""
    corpora = list(_further_corpora(before, now)) if further_corpora else []
    risk = _RISK / max(len(figures) + len(corpora), 1)
    changes = [_change(figure, before, now, risk) for figure in figures]
    return changes + [_change_on_corpus(old, new, risk) for old, new in corpora]


def basis_between(before: EvalResults, now: EvalResults) -> str:
    """What the changes rest on: `on 32 paired windows, emulated`."""
    assert before.best and now.best
    old, new = before.best.windows, now.best.windows
    if now.spec.has_own_test:
        return f"from {now.best.basis} beside its {len(before.best.measured)}"
    if old and new:
        said = f"paired on {min(old, new, key=len).text}"
    else:
        said = "unpaired, as an earlier release kept no windows"
    return f"{said}, emulated" if now.spec.emulated else said


# Which runs can be compared


def _check_comparable(
    before: EvalResults, spec: EvalSpec, inventory: Inventory, intake: Intake | None
) -> None:
    if not (before.best and before.start):
        raise InputError(f"has no result: it is {before.state.status}, with nothing measured")
    if not _is_same_model(before.start.inventory, inventory):
        raise InputError(f"measured another model, {before.start.inventory.model}")
    if (theirs := _measurer(before.spec)) != (ours := _measurer(spec)):
        raise InputError(f"was measured by {theirs}, and not by {ours}")
    if spec.has_own_test:
        return
    for name in _WINDOW_SETTINGS:
        if (value := getattr(before.spec, name)) != getattr(spec, name):
            setting = settings_of(EvalSpec)[name]
            given = f"no {setting.flag}" if value is None else f"{setting.flag} {value}"
            raise InputError(f"read other windows of text: it had {given}")
    earlier = Intake.of(before.state)
    if earlier and intake:
        if earlier.digest != intake.digest:
            changed = ", which has changed since" if earlier.name == intake.name else ""
            raise InputError(f"read another text: {earlier.name}{changed}")
    # The first releases kept no digest of the text, so its name must do.
    elif _text_name(before.spec) != _text_name(spec):
        raise InputError(f"read another text: {_text_name(before.spec)}")


def _is_same_model(before: Inventory, now: Inventory) -> bool:
    """Its files may have moved, or been made anew under the same name."""
    shapes = {weight.name: weight.shape for weight in before.weights}
    shared = [weight for weight in now.weights if weight.name in shapes]
    if not shared or before.layers != now.layers or any(shapes[w.name] != w.shape for w in shared):
        return False
    names = {against.without_stamps(Path(each.model).name) for each in (before, now)}
    return len(names) == 1 or (before.revision != "" and before.revision == now.revision)


def _measurer(spec: EvalSpec) -> str:
    if spec.has_own_test:
        return "a test of your own"
    return "the emulator" if spec.emulated else "llama.cpp"


def _text_name(spec: EvalSpec) -> str:
    """Of the first, on which the trials are measured."""
    return Path(spec.corpora[0]).name if spec.corpora else "the default text"


# Which figures are judged, and how


def _judged_figures(before: EvalResults, now: EvalResults) -> list[Figure]:
    """The usual ones and the user's own. Each more makes the others' bounds a little wider."""
    assert before.best and now.best
    spec, old, new = now.spec, before.best.values, now.best.values
    required = {each.figure.name: each.figure for each in spec.goal.requirements}
    # A figure that the very same test no longer prints must not slip through the gate.
    is_asked_alike = (before.spec.device_name, before.spec.require, before.spec.figure) == (
        spec.device_name,
        spec.require,
        spec.figure,
    )
    figures = []
    for name in dict.fromkeys([*usual_figures(spec), *spec.figure, *required]):
        is_lost = name in old and spec.has_own_test and is_asked_alike
        if name != SHARE and (name in new or is_lost):
            figure = figure_named(name, spec.figure)
            if name in required and name in spec.figure:
                figure = replace(figure, higher=required[name].higher)
            figures.append(figure)
    return figures


def _change(figure: Figure, before: EvalResults, now: EvalResults, risk: float) -> Change:
    from mpconsole.core.search import differences  # commands that only read a run need no NumPy

    assert before.best and now.best
    name, old, new = figure.name, before.best, now.best
    values = _stored_values(before).get(name), _stored_values(now).get(name)
    if values[0] is None or values[1] is None:
        texts = ["-" if each is None else differences.figure_text(figure, each) for each in values]
        return Change(
            name=name,
            verdict="not compared" if values[0] is None else "worse",
            before=values[0],
            now=values[1],
            note="it is new" if values[0] is None else "the test no longer prints it",
            label=figure.label,
            before_text=texts[0],
            now_text=texts[1],
        )
    if new.windows and new.windows.column(name):
        if old.windows:
            return differences.paired(figure, old.windows, new.windows, risk).change()
        count = before.spec.windows
        return differences.unpaired(figure, values[0], count, new.windows, risk).change()
    if now.spec.emulated or name not in new.figures:
        note = "estimated" if name in now.estimated else ""
        return differences.exact(figure, values[0], values[1]).change(note)
    is_on_a_cpu = bool(now.spec.runtime) and new.row.trial.device.startswith("cpu")
    difference = differences.repeated(
        figure,
        old.repeats(name),
        new.repeats(name),
        risk,
        nights=differences.CPU_NIGHTS if is_on_a_cpu else differences.CARD_NIGHTS,
        scored_tokens=now.spec.scored_tokens,
    )
    # The summary gives the mean of all readings, so a difference from that needs a word.
    return difference.change("" if difference.now == new.figures[name] else "less the slowest")


def _stored_values(results: EvalResults) -> dict[str, float]:
    """A run without windows may have measured with exact products, and noted the device's apart."""
    assert results.best
    values = dict(results.best.values)
    if not results.best.windows and (real := results.as_device):
        values |= {"kl": real.kl, "top1_mean": real.top1_mean, "top1_p5": real.top1_p5}
    return values


def _further_corpora(before: EvalResults, now: EvalResults) -> Iterator[tuple[Slice | None, Slice]]:
    earlier = {against.without_stamps(each.name): each for each in _corpora(before)}
    for each in _corpora(now)[1:]:
        yield earlier.get(against.without_stamps(each.name)), each


def _corpora(results: EvalResults) -> list[Slice]:
    return [each for each in results.breakdown if each.by == "corpus"]


def _change_on_corpus(before: Slice | None, now: Slice, risk: float) -> Change:
    """Of its KL."""
    from mpconsole.core.search import differences

    figure, new = figure_named("kl"), now.figures["kl"]
    name, label = f"kl on {now.name}", f"KL on {Path(now.name).name}"
    if before and not _has_changed(before, now):
        difference = differences.of_intervals(figure, before.figures["kl"], new, risk)
        return replace(difference.change("unpaired"), name=name, label=label)
    return Change(
        name=name,
        verdict="not compared",
        now=new.value,
        note="the text or the model has changed" if before else "it is new",
        label=label,
        before_text="-",
        now_text=differences.figure_text(figure, new.value),
    )


def _has_changed(before: Slice, now: Slice) -> bool:
    """A further corpus has no digest, but on as many windows the original's perplexity tells."""
    old, new = before.original_perplexity, now.original_perplexity
    if before.windows != now.windows or old is None or new is None:
        return False
    return not math.isclose(old, new, rel_tol=_SAME_PERPLEXITY)
