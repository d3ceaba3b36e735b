"""A causal or masked language model. Its head runs apart, since all its logits would not fit."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mpconsole.backends.formats.products import multiply
from mpconsole.backends.model.matrices import Matrix
from mpconsole.backends.model.model import LayerOutput, LoadedModel, replaced
from mpconsole.backends.model.windows import Batch, Windows
from mpconsole.core.errors import InputError
from mpconsole.core.precision.inventory import Inventory

_PROBE_TOKENS = 4
_SAME_WITHIN = 1e-3  # a cache may change the order of float32 sums


class _Reached(BaseException):
    """Ends a forward pass early. Not an Exception, which a model's own code might catch."""


class LanguageModel(LoadedModel):
    def __init__(
        self, network: Any, inventory: Inventory, folder: Path, device: torch.device
    ) -> None:
        super().__init__(network, inventory, folder, device)
        self._head = network.get_output_embeddings()
        self._embedding: Tensor | None = self._head.weight if inventory.tied_head else None
        self._head_matrix = self._find_head_matrix()
        self.matmuls[self._head_matrix.weight.name] = self._head_matrix
        tokens = torch.arange(_PROBE_TOKENS)[None] + self._head.out_features // 2
        whole = self._prepare(Batch(tokens, torch.ones_like(tokens, dtype=torch.bool)))
        self.has_kv_cache = inventory.task == "causal" and self._probe_kv_cache(whole)

    def logits(self, head_inputs: Tensor, head: Tensor | None = None) -> Tensor:
        """[tokens, vocabulary]. With `head`, that matrix stands in for the model's own."""
        if head is None:
            products = self._head_matrix.multiply(head_inputs, self._head.bias)
        else:
            products = multiply(head_inputs, head)
            if self._head.bias is not None:
                products = products.add_(self._head.bias)
        # Models scale, cap or shift their logits in their own ways, so the network's own code
        # finishes them, in a pass that skips every layer.
        last = self._probe_outputs.get(len(self.layers) - 1)
        skipping = self._skipping(len(self.layers), last)
        with replaced(self._head, lambda _: products[None]), self.tapping(None), skipping:
            finished: Tensor = self._run(self._probe).logits[0]
        return finished

    def unrounded_logits(self) -> Callable[[Tensor], Tensor]:
        head = self._head_matrix.original()[0] if self._embedding is None else self._embedding.data
        return partial(self.logits, head=head)

    def adding_to_inputs(self, origin: Tensor) -> RemovableHandle:
        embeddings: nn.Module = self.network.get_input_embeddings()
        return embeddings.register_forward_hook(lambda _m, _i, output: output + origin)

    def layer_elements(self, windows: Windows) -> int:
        return windows.tokens.numel() * int(self.network.config.get_text_config().hidden_size)

    def _up_to_head(self, batch: Batch, use_cache: bool) -> Tensor:
        reached: list[Tensor] = []

        def stop(hidden: Tensor) -> None:
            reached.append(hidden[batch.scored.to(self.device)])
            raise _Reached

        with replaced(self._head, stop), suppress(_Reached):
            self._run(batch, use_cache)
        if not reached:
            raise InputError(f"cannot emulate {self.inventory.model}: it bypasses its own head")
        return reached[0]

    def _run(self, batch: Batch, use_cache: bool = False) -> Any:
        tokens = batch.tokens.to(self.device)
        options = {"use_cache": use_cache} if self.inventory.task == "causal" else {}
        return self.network(input_ids=tokens, attention_mask=torch.ones_like(tokens), **options)

    def _probe_kv_cache(self, plain: Tensor) -> bool:
        """Whether the model writes to a cache where we see it, and computes the same with one."""
        written: list[Tensor] = []

        def record(states: Tensor) -> Tensor:
            written.append(states)
            return states

        outputs: dict[int, LayerOutput] = dict.fromkeys(range(len(self.layers)))
        try:
            cached = self.head_inputs(self._probe, 0, None, outputs, record)
        except Exception:  # whatever a model raises whose cache needs a GPU's kernels
            return False
        if not written or (cached - plain).norm() > _SAME_WITHIN * plain.norm():
            return False
        self.can_resume = self.can_resume and self._resumes(cached, outputs, record)
        return True

    def _find_head_matrix(self) -> Matrix:
        if weight := self.inventory.tied_head:
            # Untied, so that rounding the head leaves the embedding as it is.
            self._head.weight = nn.Parameter(self._head.weight.data, requires_grad=False)
            return Matrix(weight, self._head.weight, self.device)
        return next(m for m in self.matrices.values() if self._module_of(m) is self._head)
