"""`sample`: a run that has the original and the lowered model write, and shows where they part."""

import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Annotated, Any

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.measure.corpus import openings
from mpconsole.core.measure.protocol import (
    LOWERED_WRITES,
    ORIGINAL_WRITES,
    PASSAGES,
    Continuations,
    Count,
    Estimate,
    Passage,
    Sample,
    Samples,
)
from mpconsole.core.quantities import plural
from mpconsole.core.runs.exhibits import Bars, Description, Table
from mpconsole.core.runs.journal import Ended
from mpconsole.core.runs.kind import Kind
from mpconsole.core.runs.progress import Schedule
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.settings import About
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.follow_up import FollowUpSpec, Source
from mpconsole.core.search.report.description import EMULATED, describe_follow_up

MARK = "▶"  # where two texts first differ
GUTTER = " │ "

_SUMMARY_WIDTH = 79


class SampleSpec(FollowUpSpec, frozen=True, kw_only=True, tag="sample"):
    prompt: Annotated[
        tuple[str, ...], About("What to ask both models.", "TEXT", "three of ours")
    ] = ()
    raw: Annotated[bool, About("Carry the prompt on as text, with no chat template.")] = False
    tokens: Annotated[Count, About("The most that each writes.", "N")] = 64
    passages: Annotated[
        int, msgspec.Meta(ge=0), About("Passages of the text where they disagree most.", "N")
    ] = 3


class SampleKind(Kind[SampleSpec]):
    spec_type = SampleSpec

    def check(self, spec: SampleSpec) -> SampleSpec:
        if not all(prompt.strip() for prompt in spec.prompt):
            raise InputError("--prompt is empty: give it some text")
        source = Source.of(spec)
        if source.plan.inventory.task != "causal":
            raise InputError(f"{source.plan.inventory.name} writes no text: it is not causal")
        return source.settled(spec)

    async def drive(self, spec: SampleSpec, run: Run) -> Ended:
        source = Source.of(spec)
        emulator, rounding = await source.emulator(run, partial(_schedule, spec))
        measure = await source.request(emulator, rounding)
        prompts = spec.prompt or openings().prompts
        request = Sample(measure, prompts, spec.tokens, spec.passages, chat=not spec.raw)
        run.note("samples", await emulator.sample(request))
        return Ended(status="done")

    def title(self, spec: SampleSpec) -> str:
        return f"run {spec.run}" + (f", trial {spec.trial}" if spec.trial else "")

    def document(self, state: RunState) -> dict[str, Any]:
        samples = state.fact("samples", Samples) or Samples((), ())
        texts = [
            {
                "prompt": each.prompt,
                "original": each.shared + each.original,
                "lowered": each.shared + each.lowered,
                "first_difference": None if _agree(each) else len(each.shared),
                "shared_tokens": each.shared_tokens,
            }
            for each in samples.continuations
        ]
        passages = msgspec.to_builtins(samples.passages)
        return {
            "source": state.values["run"],
            "emulated": True,
            "samples": texts,
            "passages": passages,
        }

    def summary(self, state: RunState) -> list[str]:
        samples = state.fact("samples", Samples)
        return list(sample_lines(samples, _SUMMARY_WIDTH)) if samples else []

    def chart(self, state: RunState) -> Bars | None:
        if (samples := state.fact("samples", Samples)) is None:
            return None
        shared = [(each.prompt, each.shared_tokens) for each in samples.continuations]
        return Bars("how long the two texts stay the same", "tokens", shared)

    def describe(self, state: RunState) -> Description:
        described = describe_follow_up(state)
        if (samples := state.fact("samples", Samples)) is None:
            return described
        same, count = sum(map(_agree, samples.continuations)), len(samples.continuations)
        verdict = (
            f"The lowered model writes the same text as the original for {same} of {count} "
            f"{plural('prompt', count)}. {EMULATED}"
        )
        return replace(described, verdict=verdict, shows_summary=False, details=_tables(samples))

    def command(self, spec: SampleSpec) -> str:
        return super().command(spec).replace(f"--run {shlex.quote(spec.run)}", spec.run, 1)


def _schedule(spec: SampleSpec, estimate: Estimate) -> Schedule:
    writing = spec.tokens * estimate.token_seconds
    stages = {ORIGINAL_WRITES: writing, LOWERED_WRITES: writing}
    return stages | ({PASSAGES: 2 * estimate.trial_seconds} if spec.passages else {})


def sample_lines(samples: Samples, width: int) -> Iterator[str]:
    same, count = sum(map(_agree, samples.continuations)), len(samples.continuations)
    yield f"the same text for {same} of {count} prompts, emulated; {MARK} is the first difference"
    for each in samples.continuations:
        yield from ("", *(f"> {line}" for line in _wrapped(each.prompt, width - 2)))
        yield from _side_by_side(*_marked(each), width=width)
    for number, passage in enumerate(samples.passages, 1):
        yield from ("", f"passage {number}, KL {passage.kl:.2f} at {MARK}")
        yield from (f"> {line}" for line in _wrapped(_lead_in(passage), width - 2))
        yield from _side_by_side(*_choices(passage), width=width)


def _tables(samples: Samples) -> list[Table]:
    passages = [
        (_lead_in(each), f"{each.kl:.2f}", *(text.replace("\n", ", ") for text in _choices(each)))
        for each in samples.passages
    ]
    return [
        Table(
            "What each wrote",
            ("prompt", "original", "lowered"),
            [(each.prompt, *_marked(each)) for each in samples.continuations],
            f"Each always takes its likeliest token. {MARK} is the first difference.",
        ),
        Table(
            "Where they disagree most",
            ("passage", "KL", "original", "lowered"),
            passages,
            f"The tokens that each finds likeliest at {MARK}.",
        ),
    ]


def _marked(each: Continuations) -> Iterator[str]:
    mark = "" if _agree(each) else MARK
    return (each.shared + mark + own for own in (each.original, each.lowered))


def _lead_in(passage: Passage) -> str:
    return f"…{' '.join(passage.before.split())}{MARK}"


def _agree(each: Continuations) -> bool:
    return each.original == each.lowered


def _choices(passage: Passage) -> Iterator[str]:
    for likeliest in (passage.original, passage.lowered):
        yield "\n".join(f"{share:4.0%} {token!r}" for token, share in likeliest)


def _side_by_side(*texts: str, width: int) -> Iterator[str]:
    column = (width - len(GUTTER) - 1) // 2
    headings = (f"{name} ".ljust(column, "─") for name in ("original", "lowered"))
    yield " " + "─┬─".join(headings)
    for left, right in zip_longest(*(_wrapped(text, column) for text in texts), fillvalue=""):
        yield f" {left:<{column}}{GUTTER}{right}".rstrip()


def _wrapped(text: str, width: int) -> list[str]:
    lines = (textwrap.wrap(line, width) or [""] for line in text.strip("\n").splitlines())
    return [part for parts in lines for part in parts]


KIND = SampleKind()
