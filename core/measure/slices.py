"""The evidence for one config: its figures by corpus, by kind of text, and by position."""

import math
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from mpconsole.core.measure.breakdown import PERPLEXITY_RATIO, SLICE_FIGURES, Slice
from mpconsole.core.measure.emulator import EmulatorClient, in_ranges
from mpconsole.core.measure.figures import GREEDY, PERPLEXITY
from mpconsole.core.measure.preflight import inspected
from mpconsole.core.measure.protocol import Measure, Measurement
from mpconsole.core.measure.reading import Windows
from mpconsole.core.measure.resampling import interval
from mpconsole.core.measure.texts import Texts
from mpconsole.core.measure.validation import Interval

_FEWEST_OF_A_KIND = 3  # windows
_STAGE = "gathering evidence"


@dataclass(frozen=True)
class _Sample:
    """Some of a split's windows, with their numbers in it."""

    numbers: Sequence[int]
    measurement: Measurement

    def among(self, wanted: Sequence[int]) -> Measurement:
        places = [place for place, number in enumerate(self.numbers) if number in wanted]
        return self.measurement.picked(places)


class Slicer:
    def __init__(self, emulator: EmulatorClient, request: Measure, *, writes: bool) -> None:
        """`writes` says whether the model can write answers."""
        self._emulator, self._request, self._writes = emulator, request, writes
        self._setup = emulator.setup

    async def slices(self, texts: Texts, stops: Mapping[str, Sequence[int]]) -> list[Slice]:
        """`stops` are those of each corpus's ranges that its verdict took, if it had one."""
        first = [self._setup.windows]
        kinds = inspected(self._setup.for_inspection()).kinds
        found = await self._of_corpus(texts.name, self._request, stops[texts.name], kinds)
        for name, text in texts.further.items():
            request = replace(self._request, text=text)
            found += await self._of_corpus(name, request, stops.get(name, first), ())
        return found + (await self._by_position(texts) if texts.joined else [])

    async def _of_corpus(
        self, name: str, request: Measure, stops: Sequence[int], kinds: Sequence[str]
    ) -> list[Slice]:
        """The noise floor and the answers take the first range, and a few of rare kinds."""
        measured = Measurement.joined(await self._measure(*in_ranges(request, stops)))
        count, first = len(measured.kl), min(self._setup.windows, len(measured.kl))
        rare = _of_rare_kinds(kinds, first)
        beyond = [number for number in rare if number >= count]
        numbers = [*range(first), *rare]
        asked = {"floor": _floor(request)}
        if self._writes:
            asked |= {"answers": replace(request, answers=True)}
            asked |= {"floor's answers": replace(asked["floor"], answers=True)}
        # The first range is a chunk by itself, so that its reference is the trials'.
        picked = tuple(numbers) if rare else ()
        requests = [replace(each, picked=picked, stop=len(numbers)) for each in asked.values()]
        more = [replace(request, picked=picked, start=first, stop=len(numbers))] if beyond else []
        answers = await self._measure(*requests, *more)
        samples = {what: _Sample(numbers, its) for what, its in zip(asked, answers, strict=False)}
        if beyond:
            measured = Measurement.joined([measured, _Sample(rare, answers[-1]).among(beyond)])
        samples["config"] = _Sample([*range(count), *beyond], measured)
        found = [self._slice(samples, range(count), range(first), by="corpus", name=name)]
        for kind in sorted(set(kinds)):
            own = [number for number, its in enumerate(kinds) if its == kind]
            found.append(self._slice(samples, own, own, by="kind", name=kind))
        return found

    async def _by_position(self, texts: Texts) -> list[Slice]:
        """The first quarter of a long window, the second, and its far half."""
        long, count = texts.long_window(self._request, 0), texts.joined
        config, floor = await self._measure(long, _floor(long))
        size = self._setup.windows
        stops = range(size, count + size, size)
        short = Measurement.joined(await self._measure(*in_ranges(self._request, stops)))
        samples = {"config": _Sample(range(count), config), "floor": _Sample(range(count), floor)}
        found, length = [], self._setup.window_tokens
        for own in (range(count // 4), range(count // 4, count // 2), range(count // 2, count)):
            name = f"{own.start * length}-{own.stop * length - 1}"
            short_kl = fmean(short.picked(own).kl)
            found.append(
                self._slice(samples, own, own, by="position", name=name, short_kl=short_kl)
            )
        return found

    def _slice(
        self, samples: Mapping[str, _Sample], own: Sequence[int], few: Sequence[int], **fields: Any
    ) -> Slice:
        """`few` are the windows that count for all but the config's own figures."""
        config = samples["config"].among(own)
        figures, floor = self._figures(config), self._figures(samples["floor"].among(few))
        if "answers" in samples:
            figures[GREEDY] = self._figures(samples["answers"].among(few))[GREEDY]
            floor[GREEDY] = self._figures(samples["floor's answers"].among(few))[GREEDY]
        return Slice(
            windows=len(config.kl),
            figures=figures,
            floor={name: each.value for name, each in floor.items()},
            original_perplexity=math.exp(fmean(config.original_nll)) if config.nll else None,
            **fields,
        )

    def _figures(self, measurement: Measurement) -> dict[str, Interval]:
        windows = Windows.joined([measurement], self._setup.scored_tokens)
        values = windows.figures()
        shown = (name for name in SLICE_FIGURES if name in values)
        figures = {name: Interval(values[name], *interval(windows, name)) for name in shown}
        if windows.nll:
            rises = replace(
                windows, nll=tuple(map(operator.sub, windows.nll, measurement.original_nll))
            )
            ratio = rises.figures()[PERPLEXITY]
            figures[PERPLEXITY_RATIO] = Interval(ratio, *interval(rises, PERPLEXITY))
        return figures

    async def _measure(self, *requests: Measure) -> list[Measurement]:
        return await self._emulator.measure("evidence", *requests, stage=_STAGE)


def _floor(request: Measure) -> Measure:
    """The same for every config, so that it is measured once for a model and a text."""
    setup = replace(request.setup, kv_cache=None)
    plain = replace(request, setup=setup, precisions={}, rounded=None, routers=None)
    return replace(plain, checkpoint=None, noise_floor=True)


def _of_rare_kinds(kinds: Sequence[str], first: int) -> list[int]:
    """The windows after the `first` that give every kind enough."""
    counts, rare = Counter(kinds[:first]), []
    for number, kind in enumerate(kinds[first:], first):
        if counts[kind] < _FEWEST_OF_A_KIND:
            counts[kind] += 1
            rare.append(number)
    return rare
