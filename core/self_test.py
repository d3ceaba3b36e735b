"""`doctor --self-test`: a small, offline run of each path that uses a device, and its verdict."""

import os
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec

from mpconsole.core.autotune.protocol import INTERPRET
from mpconsole.core.bench.results import CaseResult, case_results, has_failed, headline_text
from mpconsole.core.devices.host import torch_gpus, torch_problems
from mpconsole.core.devices.jobs import module_command
from mpconsole.core.devices.slots import CPU
from mpconsole.core.errors import InputError, RunError
from mpconsole.core.files.home import CONFIGS
from mpconsole.core.measure import memory
from mpconsole.core.measure.protocol import Estimate
from mpconsole.core.precision.targets import load_target
from mpconsole.core.runs import control, results
from mpconsole.core.runs.kind import kind_named
from mpconsole.core.runs.spec import build_spec
from mpconsole.core.runs.state import RunState
from mpconsole.core.search.spec import EvalSpec

_PROGRAM = CONFIGS.parent / "backends" / "self_test" / "program.py"
_MODEL = {"model": "./tiny", "windows": 16, "window_tokens": 64, "scored_tokens": 32}
_TIMEOUT = 240
# Each emulation, with how far two KLs of it may be apart. Where activations are cast too, a sum
# that is rounded in another order flips some of their codes.
_EMULATIONS: dict[str, tuple[dict[str, str], float]] = {
    "bfp4 weights": ({"rules": "*=HiFi4:w=bfp4"}, 0.005),
    "Tenstorrent's products": (
        {"rules": "*=LoFi:w=bfp4", "target": "ttnn", "products": "device"},
        0.1,
    ),
    "NVFP4 activations": ({"rules": "*=HiFi4+fp32:w=nvfp4:a=nvfp4", "target": "vllm"}, 0.1),
}
_PLAIN = "bfp4 weights"
_TILES = "BLOCK_SIZE_M=16 BLOCK_SIZE_N=32,64 BLOCK_SIZE_K=64 num_warps=4 num_stages=3"


class Check(msgspec.Struct, frozen=True):
    name: str
    passed: bool | None  # None if this host cannot run it
    figures: str
    seconds: float = 0.0


class SelfTest:
    """It has a home of its own in `folder`, so no cached result stands in for the device."""

    def __init__(self, folder: Path, devices: str | None) -> None:
        os.environ.update(MPCONSOLE_HOME=str(folder / "home"), HF_HUB_OFFLINE="1")
        self._folder, self._kls = folder, dict[str, float]()
        self.gpus = [] if devices == CPU else torch_gpus(os.environ)
        self._devices = devices if self.gpus else CPU

    def checks(self) -> Iterator[Check]:
        if self.gpus and (problems := torch_problems()):  # all else would pass, on the CPU
            yield Check("torch", False, problems[0])
            return
        steps: dict[str, Callable[[], tuple[bool, str]]] = {
            **{f"emulator, {name}": partial(self._against_cpu, name) for name in _EMULATIONS},
            "streaming": self._streaming,
            "rounding": self._rounding,
            "gather kernels": self._gather,
            "steered program": self._steered,
        }
        for name, step in steps.items():
            started = time.monotonic()
            try:
                passed, figures = step()
            except (InputError, RunError) as error:
                passed, figures = False, str(error)
            yield Check(name, passed, figures, round(time.monotonic() - started, 1))
        yield from self._benchmarks()

    def _against_cpu(self, name: str) -> tuple[bool, str]:
        settings, allowed = _EMULATIONS[name]
        kl, estimate = self._evaluated(settings)
        self._kls[name] = kl
        on_cpu, _ = self._evaluated(settings | {"devices": "cpu*1"})  # so spelt, it is not recalled
        figures = f"emulated KL {kl:.6f} on {estimate.device}, against {on_cpu:.6f} on the CPU"
        return on_cpu > 0 and abs(kl - on_cpu) <= allowed * on_cpu, figures

    def _streaming(self) -> tuple[bool, str]:
        (settings, allowed), resident = _EMULATIONS[_PLAIN], self._plain_kl
        spec = build_spec(EvalSpec, {**self._model, **settings, "workdir": str(self._folder)})
        target = load_target("tt-xla")
        least = memory.least_memory(spec.emulable_inventory(target), spec.setup(target))
        shutil.copytree(self._folder / "tiny", self._folder / "streamed")  # or it would be recalled
        kl, estimate = self._evaluated({**settings, "model": "./streamed", "memory": least})
        figures = f"emulated KL {kl:.6f} a block at a time, {resident:.6f} resident"
        return not estimate.resident and abs(kl - resident) <= allowed * resident, figures

    def _rounding(self) -> tuple[bool, str]:
        plain, rounding = self._plain_kl, {"share": 1, "round": True, "skip_baselines": True}
        kl = results.document(self._done("search", {**self._model, **rounding}))["figures"]["kl"]
        return 0 < kl < plain, f"emulated KL {kl:.6f}, from {plain:.6f}"

    def _gather(self) -> tuple[bool, str]:
        sizes = {"in_features": 128, "grid": "batch=16 percent=25", "candidates": _TILES}
        return self._tuned(self._done("tune", {**sizes, "strategy": "exhaustive"}), kernels=2)

    def _steered(self) -> tuple[bool, str]:
        command = f"{{python}} {shlex.quote(str(_PROGRAM))}"
        env = {} if self.gpus else {INTERPRET: "1"}
        state = self._done("tune", {"command": command, "env": env})
        return self._tuned(state, kernels=1)

    def _tuned(self, state: RunState, kernels: int) -> tuple[bool, str]:
        """Each config's output has been checked, and one that differs would have failed."""
        tuned = results.document(state)
        winners = ", ".join(f"{row['kernel']} {row['ms']:.3g} ms" for row in tuned["table"])
        is_whole = len(tuned["table"]) == kernels and all(t.measured for t in state.trials)
        on_device = tuned["timing"] == ("measured" if self.gpus else "interpreted")
        return (
            is_whole and on_device,
            f"{winners}; {tuned['measurements']} timings, {tuned['timing']}",
        )

    def _benchmarks(self) -> Iterator[Check]:
        try:
            state = self._run("bench", {"config": "families", "check_after": 0, "rounds": 0})
        except (InputError, RunError) as error:
            yield Check("benchmarks", False, str(error))
            return
        yield from map(_case_check, cases := case_results(state))
        if state.status != "done" and not any(has_failed(case.trial) for case in cases):
            yield Check("benchmarks", False, state.reason)

    @cached_property
    def _model(self) -> dict[str, Any]:
        saving = [*module_command("mpconsole.backends.self_test.model"), str(self._folder / "tiny")]
        if (saved := subprocess.run(saving, capture_output=True, text=True)).returncode:
            raise RunError("cannot make a model: " + saved.stderr.strip().rpartition("\n")[2])
        return _MODEL

    @property
    def _plain_kl(self) -> float:
        if _PLAIN not in self._kls:
            raise RunError("not tried, as the emulator has failed")
        return self._kls[_PLAIN]

    def _evaluated(self, settings: dict[str, Any]) -> tuple[float, Estimate]:
        state = self._done("eval", self._model | settings)
        estimate = state.fact("estimate", Estimate)
        assert estimate
        return results.document(state)["figures"]["kl"], estimate

    def _done(self, kind: str, settings: dict[str, Any]) -> RunState:
        if (state := self._run(kind, settings)).status != "done":
            raise RunError(state.reason or f"it was {state.status}")
        return state

    def _run(self, kind: str, settings: dict[str, Any]) -> RunState:
        usual = {"workdir": str(self._folder), "devices": self._devices, "timeout": _TIMEOUT}
        state = control.start(build_spec(kind_named(kind).spec_type, usual | settings))
        try:
            *_, state = control.follow(state)
        except KeyboardInterrupt:
            control.cancel(state)
            raise
        return state


def _case_check(case: CaseResult) -> Check:
    name, trial = " ".join(filter(None, (case.case.entry.name, case.headline.dtype))), case.trial
    if not trial.measured:
        return Check(name, False if has_failed(trial) else None, trial.detail)
    row = case.row()
    error = f"{row['reference_error']:.0e} off the reference"
    ran = row["implementation"].removeprefix("emulated: ")
    return Check(name, True, f"{headline_text(case.headline)}; {error}; {ran}", trial.seconds)
