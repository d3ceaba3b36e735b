"""Starting a trial at the first layer that differs from the trial before."""

from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor

from mpconsole.backends.model.model import LayerOutput, LoadedModel
from mpconsole.backends.model.windows import Windows
from mpconsole.core.measure.preflight import kept_output_bytes

_FLOAT32_BYTES = 4


class Shortcuts:
    """Runs the model over one set of windows, keeping the outputs of evenly spaced layers."""

    def __init__(self, model: LoadedModel, windows: Windows) -> None:
        self.windows = windows
        self._model = model
        self._batches = windows.batches()
        config: Any = model.network.config.get_text_config()
        layer_bytes = windows.tokens.numel() * config.hidden_size * _FLOAT32_BYTES
        count = len(model.layers)
        room = min(count, kept_output_bytes(model.inventory) // layer_bytes)
        spacing = -(-count // (room + 1))
        self._stops = range(spacing - 1, count, spacing)[:room] if model.can_resume else range(0)
        # By layer: what its outputs were computed from, and those outputs, a batch each.
        self._kept: dict[int, tuple[Hashable, list[LayerOutput]]] = {}

    def head_inputs(self) -> Iterator[Tensor]:
        """For each batch, exactly what `LoadedModel.head_inputs` gives from the start."""
        states = {stop: self._state_up_to(stop) for stop in self._stops}
        self._kept = {stop: kept for stop, kept in self._kept.items() if kept[0] == states[stop]}
        last = max(self._kept, default=-1)
        outputs: dict[int, list[LayerOutput]] = {stop: [] for stop in self._stops if stop > last}
        for number, batch in enumerate(self._batches):
            before = self._kept[last][1][number] if self._kept else None
            keep = dict.fromkeys(outputs)
            yield self._model.head_inputs(batch, last + 1, before, keep)
            for stop, output in keep.items():
                outputs[stop].append(output)
        self._kept |= {stop: (states[stop], made) for stop, made in outputs.items()}

    def _state_up_to(self, layer: int) -> Hashable:
        # A matrix outside the layers may come before them, unless it is part of the head.
        return tuple(
            (matrix.holds, matrix.precision)
            for matrix in self._model.matrices.values()
            if matrix.weight.role != "head" and (matrix.weight.layer or 0) <= layer
        )
