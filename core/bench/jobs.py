"""A case as a job, and the job's reply as a result."""

import json
import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec

from mpconsole.core.bench.builtin import Builtin
from mpconsole.core.bench.definitions import definitions, dtype_names
from mpconsole.core.bench.metrics import (
    CaseMetrics,
    builtin_metrics,
    reported_metrics,
    round_of_each_step,
)
from mpconsole.core.bench.outputs import Destinations
from mpconsole.core.bench.protocol import (
    BUILTIN_WORKER,
    BuiltinRequest,
    Raised,
    Reply,
    Reported,
    Skipped,
    Timed,
)
from mpconsole.core.bench.results import SKIPPED, FurtherRound, case_label
from mpconsole.core.bench.spec import BenchSpec, SweepFile, sweep_path
from mpconsole.core.bench.sweep import SweepCase, sweep_of
from mpconsole.core.devices.jobs import SCRATCH, Job, module_command
from mpconsole.core.devices.slots import names_cpu
from mpconsole.core.errors import InputError
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.runs.attempt import Report
from mpconsole.core.runs.folder import RunFolder
from mpconsole.core.runs.run import Failure
from mpconsole.core.runs.secrets import BY_FORM
from mpconsole.core.runs.user_files import replace_file

_FUNCTION_WORKER = CONFIGS.parent / "backends" / "bench" / "user_function.py"


@dataclass(frozen=True)
class CaseJob:
    spec: BenchSpec
    source: SweepFile
    case: SweepCase
    to: Destinations
    slots: int  # the most that one host can give
    run_folder: RunFolder

    @property
    def label(self) -> str:
        return case_label(self.case)

    def job(self, round_seconds: float = 0) -> Job:
        """With `round_seconds`, of a further round. Raises Unfit if no host could take the case."""
        builtin = self.case.entry.builtin
        return self._builtin_job(builtin, round_seconds) if builtin else self._function_job()

    def judge(self, report: Report) -> CaseMetrics | Failure | None:
        builtin, parameters = self.case.entry.builtin, self.case.parameters
        match reply := self._reply(report):
            case Reported():
                return self._reported_metrics(reply)
            case Timed() if builtin:
                work = builtin.problem(parameters, reply.devices).work()
                shown = builtin.with_defaults(parameters)
                return builtin_metrics(
                    shown, builtin.columns, work, reply, sweep_of(self.source).hardware
                )
            case Failure():
                return reply
        return None

    def judge_round(self, report: Report) -> FurtherRound | Failure | None:
        builtin, parameters = self.case.entry.builtin, self.case.parameters
        match reply := self._reply(report):
            case Reported():
                return FurtherRound(columns=self._reported_metrics(reply).columns(parameters))
            case Timed() if builtin:
                work = builtin.problem(parameters, reply.devices).work()
                return FurtherRound(reply.device, round_of_each_step(work, reply))
            case Failure():
                return reply
        return None

    def _reply(self, report: Report) -> Timed | Reported | Failure | None:
        if report.exit.bad_input:
            raise InputError(report.exit.error)
        if not report.ok:
            return None
        self._collect(report.scratch)
        reply: Reply = msgspec.convert(report.exit.reply, Reply)
        match reply:
            case Skipped():
                return Failure(f"skipped: {reply.reason}", result=SKIPPED)
            case Raised():
                return Failure(reply.reason, "crashed")
        return reply

    def _reported_metrics(self, reported: Reported) -> CaseMetrics:
        parameters = BY_FORM.mask_named(self.case.parameters)
        return reported_metrics(parameters, self._as_shown(reported), self.spec.metric)

    def _builtin_job(self, builtin: Builtin, round_seconds: float) -> Job:
        if builtin.uses_all_devices(self.case.parameters):
            ranks = self.spec.ranks or self.slots
        else:
            work = builtin.problem(self.case.parameters, devices=1).work()
            ranks = work.device + work.ranks
        slots = min(ranks, self.slots)  # a slot can be a whole host, or a CPU with many ranks
        request = BuiltinRequest(
            name=self.case.entry.name.lower(),
            dialect=self.case.entry.dialect,
            on_cpu=names_cpu(self.spec.devices),
            parameters=self.case.parameters,
            ranks=self.spec.ranks,
            trace=f"{SCRATCH}/trace/{self._folder}/{self.to.stem}" if self.to.traces else None,
            slots=slots,
            sharers=self.slots // slots,
            round_seconds=round_seconds,
        )
        argv = module_command(BUILTIN_WORKER)
        return Job(label=self.label, argv=argv, request=request, slots=slots)

    def _function_job(self) -> Job:
        spec, parameters = self.spec, self.case.parameters
        module, _, function = self.case.entry.function.rpartition(".")
        # XLA reads its flags once. An argument that differs gets each case a process of its own.
        dump = [f"{SCRATCH}/dump/{self._folder}"] if self.to.dumps else []
        dtype = dtype_names().get(str(parameters.get("dtype")).lower())
        traced = self.to.traces or self.source.traces
        request = {
            "function": function,
            "parameters": parameters,
            "jax_dtype": definitions().dtypes[dtype].full_name
            if dtype
            else parameters.get("dtype"),
            "trace_dir": f"{SCRATCH}/trace/{self._folder}" if traced else None,
        }
        files = _module_files(
            module, spec.path(self.source.folder), Path(spec.workdir), sweep_path(spec).parent
        )
        argv = (spec.interpreter, str(_FUNCTION_WORKER), module, files[0] if files else "", *dump)
        return Job(label=self.label, argv=argv, request=request, attachments=files)

    @property
    def _folder(self) -> str:
        return f"benchmark_{self.case.index}"

    def _moves(self) -> dict[str, Path]:
        wanted = {"trace": self.to.traces, "dump": self.to.dumps}
        return {f"{name}/{self._folder}": to / self._folder for name, to in wanted.items() if to}

    def _collect(self, scratch: Path) -> None:
        """Before the trial is recorded, so that a resume finds no case without its trace."""
        for name, target in self._moves().items():
            if (scratch / name).is_dir():
                shutil.copytree(
                    scratch / name, target, copy_function=self._copy, dirs_exist_ok=True
                )

    def _copy(self, source: str, target: str) -> None:
        """Cases are numbered alike in every run, so an earlier run's trace may be in the way."""
        if Path(target).exists():
            replace_file(self.run_folder, Path(target), Path(source).read_bytes())
        else:
            shutil.copy2(source, target)

    def _as_shown(self, reported: Reported) -> Reported:
        """The function saw its scratch folders; the table says where their files went."""
        text = json.dumps([reported.metadata, reported.metrics])
        for name, target in self._moves().items():
            if folder := reported.folders.get(name.partition("/")[0]):
                text = text.replace(_in_json(folder), _in_json(str(target)))
        metadata, metrics = BY_FORM.mask_named(json.loads(text))
        return Reported(metadata, metrics)


@cache
def _module_files(module: str, *folders: Path) -> tuple[str, ...]:
    """The module's file or package, then the modules beside it. None if it is an installed one."""
    top = module.partition(".")[0]
    for folder in folders:
        for path in (folder / f"{top}.py", folder / top):
            if path.is_file() or (path.is_dir() and any(path.rglob("*.py"))):
                return tuple(dict.fromkeys(map(str, (path, *sorted(folder.glob("*.py"))))))
    return ()


def _in_json(text: str) -> str:
    return json.dumps(text)[1:-1]
