import asyncio
import json
import shutil
import sys

import pytest

from mpconsole.core.measure.checkpoints import Described
from mpconsole.core.precision.plan import Plan, StoredPlan
from mpconsole.core.precision.targets import load_target
from mpconsole.core.runs import control
from mpconsole.core.runs.folder import new_folder
from mpconsole.core.runs.run import Run, RunWriter
from mpconsole.core.runs.state import RunState
from mpconsole.core.search import facts
from mpconsole.core.search.spec import EvalSpec
from mpconsole.core.search.tasks import run_tasks
from support import lm_eval_stand_in


class Desk:
    """A working folder whose Python has the stand-in for lm-eval, with two tasks."""

    def __init__(self, folder, inventory):
        self.folder, self.inventory = folder, inventory
        self.write("lm_eval/__init__.py", "")
        self.write("lm_eval/tasks/arc/easy.yaml", "include: _base\ntask: arc_easy\n")
        self.write("lm_eval/tasks/arc/_base", "tag:\n  - ai2_arc\n")
        self.write("lm_eval/tasks/piqa/piqa.yaml", "task: piqa\n")
        shutil.copy(lm_eval_stand_in.__file__, folder / "lm_eval/__main__.py")
        self.install("0.4.13")
        self.behave()

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def install(self, version):
        self.write("lm_eval-0.dist-info/METADATA", f"Name: lm_eval\nVersion: {version}\n")

    def behave(self, **by_model):
        self.write("behaviour.json", json.dumps(by_model))

    def calls(self):
        """Those since the last look."""
        file = self.folder / "calls.jsonl"
        lines = file.read_text().splitlines() if file.exists() else []
        file.unlink(missing_ok=True)
        return list(map(json.loads, lines))

    def spec(self, **settings):
        values = {"checkpoint": "Small", "tasks": "arc_easy", "python": sys.executable} | settings
        return EvalSpec(model=self.inventory.model, workdir=str(self.folder), **values)

    def new_run(self, **settings):
        """As an eval stands when its trials are over."""
        spec, folder = self.spec(**settings), new_folder()
        control._fill(folder, spec, "", None)
        writer = RunWriter(RunState.load(folder))
        plan = Plan.all_high(self.inventory, load_target("vllm"))
        facts.PLAN.note(writer, StoredPlan.of(plan))
        method = "GGUF" if spec.checkpoint.endswith(".gguf") else "plain"
        path = str(spec.path(spec.checkpoint))
        described = Described(path=path, digest="1", method=method, bytes=1, formats={})
        facts.GIVEN_CHECKPOINT.note(writer, described)
        return spec, writer

    async def drive(self, spec, writer):
        executor = await spec.placement.open(writer)
        try:
            await run_tasks(spec, Run(spec, writer, executor))
        finally:
            await executor.close()
        return writer.state

    def run(self, **settings):
        return asyncio.run(self.drive(*self.new_run(**settings)))


@pytest.fixture
def desk(_inspected, tmp_path, monkeypatch):
    async def no_locks(self, names):  # these runs share a process, and so would never free them
        return dict.fromkeys(names, 0)

    monkeypatch.setattr(RunWriter, "lock", no_locks)
    return Desk(tmp_path / "a desk, é [1]", _inspected[0])
