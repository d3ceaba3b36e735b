"""A causal or masked language model. Its head runs apart, since all its logits would not fit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import GenerationConfig

from mpconsole.backends.model.embedding import Embedding
from mpconsole.backends.model.kv_cache import casting_kv
from mpconsole.backends.model.linears import Multiply, has_own_code, through
from mpconsole.backends.model.matrices import Matrix
from mpconsole.backends.model.model import LoadedModel, Reached, replaced
from mpconsole.backends.model.vocabulary import embedding_rows
from mpconsole.backends.model.windows import Batch
from mpconsole.core.errors import InputError
from mpconsole.core.precision.inventory import Inventory

_PROBE_TOKENS = 4
_SAME_WITHIN = 1e-3  # a cache may change the order of float32 sums


class LanguageModel(LoadedModel):
    head: Matrix
    unrounded_head: Matrix

    def __init__(
        self, network: Any, inventory: Inventory, folder: Path, device: torch.device
    ) -> None:
        super().__init__(network, inventory, folder, device)
        self._head = network.get_output_embeddings()
        own = (m.weight for m in self.matrices.values() if self._module_of(m) is self._head)
        weight = inventory.tied_head or next(own)
        self.head = self.matmuls.setdefault(weight.name, self._matrix(weight))
        self.unrounded_head = self._matrix(weight)
        tokens = torch.arange(_PROBE_TOKENS)[None] + self.head.outputs // 2
        self._prepare(Batch(tokens, torch.ones_like(tokens, dtype=torch.bool)))
        with self.wired(hollow=True):
            layers = self.stages[:-1]
            self._after_layers = self.run(self._probe, layers) if layers else None
            self.has_kv_cache = inventory.task == "causal" and self._probe_kv_cache()

    @cached_property
    def embedding(self) -> Embedding:
        """It joins the prologue when it is first asked for, since few targets can lower it."""
        weight = self.inventory.embedding
        assert weight
        embedding = Embedding(weight, self._recipe(weight), self.wiring)
        embedding.take_over(self.network.get_input_embeddings())
        self.prologue.insert(0, embedding)
        return embedding

    def logits(
        self,
        head_inputs: Sequence[Tensor],
        seeds: Sequence[Tensor] | None = None,
        *,
        unrounded: bool = False,
    ) -> Iterator[Tensor]:
        head = self.unrounded_head if unrounded else self.head
        # A checkpoint's bias may be in place, and the reference must have the original's.
        own_parameters = partial(self.substituting, self._displaced if unrounded else {})
        if has_own_code(self._head):  # which may change its inputs, so each piece goes by itself
            for number, piece in enumerate(head_inputs):
                own_seeds = seeds and [seeds[number]]
                with own_parameters():
                    logits = self._through_head(piece, partial(_product, head, own_seeds))
                yield logits
            return
        products = head.products(head_inputs, seeds=seeds)
        while products:
            with own_parameters():
                bias, product = self._head.bias, products.pop(0)
                logits = self._finished(product if bias is None else product.add_(bias))
            yield logits

    def tapped_logits(self, head_inputs: Tensor, tokens: Tensor) -> Tensor:
        return self._through_head(head_inputs, partial(self.head.multiply, tokens=tokens))

    def adding_to_inputs(self, origin: Tensor) -> RemovableHandle:
        embeddings: nn.Module = self.network.get_input_embeddings()
        return embeddings.register_forward_hook(lambda _m, _i, output: output + origin)

    def write(self, starts: Tensor, length: int, choose: Callable[[int, Tensor], Tensor]) -> Tensor:
        """The [rows, tokens] of `starts`, carried on to `length` or until `choose` gives none.

        It gets each next place with its [rows, vocabulary] logits, and gives a token a row.
        """
        self._check_tokens(starts)
        written = list(starts.to(self.device).T)

        def force(_tokens: Tensor, logits: Tensor) -> Tensor:
            if not len(chosen := choose(len(written), logits)):
                raise Reached
            self._check_tokens(chosen)
            written.append(chosen)
            return logits.fill_(-torch.inf).scatter_(1, chosen[:, None], 0)

        # The model's own would add penalties, and stop a row at its end of text.
        self.network.generation_config = GenerationConfig(max_length=length, pad_token_id=0)
        tokens = torch.stack(written, 1)
        with ExitStack() as stack, suppress(Reached):
            stack.enter_context(replaced(self._head, through(self._head, self.head.multiply)))
            if self.kv_cache:
                stack.enter_context(casting_kv(self.layers, self.kv_cache))
            mask = torch.ones_like(tokens)
            self.network.generate(tokens, attention_mask=mask, logits_processor=[force])
        return torch.stack(written, 1).cpu()

    def _check_tokens(self, tokens: Tensor) -> None:
        if (highest := int(tokens.max())) >= (rows := embedding_rows(self.network)):
            raise InputError(
                f"a prompt has token {highest:,}, and the embedding of {self.inventory.model} has "
                f"only {rows:,} rows: take that token out of the prompt or the chat template"
            )

    def _through_head(self, head_inputs: Tensor, multiply: Multiply) -> Tensor:
        """The logits, with `multiply` for the head's product."""
        return self._finished(through(self._head, multiply)(head_inputs[None]).squeeze(0))

    def _finished(self, products: Tensor) -> Tensor:
        """Models scale, cap or shift their logits in their own ways, so the network's own code
        finishes them, in a pass that skips every layer."""
        skipping = self._skipping(len(self.layers), self._after_layers)
        hollow = self.wired(tap=None, hollow=True)
        with replaced(self._head, lambda _: products[None]), hollow, skipping:
            finished: Tensor = self._forward(self._probe).logits
        return finished.squeeze(0)  # an index would fill and copy as much again in a backward pass

    def _up_to_head(self, batch: Batch, use_cache: bool) -> Tensor:
        reached: list[Tensor] = []

        def stop(hidden: Tensor) -> None:
            reached.append(hidden[batch.scored.to(self.device)])
            raise Reached

        with replaced(self._head, stop):
            try:
                self._forward(batch, use_cache)
            except Reached:
                if reached:
                    return reached[0]
                raise
        raise InputError(f"cannot emulate {self.inventory.model}: it bypasses its own head")

    def _forward(self, batch: Batch, use_cache: bool = False) -> Any:
        tokens = batch.tokens.to(self.device)
        options = {"use_cache": use_cache} if self.inventory.task == "causal" else {}
        return self.network(input_ids=tokens, attention_mask=torch.ones_like(tokens), **options)

    def _probe_kv_cache(self) -> bool:
        """Whether the model writes to a cache where we see it, and computes the same with one."""
        written: list[Tensor] = []

        def record(states: Tensor, *_: object) -> Tensor:
            written.append(states)
            return states

        plain = self.run(self._probe, self.stages)
        with suppress(Exception):  # whatever a model raises whose cache needs a GPU's kernels
            cached = self.run(self._probe, self.stages, None, record)
            if written and (cached - plain).norm() <= _SAME_WITHIN * plain.norm():
                self.cuts = self._sound_cuts(self.cuts, record)
                return True
        return False


def _product(
    head: Matrix, seeds: Sequence[Tensor] | None, inputs: Tensor, bias: Tensor | None
) -> Tensor:
    (outputs,) = head.products([inputs.flatten(0, -2)], seeds=seeds)
    outputs = outputs.view(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs.add_(bias)
