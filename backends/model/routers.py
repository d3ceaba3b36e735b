"""Routers' matrices. No config names them, but some toolchains cast them all the same."""

from typing import Any

from torch import nn

from mpconsole.backends.model.inventory import find_layers, layer_of
from mpconsole.backends.model.linears import AtProduct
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
        if matrix.setting.cast is None:
            return own(*args, **kwargs)
        with AtProduct(module, matrix.multiply):
            return own(*args, **kwargs)

    module.forward = forward
