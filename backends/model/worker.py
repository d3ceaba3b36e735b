"""The requests of core/measure/protocol.py, answered by one warm model."""

import gc
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from msgspec.structs import replace

from mpconsole.backends.formats.products import without_tf32
from mpconsole.backends.model import hub, loading
from mpconsole.backends.model.activations import Scratch
from mpconsole.backends.model.agreement import check_agreement
from mpconsole.backends.model.blame.request import find_blame
from mpconsole.backends.model.blocks import Lane, Runner
from mpconsole.backends.model.checkpoint import Decoy, Rounded, write_checkpoint
from mpconsole.backends.model.estimates import allowed_memory, estimate, working_device
from mpconsole.backends.model.given.opening import Opened, open_checkpoint
from mpconsole.backends.model.kv_cache import narrowed
from mpconsole.backends.model.measuring import Trial, measure, result_lines
from mpconsole.backends.model.model import Config, LoadedModel
from mpconsole.backends.model.ranges import input_ranges
from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.backends.model.rounding import round_weights
from mpconsole.backends.model.samples import sample
from mpconsole.backends.model.scoring import score_weights
from mpconsole.backends.model.windows import Splits
from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.measure import memory, protocol
from mpconsole.core.measure.checkpoints import checkpoint_digest
from mpconsole.core.measure.models import local_revision, weight_bytes
from mpconsole.core.measure.preflight import (
    check_gguf_package,
    check_packer,
    setup_key,
    software_key,
)
from mpconsole.core.measure.protocol import Measure, Measurement, Setup, emulation_notes
from mpconsole.core.precision.formats import Precision, number_format

if TYPE_CHECKING:
    from mpconsole.backends.model.llama_cpp.requests import GgufRequests

_CLASSES_FOR_PCC = 10  # the correlation of two logits is always 1 or -1


class Emulator:
    def __init__(self) -> None:
        self._loaded: tuple[Hashable, LoadedModel, Scratch] | None = None
        self._runner: tuple[Hashable, Runner] | None = None
        self._splits: dict[str, Splits] = {}
        self._tensor_notes: list[str] = []
        self._gguf: tuple[Hashable, GgufRequests] | None = None
        self._checkpoint: tuple[Hashable, Opened] | None = None

    @torch.no_grad()
    @without_tf32()
    def handle(self, request: protocol.Request) -> object:
        setup = request.setup
        match request:
            case protocol.Inspect():
                findings = loading.inspect(request)
                return findings if setup.gguf is None else self._with_layout(findings, setup)
            case protocol.Prepare():
                return estimate(request)
            case protocol.Download():
                folder = hub.fetch_model(setup)
                return protocol.Downloaded(str(folder), weight_bytes(folder) or 0)
            case protocol.Measure():
                return self._measure([request])[0]
            case protocol.MeasureAll():
                return self._measure(request.requests, request.label)
            case protocol.Describe():
                return self._opened(setup, protocol.Given(request.source)).described
            case protocol.FindBlame():
                given = request.measure.checkpoint
                opened = self._opened(setup, given) if given else None
                return find_blame(self.runner(setup), self._trial(request.measure), request, opened)
            case protocol.FitLongWindow():
                return self._most_joined(request)
            case protocol.Score() if setup.gguf is not None:
                return self.gguf(setup).score(request)
            case protocol.RoundLevels():
                return self.gguf(setup, rounds=True).round(request)
            case protocol.WriteGguf():
                return self.gguf(setup).write(request)
            case protocol.RunPrograms():
                return self.gguf(setup).run_programs(request)
            case protocol.TimeTypes():
                self.gguf(setup).time_types(request)
                return None
            case protocol.Score():
                runner, calibration = self.runner(setup), self.splits(setup).calibration
                return score_weights(runner, calibration, request, _rounded(request.rounded))
            case protocol.Round():
                runner, request = self.runner(setup, rounds=True), _for_calibration(request)
                return round_weights(runner, self.splits(setup), request)
            case protocol.WriteCheckpoint():
                model, store = self.model(setup), RoundedWeights(Path(request.rounded))
                edit = Rounded(model, set(request.lowered), store, packed=setup.packed)
                return write_checkpoint(model, Path(request.folder), edit)
            case protocol.WriteDecoy():
                model = self.model(setup)
                return write_checkpoint(model, Path(request.folder), Decoy(model))
            case protocol.Pack():
                check_packer()
                from mpconsole.backends.model.packing import Packed

                model, config = self.model(setup), self._config(request.measure)
                return write_checkpoint(model, Path(request.folder), Packed(model, config, request))
            case protocol.Sample():
                runner, trial = self.runner(setup), self._trial(request.measure)
                lane = Lane(trial.config, trial.split[trial.wanted.start : trial.wanted.stop])
                tokenizer = loading.load_tokenizer(setup, runner.model.folder)
                return sample(runner, lane, request, tokenizer)

    def model(self, setup: Setup) -> LoadedModel:
        """Loaded once."""
        if self._loaded is None or self._loaded[0] != _identity(setup):
            self.close()
            gc.collect()  # a model refers to itself, and two may not fit
            model = loading.load_model(setup, working_device())
            scratch = Scratch(cache.digest(model.origin, model.device.type, software_key()))
            self._loaded = _identity(setup), model, scratch
            self._tensor_notes = loading.tensor_notes(setup, model.folder)
        return self._loaded[1]

    def runner(self, setup: Setup, *, rounds: bool = False) -> Runner:
        """Of a model that the emulator has been seen to agree with."""
        model, asked = self.model(setup), (memory.sizes(setup), rounds)
        assert self._loaded
        if self._runner is None or self._runner[0] != asked:
            self._runner = None
            model.drop()
            allowed = allowed_memory(setup, model.device)
            budget = memory.budget(model.inventory, setup, allowed, rounds=rounds)
            runner = Runner(model, budget, self._loaded[2].folder)
            check_agreement(runner, setup)
            self._runner = asked, runner
        return self._runner[1]

    def gguf(self, setup: Setup, *, rounds: bool = False) -> "GgufRequests":
        check_gguf_package()
        from mpconsole.backends.model.llama_cpp.requests import GgufRequests

        runner = self.runner(setup, rounds=rounds)
        if self._gguf is None or self._gguf[0] != (runner, setup):
            self._gguf = (runner, setup), GgufRequests(runner, self.splits(setup), setup)
        return self._gguf[1]

    def close(self) -> None:
        """Removes what only a resume would need."""
        if self._loaded:
            self._loaded[2].remove()
        self._loaded = self._runner = self._gguf = self._checkpoint = None

    def splits(self, setup: Setup) -> Splits:
        model = self.model(setup)
        key = setup_key(setup.for_text())
        if key not in self._splits:
            config = loading.load_config(setup, model.folder)
            self._splits[key] = loading.load_splits(setup, model.folder, config)
        return self._splits[key]

    def _with_layout(self, findings: protocol.Findings, setup: Setup) -> protocol.Findings:
        """A file from the converter is matched by its contents, which takes the model's weights."""
        from mpconsole.backends.model.llama_cpp.families import own_layout
        from mpconsole.backends.model.llama_cpp.requests import layout_of

        inventory, folder = findings.inventory, hub.fetch_description(setup)
        if inventory.embedding is None:
            raise InputError(
                f"a GGUF file is for a causal language model, and {setup.model} is none"
            )
        if setup.gguf:
            layout, inventory = layout_of(self.model(setup), setup), self.model(setup).inventory
        else:
            network = loading.empty_network(setup, loading.load_config(setup, folder))
            layout = own_layout(network, inventory, loading.load_tokenizer(setup, folder), folder)
        layout.check_window(setup.window_tokens)
        inventory = replace(inventory, gguf=layout.summary())
        return replace(findings, inventory=inventory, notes=(*findings.notes, *layout.notes))

    def _measure(self, requests: Sequence[Measure], label: str = "measuring") -> list[Measurement]:
        runner = self.runner(requests[0].setup)
        trials = [self._trial(request) for request in requests]
        measurements = []
        for trial, measured in zip(trials, measure(runner, trials, label), strict=True):
            notes = (*self._tensor_notes, *_left_out(runner.model, trial.request.setup))
            used = map(Precision.parse, set(trial.request.precisions.values()))
            print(result_lines(measured), *emulation_notes(used), *notes, sep="\n")
            measurements.append(replace(measured, notes=notes))
        return measurements

    def _trial(self, request: Measure) -> Trial:
        split = self.splits(request.text or request.setup).measured
        if request.second_half:
            split = split.second_halves()
        if request.picked:
            split = split.picked(request.picked)
        if request.joined:
            split = split.end_to_end(request.joined)
        return Trial(request, self._config(request), split)

    def _opened(self, setup: Setup, given: protocol.Given) -> Opened:
        """Without a digest, it is opened anew."""
        model, asked = self.model(setup), (given.source, setup.kv_cache, setup.products)
        if not (given.digest and self._checkpoint and self._checkpoint[0] == asked):
            model.apply(Config())
            self._checkpoint = asked, open_checkpoint(model, setup, given.source)
        opened = self._checkpoint[1]
        if given.digest and given.digest != checkpoint_digest(Path(opened.described.path)):
            raise InputError(f"{given.source} has changed since this run began: start a new run")
        return opened

    def _most_joined(self, request: protocol.FitLongWindow) -> protocol.LongWindow:
        setup, runner = request.setup, self.runner(request.setup)
        model = runner.model
        tokens = min(request.tokens, model.longest_window or request.tokens)
        count = most = min(tokens // setup.window_tokens, len(self.splits(setup).measured))
        while count and not memory.has_room_for_window(
            model.inventory, setup, runner.budget, count * setup.window_tokens
        ):
            count -= 1
        return protocol.LongWindow(count, most)

    def _config(self, request: Measure) -> Config:
        if request.noise_floor:
            return self.model(request.setup).bfloat16_config()
        if request.checkpoint:
            return self._opened(request.setup, request.checkpoint).config
        if request.setup.gguf is not None:
            return self.gguf(request.setup).config(request)
        precisions = {name: Precision.parse(label) for name, label in request.precisions.items()}
        routers = Precision.parse(request.routers) if request.routers else None
        setup, rounded, ranges = request.setup, _rounded(request.rounded), None
        inputs = {own.activations for own in precisions.values()}
        if setup.packed and any(number_format(dtype).calibrated for dtype in inputs):
            text = setup.for_calibration()
            ranges = input_ranges(self.runner(setup), self.splits(text).calibration, text)
        return self.model(setup).config(precisions, setup, rounded, routers, ranges)


def _for_calibration(request: protocol.Round) -> protocol.Round:
    return replace(request, setup=request.setup.for_calibration())


def _left_out(model: LoadedModel, setup: Setup) -> tuple[str, ...]:
    if model.inventory.task == "image":  # nobody expects it to have a KV cache
        classes = model.network.config.num_labels
        few = f"PCC says little of {model.inventory.name}, which has {classes} classes: use KL."
        return (few,) if classes < _CLASSES_FOR_PCC else ()
    if model.has_kv_cache or not narrowed(setup.kv_cache):
        return ()
    reachable = " that the emulator can reach" if model.inventory.task == "causal" else ""
    return (f"{model.inventory.name} has no KV cache{reachable}, so none is cast.",)


def _identity(setup: Setup) -> Hashable:
    return (setup.model, setup.revision or local_revision(setup.model), setup.trust_remote_code)


def _rounded(folder: str | None) -> RoundedWeights | None:
    return RoundedWeights(Path(folder)) if folder else None
