"""How much memory a language model's own code takes, by the length of a window.

The network runs without weights on three short windows, and every tensor that it makes is counted.
The sums lie on a parabola, whose terms are the bytes for each token and for each pair of tokens.
No layer holds all that it makes at once, so they are upper bounds, for a backward pass too.
"""

from collections import Counter
from collections.abc import Hashable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mpconsole.backends.model.attention import FusedAttention
from mpconsole.backends.model.inventory import find_layers
from mpconsole.backends.model.model import Reached, replaced
from mpconsole.backends.model.tracing import Products, hollow_copy
from mpconsole.core.precision.inventory import Footprint

_STEP = 64  # between the lengths. Delta rules pad a window to a multiple of it
_CHUNKS = 8  # that a scan cuts each of them into
_LOCAL = ("sliding_window", "attention_chunk_size")
_EAGER_SCORES = 8  # the most tensors of scores that an attention is known to make
_OUTSIDE = None  # the place of all that is in no layer, such as masks

Place = tuple[int | None, bool]  # a layer, and whether it is within a chunked scan


def footprint(network: Any) -> Footprint:
    """`network` may be an empty one."""
    config = network.config.get_text_config()
    for skips in (True, False):
        with suppress(Exception):  # a model's own code may raise anything, or miss a skipped layer
            return replace(_fitted(network, skips_repeats=skips), joined=_joined(config))
    heads = getattr(config, "num_attention_heads", 0)
    return Footprint(pair=_EAGER_SCORES * torch.float32.itemsize * heads, joined=_joined(config))


def _joined(config: Any) -> int:
    """Layers that share keys take them from the last earlier layer of their kind."""
    if not (sharing := getattr(config, "num_kv_shared_layers", 0)):
        return 1
    kinds = list(config.layer_types)
    lenders = {kind: number for number, kind in enumerate(kinds[:-sharing])}
    return len(kinds) - min(lenders.values(), default=0)


def _fitted(network: Any, *, skips_repeats: bool) -> Footprint:
    longest = getattr(network.config.get_text_config(), "max_position_embeddings", None) or 0
    step = min(_STEP, longest // 3) if longest > 0 else _STEP
    hollow = hollow_copy(network, torch.float32)
    short, middle, long = (_counted(hollow, n * step, skips_repeats) for n in (1, 2, 3))
    tokens: Counter[int | None] = Counter()
    pairs: dict[bool, Counter[int | None]] = {False: Counter(), True: Counter()}
    for place in long.made:
        (layer, is_scan), made = place, [each.made[place] for each in (short, middle, long)]
        curve = max(0, made[2] - 2 * made[1] + made[0]) // 2
        pairs[is_scan][layer] = curve // step**2
        tokens[layer] += max(0, made[1] - made[0] - 3 * curve) // step
    return Footprint(
        token=_of_a_block(tokens),
        widest=long.widest,
        pair=_of_a_block(pairs[False]),
        scan_pair=_of_a_block(pairs[True]) * _CHUNKS,
        chunk=max((scan.chunk_size for scan in _scans(network)), default=1),
    )


def _of_a_block(by_layer: Counter[int | None]) -> int:
    layers = (size for layer, size in by_layer.items() if layer is not _OUTSIDE)
    return by_layer[_OUTSIDE] + max(layers, default=0)


def _counted(hollow: Any, length: int, skips_repeats: bool) -> "_Counting":
    config, counting = hollow.config.get_text_config(), _Counting(length)
    tokens = torch.zeros(1, length, dtype=torch.long)
    mask = torch.ones_like(tokens)
    if any(getattr(config, name, None) for name in _LOCAL):
        mask[0, 0] = 0  # so that it builds the masks that only a long window would need
    with ExitStack() as stack, suppress(Reached):
        stack.enter_context(replaced(hollow.get_output_embeddings(), _stop))
        _watch(hollow, counting, stack, skips_repeats)
        for scan in _scans(hollow):
            scan.chunk_size = length // _CHUNKS
        with torch.no_grad(), Products(hollow), FusedAttention(), counting:
            hollow(input_ids=tokens, attention_mask=mask, use_cache=False)
    return counting


def _watch(hollow: Any, counting: "_Counting", stack: ExitStack, skips_repeats: bool) -> None:
    """Tells `counting` where the pass is. A layer like an earlier one need not run."""
    seen: set[Hashable] = set()
    latest: list[Any] = [None]

    def move(name: str, value: object, *_: object) -> None:
        setattr(counting, name, value)

    def within(module: nn.Module, name: str, inside: object, outside: object) -> None:
        stack.enter_context(module.register_forward_pre_hook(partial(move, name, inside)))
        stack.enter_context(module.register_forward_hook(partial(move, name, outside)))

    def keep(_layer: nn.Module, _inputs: object, output: object) -> None:
        latest[0] = output

    for number, layer in enumerate(find_layers(hollow)[1]):
        shapes = tuple((name, each.shape) for name, each in layer.named_parameters())
        if skips_repeats and shapes in seen:
            stack.enter_context(replaced(layer, lambda *_, **__: latest[0]))
        seen.add(shapes)
        within(layer, "layer", number, _OUTSIDE)
        stack.enter_context(layer.register_forward_hook(keep))
    for scan in _scans(hollow):
        within(scan, "is_in_scan", True, False)


def _scans(network: Any) -> list[Any]:
    return [
        each for each in network.modules() if isinstance(getattr(each, "chunk_size", None), int)
    ]


def _stop(*_: object) -> None:
    raise Reached


class _Counting(TorchDispatchMode):
    def __init__(self, length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._length = length
        self.layer: int | None = _OUTSIDE
        self.is_in_scan = False
        self.made: Counter[Place] = Counter()  # bytes
        self.widest = 0  # as in Footprint

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = _by_storage(args)
        for address, tensor in _by_storage(result).items():
            if address not in given:  # or else it is a view
                self._count(tensor)
        return result

    def _count(self, tensor: Tensor) -> None:
        size = tensor.untyped_storage().nbytes()
        self.made[self.layer, self.is_in_scan] += size
        # Attention with a sink has one more key than there are tokens.
        token_axes = [each for each in tensor.shape if each - self._length in (0, 1)]
        if len(token_axes) == 1:
            self.widest = max(self.widest, size // self._length)


def _by_storage(values: object) -> dict[int, Tensor]:
    tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
    return {tensor.untyped_storage().data_ptr(): tensor for tensor in tensors}
