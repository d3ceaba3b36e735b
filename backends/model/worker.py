"""The requests of core/measure/protocol.py, answered by one warm model."""

import gc
from collections.abc import Hashable
from pathlib import Path

import torch
from msgspec.structs import replace

from mpconsole.backends.model import hub, loading
from mpconsole.backends.model.checkpoint import write_checkpoint
from mpconsole.backends.model.kv_cache import narrowed
from mpconsole.backends.model.loading import load_model
from mpconsole.backends.model.measuring import LayerCache, measure, result_lines
from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.model.references import float32_reference, tt_xla_reference
from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.backends.model.rounding import round_weights
from mpconsole.backends.model.scoring import score_weights
from mpconsole.backends.model.windows import Splits, Windows
from mpconsole.core.measure import protocol
from mpconsole.core.measure.models import local_revision, weight_bytes
from mpconsole.core.measure.preflight import setup_key
from mpconsole.core.measure.protocol import Setup, Split, emulation_notes
from mpconsole.core.precision.formats import Precision

_CLASSES_FOR_PCC = 10  # the correlation of two logits is always 1 or -1


class Emulator:
    def __init__(self) -> None:
        self._loaded: tuple[Hashable, LoadedModel] | None = None
        self._splits: dict[str, Splits] = {}
        self._layer_cache: LayerCache | None = None

    @torch.no_grad()
    def handle(self, request: protocol.Request) -> object:
        setup = request.setup
        match request:
            case protocol.Inspect():
                return loading.inspect(request)
            case protocol.Download():
                folder = hub.fetch_model(setup)
                return protocol.Downloaded(str(folder), weight_bytes(folder) or 0)
            case protocol.Measure():
                return self._measure(request)
            case protocol.Score():
                model, calibration = self.model(setup), self.splits(setup).calibration
                return score_weights(model, calibration, request, _rounded(request.rounded))
            case protocol.Round():
                fitting = replace(request, setup=setup.for_calibration())
                return round_weights(self.model(setup), self.splits(setup).calibration, fitting)
            case protocol.WriteCheckpoint():
                return write_checkpoint(request)

    def model(self, setup: Setup) -> LoadedModel:
        """Loaded once. Its matrices are as the last request left them."""
        if self._loaded is None or self._loaded[0] != _identity(setup):
            self._loaded, self._layer_cache = None, None
            gc.collect()  # a model refers to itself, and two may not fit
            model = load_model(setup)
            self._loaded = (_identity(setup), model)
        return self._loaded[1]

    def splits(self, setup: Setup) -> Splits:
        model = self.model(setup)
        key = setup_key(replace(setup.for_inspection(), block_axis="output"))
        if key not in self._splits:
            config = loading.load_config(setup, model.folder)
            self._splits[key] = loading.load_splits(setup, model.folder, config)
        return self._splits[key]

    def _windows(self, setup: Setup, split: Split) -> Windows:
        splits = self.splits(setup.on_default_text() if split == "general" else setup)
        return splits.search if split == "search" else splits.holdout

    def _measure(self, request: protocol.Measure) -> protocol.Measurement:
        precisions = {name: Precision.parse(label) for name, label in request.precisions.items()}
        routers = Precision.parse(request.routers) if request.routers else None
        setup = request.setup
        model, windows = self.model(setup), self._windows(setup, request.split)
        if self._layer_cache is None or self._layer_cache.windows is not windows:
            self._layer_cache = LayerCache(model, windows)
        if setup.protocol == "tt-xla" and request.split == "search":
            reference = tt_xla_reference(model, windows, setup)
        else:
            reference = float32_reference(model, windows)
        model.set_precisions(precisions, setup, _rounded(request.rounded), routers)
        measurement = measure(model, self._layer_cache, reference)
        notes = _left_out(model, setup)
        print(result_lines(measurement), *emulation_notes(precisions.values()), *notes, sep="\n")
        return replace(measurement, notes=notes)


def _left_out(model: LoadedModel, setup: Setup) -> tuple[str, ...]:
    if model.inventory.task == "image":  # nobody expects it to have a KV cache
        classes = model.network.config.num_labels
        few = f"PCC says little of {model.inventory.name}, which has {classes} classes: use KL."
        return (few,) if classes < _CLASSES_FOR_PCC else ()
    if model.kv_cache == narrowed(setup.kv_cache):
        return ()
    reachable = " that the emulator can reach" if model.inventory.task == "causal" else ""
    return (f"{model.inventory.name} has no KV cache{reachable}, so none is cast.",)


def _identity(setup: Setup) -> Hashable:
    return (setup.model, setup.revision or local_revision(setup.model), setup.trust_remote_code)


def _rounded(folder: str | None) -> RoundedWeights | None:
    return RoundedWeights(Path(folder)) if folder else None
