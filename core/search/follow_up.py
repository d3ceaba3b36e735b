"""Runs that take the config that a search or an eval measured, and its weights, further."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, TypeVar

from msgspec.structs import replace

from mpconsole.core.errors import InputError
from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.measure.models import is_folder, local_revision
from mpconsole.core.measure.protocol import Count, Estimate, Given, Measure, Rounding
from mpconsole.core.measure.spec import TrialSpec
from mpconsole.core.precision.plan import Plan
from mpconsole.core.runs.folder import find_folder
from mpconsole.core.runs.kind import read_spec
from mpconsole.core.runs.progress import Schedule
from mpconsole.core.runs.run import Run
from mpconsole.core.runs.settings import About, settings_of
from mpconsole.core.runs.spec import REMOTE_SETTINGS, RunSpec
from mpconsole.core.runs.state import RunState
from mpconsole.core.search import facts
from mpconsole.core.search.gate import GIVEN, EvalResults
from mpconsole.core.search.ladder import LadderPoint
from mpconsole.core.search.results import Results, SearchResults
from mpconsole.core.search.spec import BOUND, SearchSpec


class FollowUpSpec(RunSpec, frozen=True, kw_only=True):
    run: Annotated[str, About("The search or eval to start from.", "ID", option=False)]
    trial: Annotated[Count | None, About("The trial whose config to take.", "N", "its winner")] = (
        None
    )


F = TypeVar("F", bound=FollowUpSpec)


@dataclass(frozen=True)
class Source:
    state: RunState
    spec: TrialSpec
    plan: Plan

    @staticmethod
    def of(asked: FollowUpSpec) -> "Source":
        state = RunState.load(find_folder(asked.run))
        spec = read_spec(state.folder.spec)
        if not isinstance(spec, TrialSpec):
            raise InputError(f"run {state.id} is a {state.kind} run: name a search or an eval")
        if spec.modules:
            raise InputError(f"run {state.id} knew only its modules' names, and this needs a model")
        plan = _plan(state, spec, asked.trial)
        model = plan.inventory.model
        if is_folder(model) and local_revision(model) != plan.inventory.revision:
            raise InputError(f"{model} has changed since run {state.id} measured it: rerun that")
        return Source(state, spec, plan)

    def settled(self, asked: F) -> F:
        """By its id, since a name or `last` may move; and where the source's cache is."""
        self.spec.emulable_inventory(self.plan.target)
        theirs = {name: getattr(self.spec, name) for name in ("devices", *REMOTE_SETTINGS)}
        place = {} if asked.devices or asked.remote else theirs
        return replace(asked, run=self.state.id, env=self.spec.env | asked.env, **place)

    async def emulator(
        self, run: Run, schedule: Callable[[Estimate], Schedule]
    ) -> tuple[EmulatorClient, Rounding | None]:
        spec, plan = self.spec, self.plan
        start = SearchResults(self.state).start if isinstance(spec, SearchSpec) else None
        setup = spec.setup((start or plan).target, plan.inventory.revision)
        if not (isinstance(spec, SearchSpec) and spec.round and start):
            return EmulatorClient(run, setup, schedule), None
        emulator = EmulatorClient(run, setup, schedule, rounds=True, effort=spec.effort)
        rounding = await rounding_of(self.state, emulator, start)
        if rounding.digest != facts.ROUNDING.of(self.state):
            raise InputError(
                f"the weights that run {self.state.id} measured have left the cache, and rounding "
                f"again gives others: `mpconsole rerun {self.state.id}` measures those"
            )
        return emulator, rounding

    async def request(self, emulator: EmulatorClient, rounding: Rounding | None) -> Measure:
        """What it measured: its config, or the checkpoint that it was given."""
        request = emulator.measure_request(self.plan, rounding)
        if (given := facts.GIVEN_CHECKPOINT.of(self.state)) is None:
            return request
        if (await emulator.describe(given.path)).digest != given.digest:
            raise InputError(
                f"{given.path} has changed since run {self.state.id} measured it: rerun that"
            )
        return request.of_checkpoint(Given(given.path, given.digest))


def measured_by(state: RunState) -> tuple[Results, LadderPoint] | None:
    """The search or eval whose config a run has, and which config. None once that is deleted.

    Unlike `Source.of`, this only reads journals, and so outlasts a change of the model.
    """
    trial = state.values.get("trial")
    if reference := state.values.get("run"):
        try:
            source = RunState.load(find_folder(reference))
        except (InputError, OSError):
            return None
        if source.created > state.created:  # another run has its id now
            return None
        state = source
    if state.kind == "eval":
        return EvalResults(state), GIVEN
    results = SearchResults(state)
    chosen = results.rows[trial - 1] if trial else results.best
    return (results, chosen.point) if chosen else None


async def rounding_of(search: RunState, emulator: EmulatorClient, start: Plan) -> Rounding:
    """The weights that a search asks for. The worker keeps those that it has rounded before."""
    if (levels := facts.ROUNDED_LEVELS.of(search)) is not None:
        return await emulator.round_levels(levels)
    return await emulator.round(start)


def changes_for_target(spec: TrialSpec, target: str) -> dict[str, str]:
    """They also clear all that was for the old one. A user's test loads only that one's files."""
    settings = settings_of(type(spec))
    own_test = ("test", "command", "figure", "pattern", "env_prefix", "devices_per_trial")
    stale = (
        name for name in ("levels", "policy", "runtime", *BOUND, *own_test) if name in settings
    )
    given = (name for name in stale if getattr(spec, name) != settings[name].default)
    return {"target": target} | dict.fromkeys(given, "")


def _plan(state: RunState, spec: TrialSpec, trial: int | None) -> Plan:
    if not isinstance(spec, SearchSpec):
        if trial:
            raise InputError(f"only a search has trials to choose from, and run {state.id} is none")
        if stored := facts.PLAN.of(state):
            return stored.plan()
    else:
        results = SearchResults(state)
        if trial and trial > len(results.rows):
            raise InputError(f"run {state.id} has {len(results.rows)} trials, so no trial {trial}")
        if chosen := results.rows[trial - 1] if trial else results.best:
            return results.plan(chosen.point)
    raise InputError(f"run {state.id} is {state.status}, with no config yet")
