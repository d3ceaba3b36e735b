"""A trial in llama.cpp's own programs, whose output goes to the job's log.

llama-perplexity compares a file with the log-probabilities in a *reference file*, which holds the
tokens as well. We write that from the original model, and not from a conversion of it. So both
sides read the emulator's very windows, and wrong metadata shows as a loss.
"""

import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mpconsole.backends.model import references
from mpconsole.backends.model.blocks import Lane, Runner
from mpconsole.backends.model.model import Config
from mpconsole.backends.model.windows import Windows
from mpconsole.backends.serving import own_log, progress
from mpconsole.core.devices.processes import describe_exit
from mpconsole.core.errors import RunError
from mpconsole.core.files.writing import replacing
from mpconsole.core.measure.llama_cpp import BENCH, PERPLEXITY, PERPLEXITY_BATCH
from mpconsole.core.measure.memory import LOGIT_ROWS
from mpconsole.core.measure.preflight import check_space
from mpconsole.core.streams.lines import last_lines

_LOG_RANGE = 16.0  # nats below the likeliest token, beyond which a reference file tells none apart
_LARGEST_CODE = 65535
_LAST_LINES = 20  # of a failed program, among which the first error is its cause
_GENERATED_TOKENS, _PROMPT_TOKENS = 64, 512
# A host's speed drifts within seconds, so two files are compared in many short turns.
_TURNS, _TURN_GENERATED_TOKENS, _TURN_PROMPT_TOKENS = 7, 16, 64


def reference_file(runner: Runner, windows: Windows, at_once: int) -> Path:
    """It is kept for the worker's later trials.

    llama-perplexity scores the second half of a chunk, less its last token, of which it needs only
    the name. So each window gets one more, to be scored just as the emulator scores it.
    """
    file, model = runner.scratch / f"{windows.digest}.kld", runner.model
    if file.exists():
        return file
    assert model.head
    vocabulary = model.head.outputs
    check_space(file.parent, 2 * int(windows.scored.sum()) * vocabulary, "llama.cpp's reference")
    tokens = torch.cat([windows.tokens, windows.tokens[:, -1:]], 1)
    with replacing(file) as temporary, temporary.open("wb") as written:
        written.write(b"_logits_")
        np.array([tokens.shape[1], vocabulary, len(tokens)], np.int32).tofile(written)
        tokens.int().numpy().tofile(written)
        for first in range(0, len(windows), at_once):
            for logits in _original_logits(runner, windows[first : first + at_once]):
                _coded(logits).numpy().tofile(written)
            progress(
                "writing llama.cpp's reference", min(first + at_once, len(windows)), len(windows)
            )
    return file


def _original_logits(runner: Runner, windows: Windows) -> Iterator[Tensor]:
    model = runner.model
    if (head_inputs := references.recall(references.HEAD_INPUTS, model, windows)) is None:
        (head_inputs,) = runner.forward([Lane(Config(), windows)], "measuring the reference")
        references.remember(references.HEAD_INPUTS, model, windows, head_inputs)
    pieces = head_inputs.split(LOGIT_ROWS)
    model.apply(Config())
    with runner.holding_heads(1) as together:
        for first in range(0, len(pieces), together):
            yield from model.logits(pieces[first : first + together], unrounded=True)


def _coded(logits: Tensor) -> Tensor:
    """For each token: a float32 step and least log-probability, then 16-bit multiples of the step,
    padded to an even number."""
    log_p = logits.log_softmax(-1)
    highest = log_p.amax(-1, keepdim=True)
    least = torch.maximum(log_p.amin(-1, keepdim=True), highest - _LOG_RANGE)
    step = ((highest - least) / _LARGEST_CODE).clamp_(min=torch.finfo().tiny)
    codes = log_p.sub_(least).div_(step).round_().clamp_(0, _LARGEST_CODE).int()
    codes = torch.nn.functional.pad(codes, (0, codes.shape[1] % 2)).short()  # which keeps the bits
    return torch.cat([torch.cat([step, least], 1).view(torch.int16), codes], 1).cpu()


def compare(programs: Path, file: Path, reference: Path, window_tokens: int) -> None:
    _run(programs / PERPLEXITY, *comparison(file, reference, window_tokens))


def comparison(file: Path, reference: Path, window_tokens: int) -> tuple[object, ...]:
    """llama-perplexity's arguments."""
    context = window_tokens + 1
    sizes = "--ctx-size", context, "--batch-size", max(context, PERPLEXITY_BATCH)
    divergence = "--kl-divergence", "--kl-divergence-base", reference
    return "--model", file, *sizes, *divergence, "--no-warmup"


def bench(programs: Path, file: Path, *, times_prompt: bool) -> None:
    sizes = "--n-prompt", _PROMPT_TOKENS if times_prompt else 0, "--n-gen", _GENERATED_TOKENS
    # We read the first form, and a person reads the table.
    _run(programs / BENCH, "--model", file, *sizes, "--output", "jsonl", "--output-err", "md")


def bench_in_turns(programs: Path, first: Path, second: Path, *, times_prompt: bool) -> None:
    models = ("--model", first, "--model", second) * _TURNS
    prompt, generated = (_TURN_PROMPT_TOKENS, 0) if times_prompt else (0, _TURN_GENERATED_TOKENS)
    sizes = "--n-prompt", prompt, "--n-gen", generated, "--repetitions", 1
    _run(programs / BENCH, *models, *sizes, "--output", "jsonl")


def _run(program: Path, *arguments: object) -> None:
    """On as many threads as this worker's slot has."""
    words = list(map(str, (program, *arguments, "--threads", torch.get_num_threads())))
    print(f"$ {shlex.join(words)}", flush=True)
    if code := subprocess.run(words, check=False).returncode:
        errors = (line for line in last_lines(own_log(), _LAST_LINES) if "error" in line.lower())
        raise RunError(f"{program.name} failed: {next(errors, describe_exit(code))}")
