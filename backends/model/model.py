"""A loaded model that can be rounded, tapped, and run whole or in parts."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from mpconsole.backends.formats.products import multiply
from mpconsole.backends.model.inventory import find_layers
from mpconsole.backends.model.kv_cache import Cast, cast_states, casting_kv, narrowed
from mpconsole.backends.model.matrices import Matrix, Multiply, Tap, expert_forward
from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.backends.model.routers import route_router, router_weights
from mpconsole.backends.model.windows import Batch
from mpconsole.core.errors import InputError, unknown
from mpconsole.core.measure.protocol import Setup
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.inventory import Inventory

# What a layer returns: its hidden states, or in some architectures a tuple that starts with them.
LayerOutput = Any

LOGIT_ROWS = 128  # tokens whose logits are held at once
_PROBE_TOKENS = 4
_SAME_WITHIN = 1e-3  # a cache may change the order of float32 sums


class _Reached(BaseException):
    """Ends a forward pass early. Not an Exception, which a model's own code might catch."""


class LoadedModel:
    def __init__(
        self, network: Any, inventory: Inventory, folder: Path, device: torch.device
    ) -> None:
        self.network = network
        self.inventory = inventory
        self.folder = folder  # holds the checkpoint, config and tokenizer
        self.device = device
        self.layers = find_layers(network)[1]
        self.matrices = {
            weight.name: Matrix(weight, network.get_parameter(weight.name), device)
            for weight in inventory.weights
        }
        self.routers = [
            Matrix(weight, network.get_parameter(weight.name), device)
            for weight in router_weights(network, inventory)
        ]
        self.kv_cache: str | None = None  # the format that keys and values are cast to
        self._head = network.get_output_embeddings()
        self._embedding: Tensor | None = self._head.weight if inventory.tied_head else None
        self._head_matrix = self._find_head_matrix()
        # Those that can be lowered, and a tied head.
        self.matmuls = self.matrices | {self._head_matrix.weight.name: self._head_matrix}
        self.restore()
        network.to(device, torch.float32)
        self._route_matmuls()
        tokens = torch.arange(_PROBE_TOKENS)[None] + self._head.out_features // 2
        self._probe = Batch(tokens, torch.ones_like(tokens, dtype=torch.bool))
        self._probe_outputs: dict[int, LayerOutput] = dict.fromkeys(range(len(self.layers)))
        whole = self.head_inputs(self._probe, keep=self._probe_outputs)
        # False where layers pass each other more than their outputs, such as shared keys.
        self.can_resume = self._resumes(whole, self._probe_outputs)
        self.has_kv_cache = inventory.task == "causal" and self._probe_kv_cache(whole)

    def set_precisions(
        self,
        precisions: Mapping[str, Precision],
        setup: Setup,
        rounded: RoundedWeights | None = None,
        routers: Precision | None = None,
    ) -> None:
        """Touches only the matrices that change. Those not named go back to being unrounded."""
        if strangers := precisions.keys() - self.matmuls.keys():
            raise unknown("weight", min(strangers), self.matmuls)
        for name, matrix in self.matmuls.items():
            matrix.set_precision(precisions.get(name), setup, rounded)
        for router in self.routers:
            router.set_precision(routers, setup)
        self.kv_cache = narrowed(setup.kv_cache) if self.has_kv_cache else None

    def restore(self, dtype: torch.dtype = torch.float32) -> None:
        """Undo all rounding."""
        self.kv_cache = None
        for matrix in self.matmuls.values():
            matrix.precision = None
            matrix.restore(dtype)
        for router in self.routers:
            router.precision = None
            router.restore()

    @contextmanager
    def tapping(self, tap: Tap | None, matrices: Iterable[Matrix] | None = None) -> Iterator[None]:
        """Tell `tap` of each matmul of these matrices, or of all."""
        before = {m: m.tap for m in (self.matrices.values() if matrices is None else matrices)}
        for matrix in before:
            matrix.tap = tap
        try:
            yield
        finally:
            for matrix, earlier in before.items():
                matrix.tap = earlier

    def head_inputs(
        self,
        batch: Batch,
        start: int = 0,
        before: LayerOutput = None,
        keep: dict[int, LayerOutput] | None = None,
        cast_kv: Cast | None = None,
    ) -> Tensor:
        """What reaches the head at the scored positions: [scored tokens, width].

        Begins at layer `start`, given `before`, the output of the layer before that one.
        Each layer whose index is a key of `keep` leaves a copy of its output there.
        `cast_kv` stands in for the cast to `kv_cache`.
        """
        if cast_kv is None and self.kv_cache:
            cast_kv = partial(cast_states, name=self.kv_cache)
        reached: list[Tensor] = []

        def stop(hidden: Tensor) -> None:
            reached.append(hidden[batch.scored.to(self.device)])
            raise _Reached

        with ExitStack() as stack:
            stack.enter_context(_replaced(self._head, stop))
            for index in keep or ():
                hook = partial(_keep_output, keep, index)
                stack.enter_context(self.layers[index].register_forward_hook(hook))
            if cast_kv:
                stack.enter_context(casting_kv(self.layers, cast_kv))
            self._run(batch, start, before, use_cache=cast_kv is not None)
        if not reached:
            raise InputError(f"cannot emulate {self.inventory.model}: it bypasses its own head")
        return reached[0]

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
        with _replaced(self._head, lambda _: products[None]), self.tapping(None):
            finished: Tensor = self._run(self._probe, len(self.layers), last).logits[0]
        return finished

    def unrounded_head(self) -> Tensor:
        """[vocabulary, width], for `logits`."""
        return self._head_matrix.original()[0] if self._embedding is None else self._embedding.data

    def _run(self, batch: Batch, start: int, before: LayerOutput, use_cache: bool = False) -> Any:
        tokens = batch.tokens.to(self.device)
        options = {"use_cache": use_cache} if self.inventory.task == "causal" else {}
        before = _copy(before) if start else None  # a layer may write into its input
        with ExitStack() as stack, suppress(_Reached):
            for layer in self.layers[:start]:
                stack.enter_context(_replaced(layer, lambda *_, **__: before))
            return self.network(input_ids=tokens, attention_mask=torch.ones_like(tokens), **options)

    def _resumes(
        self, whole: Tensor, outputs: dict[int, LayerOutput], cast_kv: Cast | None = None
    ) -> bool:
        """Whether the probe's last layer alone gives exactly what its whole pass gave."""
        last = len(self.layers) - 1
        if last < 1:
            return last == 0
        try:
            resumed = self.head_inputs(self._probe, last, outputs[last - 1], None, cast_kv)
        except Exception:  # whatever a layer raises on missing what a skipped one leaves for it
            return False
        return torch.equal(whole, resumed)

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

    def _module_of(self, matrix: Matrix) -> Any:
        return self.network.get_submodule(matrix.weight.name.rpartition(".")[0])

    def _route_matmuls(self) -> None:
        fused: dict[Any, dict[str, Multiply]] = {}
        for name, matrix in self.matrices.items():
            module = self._module_of(matrix)
            if matrix.weight.fused:
                fused.setdefault(module, {})[name.rpartition(".")[2]] = matrix.multiply
            else:
                module.forward = partial(matrix.multiply, bias=module.bias)
        for module, products in fused.items():
            module.forward = expert_forward(module, products)
        for router in self.routers:
            route_router(self._module_of(router), router)


@contextmanager
def _replaced(module: Any, forward: Callable[..., object]) -> Iterator[None]:
    earlier = module.forward
    module.forward = forward
    try:
        yield
    finally:
        module.forward = earlier


def _keep_output(
    outputs: Any, index: int, _module: nn.Module, _inputs: object, output: object
) -> None:
    outputs[index] = _copy(output)


def _copy(output: LayerOutput) -> LayerOutput:
    if isinstance(output, tuple | list):
        return type(output)(map(_copy, output))
    return output.clone() if isinstance(output, Tensor) else output
