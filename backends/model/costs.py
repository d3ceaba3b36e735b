"""How long a model's work takes, from a product and a cast that are timed on the device.

All that is no product passes over tensors, as a cast does. So it is counted in casts of one
element. Those counts were fitted to SmolLM2-135M on a CPU, and a run corrects them by its own pace.
The disk is left out.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch

from mpconsole.backends.formats.products import cast_weights, has_bfloat16, multiply
from mpconsole.core.measure import memory
from mpconsole.core.measure.protocol import Effort, Setup
from mpconsole.core.precision.inventory import Inventory

# For each input and output of a token's matmuls.
_CASTS_IN_A_TRIAL, _CASTS_IN_SCORING, _CASTS_IN_ROUNDING = 2, 7, 5
# For each weight.
_CASTS_TO_ROUND, _CASTS_TO_ENCODE, _CASTS_TO_SAVE, _CASTS_TO_READ = 175, 80, 20, 0.5
_USUAL_TYPES = 3  # of llama.cpp's, that a weight is rounded to
_LAYER_SECONDS = 0.001  # of Python, for each token that is written
_TIMINGS = 16  # on a busy host, most of them wait for a core


@dataclass(frozen=True)
class Costs:
    """Each is in seconds."""

    inventory: Inventory
    setup: Setup
    resident: bool
    device: torch.device

    @property
    def trial(self) -> float:
        setup = self.setup
        is_halved = setup.products == "device" and setup.gguf is None and not setup.packed
        product = self._halved_product if is_halved else self._product
        token = memory.active_elements(self.inventory) * product + self._passes(_CASTS_IN_A_TRIAL)
        heads = (w.elements for w in memory.matmuls(self.inventory) if w.role == "head")
        reference = setup.windows * setup.scored_tokens * sum(heads) * self._product  # its logits
        return self._tokens(setup.windows) * token + reference + self._for_weights(1)

    @property
    def scoring(self) -> float:
        """Forward, back, and the outputs at two levels."""
        token = self._sweep(4) + self._passes(_CASTS_IN_SCORING)
        return self._tokens(self.setup.score_windows) * token + self._for_weights(2)

    def writing(self, effort: Effort) -> float:
        lacking = self._fitted_tokens(effort) - self._fitted_tokens("quick")
        return lacking / self._tokens(self.setup.windows) * self.trial

    def rounding(self, effort: Effort) -> float:
        weights = self.inventory.weights
        sums = sum(memory.calls(self.inventory, w) * memory.curvature_elements(w) for w in weights)
        token = self._sweep(2) + sums * self._halved_product + self._passes(_CASTS_IN_ROUNDING)
        slabs = ((w, min(w.sides[1], memory.CURVATURE_SLAB)) for w in weights)
        feedback = sum(w.elements * (w.sides[0] + slab) for w, slab in slabs) * self._product
        levels = 1 if self.setup.gguf is None else _USUAL_TYPES
        settling = self._for_weights(_CASTS_TO_ROUND)
        return self._fitted_tokens(effort) * token + levels * (feedback + settling)

    @property
    def encoding(self) -> float:
        return self._for_weights(_CASTS_TO_ENCODE)

    @property
    def token(self) -> float:
        return self._for_weights(_CASTS_TO_READ) + self.inventory.layers * _LAYER_SECONDS

    @property
    def saving(self) -> float:
        return self._for_weights(_CASTS_TO_SAVE)

    def _tokens(self, windows: int) -> int:
        return windows * memory.window_tokens(self.inventory, self.setup)

    def _fitted_tokens(self, effort: Effort) -> int:
        of_corpus = self._tokens(self.setup.calibration_windows - self.setup.score_windows)
        return max(of_corpus, memory.rounding_tokens(self.inventory, effort))

    def _sweep(self, passes: int) -> float:
        """A token's products. A model that is streamed goes forward twice."""
        passes += not self.resident
        return passes * memory.active_elements(self.inventory) * self._halved_product

    def _passes(self, casts: float) -> float:
        """All of a token's work between its products."""
        inventory = self.inventory
        sides = sum(sum(w.sides) * memory.calls(inventory, w) for w in memory.matmuls(inventory))
        return casts * sides * self._cast

    def _for_weights(self, casts: float) -> float:
        return casts * self.inventory.elements * self._cast

    @cached_property
    def _product(self) -> float:
        return self._timed_product(torch.float32)

    @cached_property
    def _halved_product(self) -> float:
        return self._timed_product(torch.bfloat16) if has_bfloat16(self.device) else self._product

    @cached_property
    def _cast(self) -> float:
        side = 4096 if self.device.type == "cuda" else 512
        values = torch.randn(side, side, device=self.device)
        return self._timed(lambda: cast_weights(values, "bfp8", "output")) / side**2

    def _timed_product(self, dtype: torch.dtype) -> float:
        side = 4096 if self.device.type == "cuda" else 1024
        values = torch.randn(side, side, dtype=dtype, device=self.device)
        return self._timed(lambda: multiply(values, values)) / side**3

    def _timed(self, work: Callable[[], object]) -> float:
        times = []
        for _ in range(_TIMINGS):
            started = time.perf_counter()
            work()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            times.append(time.perf_counter() - started)
        return min(times)
