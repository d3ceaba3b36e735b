"""The runner's view of its own table: progress, the table on disk, and how the run ends."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mpconsole.core.autotune.planning import table_of, writes
from mpconsole.core.autotune.sheet import Sheet
from mpconsole.core.autotune.spec import TuneSpec
from mpconsole.core.errors import InputError, RunError
from mpconsole.core.files.writing import write_atomically
from mpconsole.core.runs.context import Run
from mpconsole.core.runs.records import Ended
from mpconsole.core.runs.user_files import replace_file

_WRITING_SHARE = 0.1  # of the run's time, at most: a large table is rewritten less often


class Tally:
    def __init__(self, spec: TuneSpec, run: Run) -> None:
        self.sheet = Sheet(run.state)
        self._spec, self._run = spec, run
        self._written: set[Path] = set()
        self._next_write = 0.0
        self._pending: asyncio.TimerHandle | None = None
        self._trouble = ""

    def unfinished(self) -> list[int]:
        self.sheet.update()
        lines = self.sheet.by_task
        return [
            n for n in self.sheet.plan.to_tune if lines[n][0].row.status in ("waiting", "tuning")
        ]

    def shape_finished(self) -> None:
        if self._pending is None:
            delay = max(0.0, self._next_write - time.monotonic())
            self._pending = asyncio.get_running_loop().call_later(delay, self._write_pending)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """However the work ends, the table gets every finished shape."""
        try:
            yield
        finally:
            if self._pending:
                self._pending.cancel()
            self._write_table()

    def ending(self) -> Ended:
        if self._trouble:
            raise RunError(f"{self._trouble}. The results are in the run: export them")
        plan = self.sheet.plan
        failed = [task for task in self.sheet.failed_tasks() if not plan.tasks[task].kept]
        if not failed:
            return Ended(status="done")
        first = next(line.row for line in self.sheet.by_task[failed[0]] if line.row.detail)
        count = f"{len(failed)} of {len(plan.to_tune)} shapes failed"
        return Ended(
            status="failed", reason=f"{count}; {plan.tasks[failed[0]].label}: {first.detail}"
        )

    def _write_pending(self) -> None:
        self._pending, started = None, time.monotonic()
        self._write_table()
        self._next_write = started + (time.monotonic() - started) / _WRITING_SHARE

    def _write_table(self) -> None:
        """Trouble with the file stops no tuning: it is tried again after the next shape."""
        self.sheet.update()
        spec, plan = self._spec, self.sheet.plan
        rows = [row for row in self.sheet.rows if row.status == "done"]
        try:
            table = table_of(spec, plan) if writes(spec, plan) else None
            files = (
                table.extended(rows, self._run.state.id, retuned=bool(spec.only)) if table else []
            )
            for file in files:
                if file.path in self._written:
                    write_atomically(file.path, file.text)
                else:
                    replace_file(self._run.folder, file.path, file.text)
                    self._written.add(file.path)
                if file.warning:
                    self._run.warn(file.warning)
            self._trouble = ""
        except (InputError, OSError) as error:
            self._trouble = f"the table could not be extended: {error}"
            self._run.warn(self._trouble)
