"""A kind of run that is nothing but a list of jobs, for trying the engine on its own."""

import sys
from pathlib import Path
from typing import Any

import msgspec

from mpconsole.core.devices.jobs import Job
from mpconsole.core.errors import RunError
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.runs.attempt import Watch
from mpconsole.core.runs.journal import Ended
from mpconsole.core.runs.kind import Kind
from mpconsole.core.runs.spec import RunSpec
from mpconsole.core.runs.strategy import explore
from mpconsole.core.runs.user_files import borrow_file
from mpconsole.core.streams.events import Event, Recogniser

WORKER = str(Path(__file__).with_name("worker.py"))


class Step(msgspec.Struct, frozen=True):
    """A shell script, which gets its number as $0 and says `result TEXT`; or a worker's request."""

    script: str = ""
    request: Any = None
    slots: int = 1
    inputs: dict[str, str] = {}
    attachments: tuple[str, ...] = ()
    timeout: float | None = None


class JobsSpec(RunSpec, frozen=True, kw_only=True, tag="jobs"):
    steps: list[Step]
    repeat: int = 1
    linger: float = 30.0
    config: str | None = None  # a user's file, which holds each step's number while it runs


class Result(Event, frozen=True, tag="result"):
    text: str


class ResultRecogniser(Recogniser):
    triggers = (b"result ",)

    def feed(self, line):
        return [Result(line.partition("result ")[2])]


class InOrder:
    def __init__(self, count):
        self._numbers = iter(range(count))
        self._told = set()

    def ask(self):
        return next((number for number in self._numbers if number not in self._told), None)

    def tell(self, point, trial):
        self._told.add(point)


def judge(report):
    files = {
        str(path.relative_to(report.scratch)): path.stat().st_size
        for path in report.scratch.rglob("*")
        if path.is_file()
    }
    results = [event.text for event in report.all(Result)]
    if "fatal" in results:
        raise RunError("the device is set up wrongly")
    value = results[-1] if results else report.exit.reply
    return {"value": value, "files": files} if value is not None else None


def job_of(step, number):
    worker = (sys.executable, "-I", "-S", WORKER, str(CONFIGS.parent / "backends" / "serving.py"))
    return Job(
        label=f"step {number}",
        argv=("sh", "-c", step.script, str(number)) if step.script else worker,
        request=step.request,
        slots=step.slots,
        inputs={name: text.encode() for name, text in step.inputs.items()},
        attachments=step.attachments if step.script else (WORKER, *step.attachments),
        timeout=step.timeout,
    )


class JobsKind(Kind):
    spec_type = JobsSpec

    def check(self, spec):
        return spec

    async def drive(self, spec, run):
        watch = Watch(lambda: [ResultRecogniser()], settled_by=(Result,), linger=spec.linger)
        if spec.config:
            await run.lock_file(spec.path(spec.config))

        async def measure(number):
            if spec.config:
                borrow_file(run.folder, spec.path(spec.config), f"run {run.state.id} step {number}")
            job = job_of(spec.steps[number % len(spec.steps)], number)
            return await run.trial(job, number, judge, watch)

        await explore(run, InOrder(len(spec.steps) * spec.repeat), int, measure)
        return Ended(status="done")

    def title(self, spec):
        return f"{len(spec.steps)} steps"

    def document(self, state):
        return {"trials": len(state.trials)}

    def summary(self, state):
        return [f"{len(state.trials)} trials"]

    def command(self, spec):
        return "mpconsole run spec.yaml"


KIND = JobsKind()
