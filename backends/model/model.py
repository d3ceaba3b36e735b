"""A loaded model that can be rounded, tapped, and run whole or in parts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mpconsole.backends.model.inventory import find_layers
from mpconsole.backends.model.kv_cache import Cast, cast_states, casting_kv, narrowed
from mpconsole.backends.model.matrices import Matrix, Multiply, Tap, expert_forward
from mpconsole.backends.model.rounded import RoundedWeights
from mpconsole.backends.model.routers import route_router, router_weights
from mpconsole.backends.model.windows import Batch, Windows
from mpconsole.core.errors import unknown
from mpconsole.core.measure.protocol import Setup
from mpconsole.core.precision.formats import Precision
from mpconsole.core.precision.inventory import Inventory

# What a layer returns: its hidden states, or in some architectures a tuple that starts with them.
LayerOutput = Any

LOGIT_ROWS = 128  # tokens whose logits are held at once


class LoadedModel(ABC):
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
        self.has_kv_cache = False
        # False where layers pass each other more than their outputs, such as shared keys.
        self.can_resume = False
        self.matmuls = dict(self.matrices)  # those that can be lowered, and a tied head

    @abstractmethod
    def logits(self, head_inputs: Tensor) -> Tensor:
        """[predictions, vocabulary or classes]."""

    @abstractmethod
    def unrounded_logits(self) -> Callable[[Tensor], Tensor]:
        """As `logits`, with the head unrounded whatever its precision is."""

    @abstractmethod
    def adding_to_inputs(self, origin: Tensor) -> RemovableHandle:
        """Adds this before the first matmul, so that a gradient flows though no weight has one."""

    @abstractmethod
    def layer_elements(self, windows: Windows) -> int:
        """Of the largest of the layers' outputs over these windows."""

    @abstractmethod
    def _up_to_head(self, batch: Batch, use_cache: bool) -> Tensor:
        """One pass of the network."""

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
        with ExitStack() as stack:
            for index in keep or ():
                hook = partial(_keep_output, keep, index)
                stack.enter_context(self.layers[index].register_forward_hook(hook))
            if cast_kv:
                stack.enter_context(casting_kv(self.layers, cast_kv))
            stack.enter_context(self._skipping(start, before))
            return self._up_to_head(batch, use_cache=cast_kv is not None)

    @contextmanager
    def _skipping(self, layers: int, before: LayerOutput) -> Iterator[None]:
        before = _copy(before) if layers else None  # a layer may write into its input
        with ExitStack() as stack:
            for layer in self.layers[:layers]:
                stack.enter_context(replaced(layer, lambda *_, **__: before))
            yield

    def _prepare(self, probe: Batch) -> Tensor:
        """Takes over the matmuls, and tries the layers on `probe`. Returns its head's inputs."""
        self.restore()
        self.network.to(self.device, torch.float32)
        self._probe = probe
        self._route_matmuls()
        self._probe_outputs: dict[int, LayerOutput] = dict.fromkeys(range(len(self.layers)))
        whole = self.head_inputs(probe, keep=self._probe_outputs)
        self.can_resume = self._resumes(whole, self._probe_outputs)
        return whole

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

    def _module_of(self, matrix: Matrix) -> Any:
        return self.network.get_submodule(matrix.weight.name.rpartition(".")[0])

    def _route_matmuls(self) -> None:
        fused: dict[Any, dict[str, Multiply]] = {}
        for name, matrix in self.matrices.items():
            module = self._module_of(matrix)
            if matrix.weight.fused:
                fused.setdefault(module, {})[name.rpartition(".")[2]] = matrix.multiply
            elif not matrix.weight.convolution:
                module.forward = partial(matrix.multiply, bias=module.bias)
        for module, products in fused.items():
            module.forward = expert_forward(module, products)
        for router in self.routers:
            route_router(self._module_of(router), router)


@contextmanager
def replaced(module: Any, forward: Callable[..., object]) -> Iterator[None]:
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
