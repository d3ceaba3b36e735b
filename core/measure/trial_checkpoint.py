"""The rounded checkpoint that the user's test loads in a trial, and the proof that it did."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from mpconsole.core.devices.injection import injected_files
from mpconsole.core.errors import InputError
from mpconsole.core.measure.emulator import EmulatorClient
from mpconsole.core.measure.llama_cpp import GGUF_NAME
from mpconsole.core.measure.protocol import Rounding
from mpconsole.core.measure.spec import CHECKPOINT
from mpconsole.core.precision.loaders import loader_warnings
from mpconsole.core.precision.plan import Plan, some_of
from mpconsole.core.runs.attempt import Report
from mpconsole.core.runs.run import Run

# A run's facts: where its test loads the weights that the device gets, and their config or index.
SITES = "load_sites"
CONFIG_SITES = "config_sites"

_RESHARDED = ".resharded"  # where backends/injected/resharding.py copies a trial's checkpoint


class Load(msgspec.Struct, frozen=True):
    """As backends/injected/redirect.py logs it."""

    asked: str
    site: str
    is_model: bool
    redirected: bool
    weights: bool = True  # or else only the config or the index


@dataclass(frozen=True)
class Loading:
    """What one run of the test is to load."""

    env: dict[str, str] = field(default_factory=dict)
    by_name: str = ""  # the model that it asks for, unless it is told a folder
    folder: Path | None = None  # what it gets instead
    sites: list[str] | None = None  # only there; None is everywhere
    config_sites: tuple[str, ...] = ()  # with `sites`; a trial need not reach these

    @property
    def inputs(self) -> dict[str, bytes]:
        if not self.by_name:
            return {}
        folder = self.folder and str(self.folder)
        sites = self.sites and [*self.sites, *self.config_sites]
        settings = msgspec.json.encode({"model": self.by_name, "folder": folder, "sites": sites})
        return injected_files("redirect", "resharding") | {"redirect.json": settings}

    def loads(self, report: Report) -> list[Load]:
        log = report.scratch / "loads.jsonl"
        return msgspec.json.Decoder(Load).decode_lines(log.read_bytes()) if log.exists() else []

    def check(self, loads: list[Load]) -> None:
        """Raises unless they prove that the test got what it was to get."""
        loads = [load for load in loads if load.weights]
        own = [load for load in loads if load.is_model]
        if not self.by_name or (own and not self.folder):
            return
        reached = {load.site for load in own if load.redirected}
        if reached and reached.issuperset(self.sites or ()):
            return
        if own:
            cause = "it has changed since the search began, so rerun"
        elif loads:
            asked = some_of(list(dict.fromkeys(load.asked for load in loads)))
            cause = f"it asks for {asked}, so give that as --model"
        else:
            cause = (
                "it calls neither from_pretrained, vLLM nor the hub's downloads, or it drops "
                f"PYTHONPATH, so use a --command that loads {CHECKPOINT}"
            )
        raise InputError(f"the test cannot be given the rounded {self.by_name}: {cause}")


@dataclass(frozen=True)
class TrialCheckpoint:
    run: Run
    emulator: EmulatorClient
    rounding: Rounding | None  # only a GGUF file is written without one
    start: Plan
    parent: Path  # holds the checkpoint, and the toolchain's cache of it
    by_name: bool  # whether the test asks for the model by its own name

    @property
    def folder(self) -> Path:
        """Some toolchains go by its last part."""
        return self.parent / self.start.inventory.name

    @property
    def path(self) -> Path:
        """What the test is told to load."""
        return self.folder / GGUF_NAME if self.start.target.writes_gguf else self.folder

    def is_original(self, plan: Plan) -> bool:
        """Whether its checkpoint would be the model as it came."""
        if plan.target.packs_rounded(plan.levels[-1].weights):
            return set(plan.by_dtype()) == {"bfloat16"}
        return not plan.at_last_level

    async def write(self, plan: Plan) -> Loading:
        if self.by_name and self.is_original(plan):
            return self.original()
        if plan.target.packs_rounded(plan.levels[-1].weights):
            for warning in loader_warnings(plan):  # the test's may be one of those loaders
                self.run.warn(warning)
        await self.emulator.write_checkpoint(plan, self.rounding, self.folder)
        return self._loading(self.folder, self.run.state.fact(SITES, list[str]) or None)

    async def write_decoy(self) -> Loading:
        await self.emulator.write_decoy(self.folder)
        return self._loading(self.folder)

    def original(self) -> Loading:
        return self._loading(None)

    def _loading(self, folder: Path | None, sites: list[str] | None = None) -> Loading:
        if folder and self.emulator.wrote_a_copy:
            raise InputError(
                "your own test needs its checkpoint in a folder that the hosts share, and "
                f"{folder} is on this one alone"
            )
        env, cache = {}, self.parent / ".cast-weights"
        if variable := self.start.target.weight_cache_variable:
            shutil.rmtree(cache, ignore_errors=True)
            env[variable] = str(cache)
        shutil.rmtree(self.parent / _RESHARDED, ignore_errors=True)
        model = self.start.inventory.model if self.by_name else ""
        config_sites = self.run.state.fact(CONFIG_SITES, list[str]) or ()
        return Loading(env, model, folder, sites, tuple(config_sites))
