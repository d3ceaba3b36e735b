"""Routers' matrices. No config names them, but some toolchains cast them all the same."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mpconsole.backends.model.inventory import find_layers, layer_of
from mpconsole.backends.model.matrices import Matrix
from mpconsole.core.precision.inventory import Inventory, Weight


def router_weights(network: Any, inventory: Inventory) -> list[Weight]:
    stack, weights = find_layers(network)[0], []
    for name in inventory.router_names:
        path, shape = name.removesuffix(".weight"), tuple(network.get_parameter(name).shape)
        if len(shape) == 2 and not isinstance(network.get_submodule(path), nn.Embedding):
            weights.append(Weight(name, path, shape, layer=layer_of(name, stack)))
    return weights


def route_router(module: Any, matrix: Matrix) -> None:
    """Have `matrix` do the module's product. The rest of its `forward` picks the experts."""
    own = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if matrix.setting.precision is None:
            return own(*args, **kwargs)
        with _Multiplying(module.weight, matrix):
            return own(*args, **kwargs)

    module.forward = forward


class _Multiplying(TorchFunctionMode):
    def __init__(self, parameter: Tensor, matrix: Matrix) -> None:
        self._parameter, self._matrix = parameter, matrix

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is functional.linear and len(args) > 1 and args[1] is self._parameter:
            return self._matrix.multiply(args[0], *args[2:], **kwargs or {})
        return func(*args, **kwargs or {})
