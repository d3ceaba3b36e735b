"""Casting what a model writes to its KV cache: keys after RoPE, and values.

The model builds a cache of whatever kind it needs, and we step in where its layers are handed it.
So no architecture needs code of its own.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, Literal

from torch import Tensor, nn

from mpconsole.backends.formats import quantize
from mpconsole.core.precision.formats import number_format

Side = Literal["keys", "values"]
# Of [rows, heads, tokens, head dimension], given with their layer's number.
Cast = Callable[[Tensor, int, Side], Tensor]

_SIDES: dict[str, Side] = {"key_states": "keys", "value_states": "values"}


@dataclass(frozen=True)
class CacheCast:
    """Its `repr` says all that decides its results."""

    name: str  # a format's, or else one that tells `own` from any other
    own: Cast | None = field(default=None, repr=False)  # a checkpoint's, with its stored scales
    spared: tuple[int, ...] = ()  # layers that stay uncast

    def __call__(self, states: Tensor, layer: int, side: Side) -> Tensor:
        if layer in self.spared:
            return states
        return self.own(states, layer, side) if self.own else cast_states(states, self.name)


def narrowed(name: str | None) -> str | None:
    """The format's own name, or None if a cache in it counts as uncast."""
    return number_format(name).name if name and number_format(name).bits < 16 else None


def cast_states(states: Tensor, name: str) -> Tensor:
    """Keys and values arise on the device, so no host casts them."""
    return quantize(states, name, on="device")


@contextmanager
def casting_kv(layers: Iterable[nn.Module], cast: Cast) -> Iterator[None]:
    """Holds for one forward pass with `use_cache`."""
    running = 0

    def update(store: Any, /, *args: Any, **kwargs: Any) -> Any:
        placed = (
            cast(one, running, side) for one, side in zip(args, _SIDES.values(), strict=False)
        )
        named = {name: cast(kwargs[name], running, _SIDES[name]) for name in kwargs.keys() & _SIDES}
        return store(*placed, *args[len(_SIDES) :], **kwargs | named)

    def step_in(number: int, _layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        nonlocal running
        running = number
        for given in chain(args, kwargs.values()):
            if _is_cache(given) and "update" not in vars(given):
                given.update = partial(update, given.update)
                stack.callback(delattr, given, "update")  # a cycle would keep the cache alive

    with ExitStack() as stack:
        for number, layer in enumerate(layers):
            hook = partial(step_in, number)
            stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def _is_cache(value: object) -> bool:
    """Not every hybrid model's cache is a `transformers.Cache`."""
    return hasattr(value, "update") and hasattr(value, "get_seq_length")
