"""Casting what a model writes to its KV cache: keys after RoPE, and values.

The model builds a cache of whatever kind it needs, and we step in where its layers are handed it.
So no architecture needs code of its own.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn

from mpconsole.backends.formats import quantize
from mpconsole.core.precision.formats import number_format

Cast = Callable[[Tensor], Tensor]  # of [rows, heads, tokens, head dimension]

_STATES = {"key_states", "value_states"}


def narrowed(name: str | None) -> str | None:
    """The format's own name, or None if a cache in it counts as uncast."""
    return number_format(name).name if name and number_format(name).bits < 16 else None


def cast_states(states: Tensor, name: str) -> Tensor:
    """Keys and values arise on the device, so no host casts them."""
    return quantize(states, name, on="device")


@contextmanager
def casting_kv(layers: Iterable[nn.Module], cast: Cast) -> Iterator[None]:
    """Holds for one forward pass with `use_cache`."""

    def update(store: Any, /, *args: Any, **kwargs: Any) -> Any:
        states = {name: cast(kwargs[name]) for name in kwargs.keys() & _STATES}
        return store(*map(cast, args[:2]), *args[2:], **kwargs | states)

    def step_in(_layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for given in chain(args, kwargs.values()):
            if _is_cache(given) and "update" not in vars(given):
                given.update = partial(update, given.update)
                stack.callback(delattr, given, "update")  # a cycle would keep the cache alive

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(step_in, with_kwargs=True))
        yield


def _is_cache(value: object) -> bool:
    """Not every hybrid model's cache is a `transformers.Cache`."""
    return hasattr(value, "update") and hasattr(value, "get_seq_length")
