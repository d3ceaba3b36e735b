"""llama.cpp as a device, and as the check on an emulated result.

A trial's job goes to the emulator's worker, which writes the config's GGUF file on its own host and
runs the stock programs on it. Their output is the job's log, from which the figures are read.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import msgspec
from msgspec.structs import replace

from mpconsole.core.errors import InputError, RunError
from mpconsole.core.files import cache
from mpconsole.core.measure.devices import Candidate
from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.measure.figures import SPEED, TTFT
from mpconsole.core.measure.llama_cpp import BENCH, PERPLEXITY, PERPLEXITY_BATCH
from mpconsole.core.measure.protocol import Measure, Measurement, Products, Rounding, RunPrograms
from mpconsole.core.measure.reading import Reading, Windows
from mpconsole.core.measure.validation import Confirmation
from mpconsole.core.precision.gguf import LLAMA_CPP
from mpconsole.core.precision.plan import Plan
from mpconsole.core.runs.attempt import Report, Watch
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.run import Failure, Run
from mpconsole.core.streams.llama_cpp import Benched, Chunk, LlamaCppRecogniser

# Builds of llama.cpp differ in their sums, and keep the KV cache in 16 bits. That may move a KL by
# this share of itself, and by so many nats, beyond the chance of the windows at hand.
_KL_SHARE, _KL_NATS = 0.1, 0.001
_STANDARD_ERRORS = 3.0
_SAME_KL = 0.03  # a share within which no other arithmetic is worth emulating


@dataclass(frozen=True)
class RuntimeDevice:
    run: Run
    emulator: EmulatorClient
    rounding: Rounding | None
    programs: str  # as in `find_programs`
    needed: tuple[str, ...]  # figures

    @property
    def source(self) -> str:
        """As in Reading."""
        return cache.digest(self.emulator.key, self.programs)

    async def measure(self, candidate: Candidate, stop: int, earlier: Windows | None) -> Trial:
        """On the windows up to `stop` that are not among the `earlier` ones. It is timed anew."""
        first = self.emulator.measure_request(candidate.plan, self.rounding)
        measure = replace(first, start=len(earlier or ()), stop=stop)
        times_prompt = TTFT in self.needed
        request = RunPrograms(measure, self.programs, times=True, times_prompt=times_prompt)

        def judge(report: Report) -> Reading | Failure | None:
            measured = _measurement(report, request)
            if not isinstance(measured, Measurement):
                return measured
            if not (times := _times(report.all(Benched))):
                return Failure(f"{BENCH} printed no speed")
            parts: list[Windows | Measurement] = [earlier, measured] if earlier else [measured]
            windows = Windows.joined(parts, self.emulator.setup.scored_tokens)
            figures, config = windows.figures() | times, candidate.digest
            return Reading(figures=figures, windows=windows, config=config, source=self.source)

        await self.emulator.ready()
        job = self.emulator.job(candidate.label, request)
        watch = Watch(recognisers, moves_bar=not self.run.state.trials)
        trial = await self.run.trial(job, candidate.point, judge, watch)
        if not trial.measured:
            raise RunError(
                f"{LLAMA_CPP} gave no result for {trial.label} ({trial.detail}); "
                f"`mpconsole resume {self.run.state.id}` tries it again"
            )
        return trial


async def confirm(
    run: Run, emulator: EmulatorClient, plan: Plan, rounding: Rounding | None
) -> Confirmation | None:
    """The emulator's figures beside llama.cpp's. None if its programs are not on PATH."""

    def halves(client: EmulatorClient) -> Measure:
        return replace(client.measure_request(plan, rounding), second_half=True)

    request = RunPrograms(halves(emulator), LLAMA_CPP, if_present=True)
    await emulator.ready()
    job, watch = emulator.job(f"in {LLAMA_CPP}", request), Watch(recognisers)
    ended = await run.check(job, lambda report: _measurement(report, request), watch)
    if not ended.measured:
        raise RunError(
            f"{LLAMA_CPP} could not run the result ({ended.detail}): see the log. "
            "A search with --no-confirm writes the file all the same"
        )
    real = msgspec.convert(ended.result, Measurement)
    if not real.available:
        return None
    kl, top1 = statistics.fmean(real.kl), statistics.fmean(real.top1)
    (asked,) = await emulator.measure("measuring", request.measure)
    both = [asked]
    # A CPU casts a product's inputs to 8 bits. A build with BLAS, or for a GPU, may not.
    other: Products = "exact" if emulator.setup.products == "device" else "device"
    if not math.isclose(kl, statistics.fmean(asked.kl), rel_tol=_SAME_KL):
        again = EmulatorClient(run, replace(emulator.setup, products=other))
        both += await again.measure("measuring", halves(again))
    kls = [statistics.fmean(each.kl) for each in both]
    nearest = min(both, key=lambda each: abs(statistics.fmean(each.kl) - kl))
    return Confirmation(
        kl=kl,
        emulated_kl=statistics.fmean(nearest.kl),
        top1_mean=top1,
        emulated_top1_mean=statistics.fmean(nearest.top1),
        windows=len(real.kl),
        products=emulator.setup.products if nearest is asked else other,
        agrees=min(kls) <= kl <= max(kls) or _are_alike(real.kl, nearest.kl),
    )


def _are_alike(real: Sequence[float], emulated: Sequence[float]) -> bool:
    gaps = [theirs - ours for theirs, ours in zip(real, emulated, strict=True)]
    chance = statistics.stdev(gaps) / math.sqrt(len(gaps)) if gaps[1:] else 0.0
    kl = statistics.fmean(emulated)
    # A file that is wrong also makes its windows scatter, which must not excuse it.
    allowed = _KL_NATS + _KL_SHARE * kl + min(_STANDARD_ERRORS * chance, kl)
    return abs(statistics.fmean(gaps)) <= allowed


def recognisers() -> list[LlamaCppRecogniser]:
    return [LlamaCppRecogniser()]


def _measurement(report: Report, request: RunPrograms) -> Measurement | Failure | None:
    """Each window's own figures, from the running means. None leaves the cause to the engine."""
    if report.exit.bad_input:
        raise InputError(report.exit.error)
    if not report.ok:
        return None
    measure, available, chunks = request.measure, report.exit.reply, report.all(Chunk)
    wanted = range(available)[measure.start : measure.stop]
    if len(chunks) != len(wanted):
        # It does not wait for its logger as it exits, so now and then the rows of its last batch
        # are lost. Those are all the rows of a trial that is one batch long.
        windows_in_batch = max(1, PERPLEXITY_BATCH // measure.setup.window_tokens)
        if not chunks and len(wanted) > windows_in_batch:
            return None
        detail = f"{PERPLEXITY} printed {len(chunks)} of {len(wanted)} windows"
        return Failure(detail, relaunch=True)
    if not all(math.isfinite(chunk.kl) for chunk in chunks):
        return Failure(f"{PERPLEXITY} gave a KL that is not finite")
    token = 100 / measure.scored_tokens
    top1 = (token * round(each / token) for each in _own_values([c.top1 for c in chunks]))
    return Measurement(tuple(top1), (), _own_values([c.kl for c in chunks]), (), available)


def _own_values(running_means: Sequence[float]) -> tuple[float, ...]:
    sums = [count * mean for count, mean in enumerate(running_means, 1)]
    return tuple(after - before for before, after in pairwise([0.0, *sums]))


def _times(benched: Sequence[Benched]) -> dict[str, float]:
    times = {}
    for each in benched:
        if each.prompt_tokens:
            times[TTFT] = 1000 * each.prompt_tokens / each.tokens_per_second
        else:
            times[SPEED] = each.tokens_per_second
    return times
