"""lm-eval's command for one model, and that command as a job of the run."""

import asyncio
import json
import math
import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mpconsole.core.devices.jobs import SCRATCH, Job
from mpconsole.core.errors import RunError
from mpconsole.core.measure.checkpoints import Described
from mpconsole.core.measure.models import has_weights, local_folder
from mpconsole.core.precision.inventory import Inventory
from mpconsole.core.runs.attempt import Report, Watch
from mpconsole.core.runs.journal import Trial
from mpconsole.core.runs.run import Failure, Run
from mpconsole.core.search.spec import EvalSpec
from mpconsole.core.search.tasks.options import TaskOptions
from mpconsole.core.search.tasks.samples import Samples, read_samples
from mpconsole.core.search.tasks.selection import Selection
from mpconsole.core.streams.events import Event, Progress, Recogniser

# These make a backend quantise, or say how to read what is quantised. The original stays as it is.
_FOR_THE_CHECKPOINT = re.compile(r"quantization.*|kv_cache_dtype|load_in_.*|bnb_.*|.*gptq.*")
_HALF_DTYPES = ("bfloat16", "float16")
_OUTPUT, _LOCAL_TASKS = "results", "tasks"  # in the job's own folder
# A task may take days, so only silence tells of a hang. Loading a large model is silent too.
_LEAST_SILENT_SECONDS = 3600.0
_SILENCE_POLL_SECONDS = 10.0

_BAR = re.compile(r"Running (\w+) requests.*\| *(\d{1,18})/(\d{1,18}) \[")
_TABLE = re.compile(r"\| *Tasks *\|Version\|")
# A row of transformers' report on loading a model, for a tensor that only quantised ones have.
_UNREAD = re.compile(r"\b(weight_scale\w*|weight_packed|qweight) *\| *UNEXPECTED")


class _Finished(Event, frozen=True, tag="lm_eval_finished"):
    """lm-eval prints its table once it has written its files. An engine may then hang."""


class _Unread(Event, frozen=True, tag="lm_eval_unread"):
    tensor: str


class _Recogniser(Recogniser):
    triggers = (b"Running ", b"|Version|", b"UNEXPECTED")

    def __init__(self, label: str) -> None:
        self._label = label

    def feed(self, line: str) -> Iterator[Event]:
        if found := _BAR.search(line):
            yield Progress(f"{self._label}: {found[1]}", int(found[2]), int(found[3]))
        elif _TABLE.match(line):
            yield _Finished()
        elif found := _UNREAD.search(line):
            yield _Unread(found[1])


@dataclass(frozen=True)
class Harness:
    """Both models get the original's tokenizer and one dtype, so only their weights differ."""

    spec: EvalSpec
    options: TaskOptions
    selection: Selection
    inventory: Inventory  # the original's

    @property
    def dtype(self) -> str:
        own = self.inventory.dtype
        # An engine's kernels for quantised weights take no float32.
        is_usable = own in _HALF_DTYPES or (own == "float32" and not self.options.backend.is_engine)
        return str(self.options.model_arguments.get("dtype", own if is_usable else "bfloat16"))

    def original_job(self) -> Job:
        arguments = {
            name: value
            for name, value in self.options.model_arguments.items()
            if not _FOR_THE_CHECKPOINT.fullmatch(name)
        }
        return self._job("the original", {"pretrained": self._original(), **arguments})

    def checkpoint_job(self, checkpoint: Described) -> Job:
        place = {"pretrained": checkpoint.path}
        if checkpoint.is_gguf and not self.options.backend.is_engine:
            file = Path(checkpoint.path)
            place = {"pretrained": str(file.parent), "gguf_file": file.name}
        return self._job("the checkpoint", place | self.options.model_arguments)

    def _original(self) -> str:
        """The very files that the emulator read, whatever the hub has by now."""
        model, revision = self.inventory.model, self.inventory.revision
        return str(local_folder(model, revision)) if has_weights(model, revision) else model

    def _job(self, side: str, own_arguments: dict[str, Any]) -> Job:
        backend = self.options.backend
        arguments: dict[str, Any] = {
            backend.tokenizer_argument: self._original(),
            "dtype": self.dtype,
            "trust_remote_code": self.spec.trust_remote_code,
        }
        if "gemma" in self.inventory.architecture.lower():
            arguments["add_bos_token"] = True  # some backends would go by each folder's name
        argv = [self.spec.interpreter, "-m", "lm_eval", "--model", self.options.backend_name]
        argv += [
            "--model_args",
            json.dumps(arguments | own_arguments, default=str),
        ]  # any path fits
        argv += ["--tasks", ",".join(self.selection.tolerances)]
        argv += ["--log_samples", "--output_path", f"{SCRATCH}/{_OUTPUT}"]
        if self.selection.local_files:
            argv += ["--include_path", f"{SCRATCH}/{_LOCAL_TASKS}"]
        if backend.is_engine:
            argv += ["--batch_size", "auto"]  # the user's own comes later, and so counts
        # A task that walks through a set must build the same prompts in both processes.
        hash_seed = (os.environ | self.spec.env).get("PYTHONHASHSEED", "0")
        return Job(
            label=f"lm-eval on {side}",
            argv=(*argv, *self.options.others),
            env={"PYTHONHASHSEED": hash_seed},
            inputs={f"{_LOCAL_TASKS}/{name}": s for name, s in self.selection.stubs().items()},
            timeout=math.inf,
        )

    async def run(self, run: Run, job: Job) -> tuple[Samples, str]:
        """The samples, and the hardware that gave them."""
        run.progress(job.label, 0, 1)
        watch = Watch(lambda: [_Recogniser(job.label)], settled_by=(_Finished, _Unread))
        # It gets every device, as an engine may spread one model over them.
        checking = asyncio.ensure_future(run.check(replace(job, slots=run.widest), _judge, watch))
        try:
            ended = await self._unless_silent(run, job, checking)
        finally:
            checking.cancel()
            await asyncio.wait([checking])
        if not ended.measured:
            raise RunError(f"{job.label} failed: {ended.detail}")
        run.progress(job.label, 1, 1)
        return ended.result, ended.hardware

    async def _unless_silent(self, run: Run, job: Job, checking: "asyncio.Future[Trial]") -> Trial:
        patience = max(self.spec.timeout, _LEAST_SILENT_SECONDS)
        heard, last_heard = None, time.monotonic()
        while not (await asyncio.wait([checking], timeout=_SILENCE_POLL_SECONDS))[0]:
            log = run.state.latest_log
            if not run.state.running or log is None:  # it waits for its devices
                last_heard = time.monotonic()
            elif (now := (log, log.stat().st_size)) != heard:
                heard, last_heard = now, time.monotonic()
            elif time.monotonic() - last_heard > patience:
                raise RunError(
                    f"{job.label} printed nothing for {patience:.0f} s: "
                    "if it had not hung, give a longer --timeout"
                )
        return checking.result()


def _judge(report: Report) -> Samples | Failure | None:
    if unread := report.all(_Unread):
        return Failure(
            f"transformers left its {unread[0].tensor} tensors unread, so that is not the model: "
            "try --task-options '--model vllm'"
        )
    if report.ok or report.all(_Finished):
        return read_samples(report.scratch / _OUTPUT) or Failure("it wrote no results")
    if report.exit.code in (1, 2):  # an exception or a wrong option, which a retry would repeat
        return Failure(report.error_line or report.failure()[1], "crashed")
    return None
