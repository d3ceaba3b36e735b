"""Which matrices multiply the same tensor, found by running a network that has no weights.

Activations are real, so that code which branches on values runs, as it cannot on the meta device.
Each parameter is one zero seen through strides, and no product with one is worked out, so a pass
over the largest model needs no memory to speak of.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mpconsole.backends.model.experts import own_stacks, step_into
from mpconsole.backends.model.kv_cache import casting_kv
from mpconsole.core.precision.inventory import Layout, is_expert

T = TypeVar("T")

_TOKENS = 4
_ANY_SIZE = 64  # pixels, for a network of convolutions

# Where a function takes the input, and the matrix.
_PRODUCTS: dict[Callable[..., Any], tuple[int, int]] = {
    functional.linear: (0, 1),
    torch.addmm: (1, 2),
    torch.matmul: (0, 1),
    Tensor.matmul: (0, 1),
    Tensor.__matmul__: (0, 1),
    torch.bmm: (0, 1),
}
_CASTS = (Tensor.to, Tensor.float, Tensor.type, Tensor.type_as)


@dataclass(frozen=True)
class Trace:
    # The sets of two or more 2-D parameters that multiply one tensor, in the order of their use.
    shared_inputs: tuple[tuple[str, ...], ...]
    used: set[str]  # the modules that were called, and the parameters that were computed with
    stacks: dict[str, Layout]  # of experts, that a module's own code multiplies by
    widest: int  # as in Inventory


def trace(network: Any) -> Trace:
    """Raises whatever the network's own code does."""

    def run(hollow: Any) -> Trace:
        called: set[str] = set()
        stacks: dict[str, Layout] = {}

        def found(path: str, name: str, layout: Layout) -> None:
            stacks[f"{path}.{name}"] = layout

        for path, module in hollow.named_modules():
            module.register_forward_pre_hook(lambda *_, path=path: called.add(path))
            if is_expert(path) and own_stacks(module):
                step_into(module, partial(found, path))
        products = _run(hollow, use_cache=False)
        shared = (tuple(users) for _, users in products.inputs.values() if len(users) > 1)
        widest = max(products.sizes[:-1], default=0) // _TOKENS  # the last is the head's
        is_text = hollow.main_input_name == "input_ids"
        used = called | products.used
        return Trace(tuple(dict.fromkeys(shared)), used, stacks, widest * is_text)

    return _on_hollow_copy(network, run)


def kv_elements(network: Any) -> int:
    """What one token adds to the keys and values of all layers. It may raise anything too."""

    def count(hollow: Any) -> int:
        sizes: list[int] = []

        def record(states: Tensor, *_: object) -> Tensor:
            sizes.append(states.numel())
            return states

        with casting_kv(hollow.modules(), record):
            _run(hollow, use_cache=True)
        return sum(sizes) // _TOKENS

    return _on_hollow_copy(network, count)


def blank_image(config: Any) -> Tensor:
    """A batch of one, of a size that the model accepts."""
    config = getattr(config, "vision_config", config)
    size = getattr(config, "image_size", None) or _ANY_SIZE
    height, width = (size, size) if isinstance(size, int) else size
    return torch.zeros(1, getattr(config, "num_channels", 3), height, width)


def _on_hollow_copy(network: Any, work: Callable[[Any], T]) -> T:
    try:
        # As devices run it: a cast to float32 then makes another tensor here too.
        return work(hollow_copy(network, torch.bfloat16))
    except RuntimeError:  # some networks work only in float32
        return work(hollow_copy(network, torch.float32))


def _run(hollow: Any, use_cache: bool) -> "Products":
    products = Products(hollow)
    with torch.no_grad(), products:
        if hollow.main_input_name == "pixel_values":
            hollow(pixel_values=blank_image(hollow.config).to(hollow.dtype))
        elif hollow.main_input_name != "input_ids":
            raise NotImplementedError(f"it reads {hollow.main_input_name}")
        else:
            is_seq2seq = getattr(hollow.config, "is_encoder_decoder", False)
            tokens = torch.zeros(1, _TOKENS, dtype=torch.long)
            decoder = {"decoder_input_ids": tokens} if is_seq2seq else {}
            hollow(input_ids=tokens, use_cache=use_cache, **decoder)
    return products


def hollow_copy(network: Any, floats: torch.dtype) -> Any:
    def dtype(tensor: Tensor) -> torch.dtype:
        return floats if tensor.is_floating_point() else tensor.dtype

    stand_ins: dict[int, Any] = {
        id(p): nn.Parameter(_zeros(p.shape, dtype(p)), requires_grad=False)
        for p in network.parameters()
    }
    stand_ins |= {id(b): torch.zeros(b.shape, dtype=b.dtype) for b in network.buffers()}
    hollow = copy.deepcopy(network, stand_ins).eval()
    for module in hollow.modules():
        if hasattr(module, "is_transposed"):  # fused experts, which see only their own tokens
            module.forward = lambda hidden_states, *_, **__: torch.zeros_like(hidden_states)
        if isinstance(getattr(module, "chunk_size", None), int):  # a scan pads to whole chunks
            module.chunk_size = _TOKENS
    return hollow


class Products(TorchFunctionMode):
    """Within it, products with a hollow network's matrices are noted, and not worked out."""

    def __init__(self, hollow: nn.Module) -> None:
        super().__init__()
        # By storage, so that a transposed matrix is still known.
        self._names = {_storage(parameter): name for name, parameter in hollow.named_parameters()}
        self._casts: list[Tensor] = []
        self.used: set[str] = set()
        self.sizes: list[int] = []  # of each product
        # Each tensor is kept, or a later one could be given its address.
        self.inputs: dict[tuple[object, ...], tuple[Tensor, dict[str, None]]] = {}

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = self._result(function, args, kwargs or {})
        if isinstance(result, Tensor):
            self.used.update(filter(None, (self._name(a) for a in args if isinstance(a, Tensor))))
        return result

    def _result(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if function is functional.embedding:
            return torch.zeros(*args[0].shape, args[1].shape[1], dtype=args[1].dtype)
        if function in _CASTS and (name := self._name(args[0])):
            dtype = function(args[0].new_zeros(()), *args[1:], **kwargs).dtype
            self._casts.append(cast := _zeros(args[0].shape, dtype))
            self._names[_storage(cast)] = name
            return cast
        if function in _PRODUCTS and len(args) > max(_PRODUCTS[function]):
            operand, matrix = (args[place] for place in _PRODUCTS[function])
            if matrix.ndim > 1 and (name := self._name(matrix)):
                self._note(operand, matrix, name)
                outputs = matrix.shape[-2 if function is functional.linear else -1]
                batch = torch.broadcast_shapes(operand.shape[:-1], (*matrix.shape[:-2], 1))
                self.sizes.append(batch.numel() * outputs)
                return operand.new_zeros(*batch, outputs)
        return function(*args, **kwargs)

    def _name(self, tensor: Tensor) -> str | None:
        return self._names.get(_storage(tensor))

    def _note(self, operand: Tensor, matrix: Tensor, name: str) -> None:
        if matrix.ndim == 2 and operand.numel():
            # A view that only folds the batch is the same input; one changed in place is not.
            key = operand.data_ptr(), operand.numel(), operand.shape[-1], operand._version
            self.inputs.setdefault(key, (operand, {}))[1][name] = None


def _zeros(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
