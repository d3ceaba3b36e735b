"""Stand-ins for a model, for the libraries that apply a config to one."""

from torch import nn


def modules_of(inventory):
    """A network with nothing but a linear module of each weight's name."""
    network = nn.Module()
    for weight in inventory.weights:
        parent, (*path, leaf) = network, weight.module.split(".")
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        parent.add_module(leaf, nn.Linear(*reversed(weight.shape)))
    return network
