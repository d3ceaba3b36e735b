"""The `Measure` request: a range of windows, taken a chunk at a time.

A *chunk* is `Setup.windows` windows of a split, counted from its start. Each takes one pass, so a
long range needs no more memory or disk than a short one, and the unrounded model's predictions are
cached by chunks, whichever ranges are asked for.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from mpconsole.backends.model import references
from mpconsole.backends.model.answers import answered
from mpconsole.backends.model.blocks import Lane, Runner
from mpconsole.backends.model.comparing import TokenFigures, token_figures
from mpconsole.backends.model.model import Config, LoadedModel
from mpconsole.backends.model.references import Reference
from mpconsole.backends.model.windows import Windows
from mpconsole.core.measure.memory import COMPARED_LANES
from mpconsole.core.measure.protocol import Measure, Measurement


@dataclass(frozen=True)
class Trial:
    """A request, with the config and the split that it names."""

    request: Measure
    config: Config
    split: Windows
    keeps: bool = True  # whether a later trial may begin as this one does

    @property
    def wanted(self) -> range:
        request = self.request
        stop = request.setup.windows if request.stop is None else request.stop
        return range(len(self.split))[request.start : stop]

    @property
    def is_tt_xla(self) -> bool:
        return self.request.setup.protocol == "tt-xla" and self.request.text is None

    @property
    def chunk_size(self) -> int:
        """Picked answers are all one chunk, since writing a few takes as long as writing many."""
        request = self.request
        return max(request.setup.windows, len(request.picked) if request.answers else 0)

    @property
    def chunks(self) -> set[int]:
        """The numbers of those that its range reaches into."""
        return {window // self.chunk_size for window in self.wanted}

    def chunk(self, runner: Runner, number: int) -> Windows:
        size = self.chunk_size
        windows = self.split[number * size : (number + 1) * size]
        return answered(runner, windows) if self.request.answers else windows

    def within(self, number: int) -> slice:
        """Which of that chunk's windows are in its range."""
        first = number * self.chunk_size
        return slice(max(0, self.wanted.start - first), self.wanted.stop - first)

    def lane(self, runner: Runner, chunk: Windows, number: int) -> Lane:
        keeps = self.keeps and self.request.is_plain and number < runner.budget.kept_chunks
        return Lane(self.config, chunk[self.within(number)], number if keeps else None)


def measure(runner: Runner, trials: Sequence[Trial], label: str = "measuring") -> list[Measurement]:
    parts: list[list[TokenFigures]] = [[] for _ in trials]
    for number in sorted({number for trial in trials for number in trial.chunks}):
        due = [index for index, trial in enumerate(trials) if number in trial.chunks]
        figures = _measure_chunk(runner, [trials[index] for index in due], number, label)
        for index, own in zip(due, figures, strict=True):
            parts[index].append(own)
    pooled = runner.model.inventory.task == "image"
    return [_measurement(*pair, pooled=pooled) for pair in zip(trials, parts, strict=True)]


def _measurement(trial: Trial, parts: Sequence[TokenFigures], *, pooled: bool) -> Measurement:
    if not parts:
        return Measurement((), (), (), (), len(trial.split), pooled)
    figures = TokenFigures(*map(torch.cat, zip(*parts, strict=True)))
    if joined := trial.request.joined:
        figures = TokenFigures(*(each.reshape(joined * len(each), -1) for each in figures))

    def means(by_token: Tensor) -> tuple[float, ...]:
        by_window = by_token.nanmean(1)
        return tuple(by_window.tolist()) if by_window.isfinite().all() else ()

    identical = figures.top1.cumprod(1).sum(1).tolist() if trial.request.answers else []
    return Measurement(
        top1=tuple(100 * share for share in means(figures.top1)),
        top5=tuple(100 * share for share in means(figures.top5)),
        kl=means(figures.kl),
        pcc=means(figures.pcc),
        available=len(trial.split),
        pooled=pooled,
        nll=means(figures.nll),
        original_nll=means(figures.original_nll),
        token_kl=tuple(map(tuple, figures.kl.tolist())),
        greedy=tuple(identical),
        lost_tokens=int(figures.lost.sum()),
    )


def _measure_chunk(
    runner: Runner, trials: Sequence[Trial], number: int, label: str
) -> list[TokenFigures]:
    """In one pass, with that of the unrounded model where its predictions are not cached."""
    model, chunks = runner.model, [trial.chunk(runner, number) for trial in trials]
    lanes = [t.lane(runner, chunk, number) for t, chunk in zip(trials, chunks, strict=True)]
    needed = (chunk for trial, chunk in zip(trials, chunks, strict=True) if not trial.is_tt_xla)
    known: dict[str, Tensor] = {}
    missing: list[Lane] = []
    for digest, chunk in {chunk.digest: chunk for chunk in needed}.items():
        if (head_inputs := references.recall(references.HEAD_INPUTS, model, chunk)) is None:
            missing.append(Lane(Config(), chunk))
        else:
            known[digest] = head_inputs
    if number:
        label += " more windows"
    if missing:
        label += ", with the reference"
    outputs = runner.forward([*missing, *lanes], label)
    for lane in missing:
        known[lane.windows.digest] = head_inputs = outputs.pop(0)
        references.remember(references.HEAD_INPUTS, model, lane.windows, head_inputs)

    def reference(trial: Trial, chunk: Windows) -> Reference:
        if trial.is_tt_xla:
            setup, resident = trial.request.setup, runner.budget.resident
            return references.tt_xla_reference(model, chunk, setup, resident=resident)
        return _within(model, known[chunk.digest], chunk, trial.within(number))

    figures: dict[int, TokenFigures] = {}
    for group in _alike_at_the_head(model, trials, lanes):
        first, ours = group[0], [outputs[index] for index in group]
        lane, expected = lanes[first], reference(trials[first], chunks[first])
        by_lane = token_figures(runner, lane.config, lane.windows, ours, expected)
        figures.update(zip(group, by_lane, strict=True))
    return [figures[index] for index in range(len(trials))]


def first_reference(runner: Runner, trial: Trial) -> tuple[Windows, Reference]:
    """The trial's windows in the first chunk, with the unrounded model's logits for them."""
    model, chunk, within = runner.model, trial.chunk(runner, 0), trial.within(0)
    if (head_inputs := references.recall(references.HEAD_INPUTS, model, chunk)) is None:
        (head_inputs,) = runner.forward([Lane(Config(), chunk)], "the reference")
    return chunk[within], _within(model, head_inputs, chunk, within)


def _within(model: LoadedModel, head_inputs: Tensor, chunk: Windows, windows: slice) -> Reference:
    by_window = torch.unflatten(head_inputs, 0, (len(chunk), -1))
    return references.float32_reference(model, by_window[windows].flatten(0, 1))


def _alike_at_the_head(
    model: LoadedModel, trials: Sequence[Trial], lanes: Sequence[Lane]
) -> list[list[int]]:
    """The indices of those with one reference and one setting of the head, in small groups."""
    alike: dict[Hashable, list[int]] = {}
    for index, (trial, lane) in enumerate(zip(trials, lanes, strict=True)):
        config = lane.config
        outside = [name for name in config.parameters if model.layer_of(name) is None]
        head = config.settings.get(model.head) if model.head else None
        key = lane.windows.digest, trial.is_tt_xla, str((head, outside)), config.in_bfloat16
        alike.setdefault(key, []).append(index)
    return [
        indices[first : first + COMPARED_LANES]
        for indices in alike.values()
        for first in range(0, len(indices), COMPARED_LANES)
    ]


def result_lines(measurement: Measurement) -> str:
    """As tt-xla's accuracy test prints them, and then the KL divergence and PCC."""
    count, each = len(measurement.top1), "an image" if measurement.pooled else "a token"
    if not count:
        return f"Nothing to measure: the range has none of the {measurement.available} windows."
    title = "Agreement over {} images:" if measurement.pooled else "Token accuracy over {} users:"
    return "\n".join(
        [
            title.format(count),
            f"  TOP1 — {_statistics(measurement.top1, pooled=measurement.pooled)}",
            f"  TOP5 — {_statistics(measurement.top5, pooled=measurement.pooled)}",
            f"  KL {numpy.mean(measurement.kl):.5f} nats {each} (emulated)",
            f"  PCC={numpy.mean(measurement.pcc):.6f} (emulated)",
        ]
    )


def _statistics(percentages: Sequence[float], *, pooled: bool) -> str:
    mean = numpy.mean(percentages)
    # One image agrees or it does not, so percentiles of images would be 0 or 100.
    least, p5, median, most = numpy.percentile([mean] if pooled else percentages, [0, 5, 50, 100])
    named = {"min": least, "p5": p5, "median": median, "mean": mean, "max": most}
    return "  ".join(f"{name}={value:.2f}%" for name, value in named.items())
