"""What each way of tuning provides."""

from abc import ABC, abstractmethod

from mpconsole.core.autotune.plan import Plan
from mpconsole.core.autotune.spec import TuneSpec
from mpconsole.core.autotune.tally import Tally
from mpconsole.core.runs.context import Run


class Source(ABC):
    def __init__(self, spec: TuneSpec) -> None:
        self.spec = spec
        # On a cluster the user's interpreter is another host's, and cannot be looked up here.
        self.python = spec.python if spec.ray and spec.python else spec.interpreter

    @abstractmethod
    def draft(self) -> Plan:
        """The plan as far as it can be known with no device. Raises InputError for a bad spec."""

    async def plan(self, run: Run) -> Plan:
        return self.draft()

    @abstractmethod
    async def tune(self, run: Run, tally: Tally) -> None:
        """Finish the tasks that are unfinished."""
