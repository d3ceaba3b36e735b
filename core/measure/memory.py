"""What the emulator needs for a model, and how it spends the memory that it is allowed.

All of it follows from the inventory's shapes, so it is known before any weights are downloaded.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable

import msgspec

from mpconsole.core.errors import InputError
from mpconsole.core.measure.protocol import WINDOWS_FACTOR, Effort, Setup
from mpconsole.core.precision.inventory import ROUTER, Inventory, Weight
from mpconsole.core.quantities import byte_size

BATCH_TOKENS = 1024
SCORING_TOKENS = 256  # in a batch, as a backward pass holds a block's activations
IMAGE_TOKENS = 128  # what an image counts as
LOGIT_ROWS = 128  # tokens whose logits are worked on at once
COMPARED_LANES = 3  # configs whose logits are held at once, beside the reference's
SLICE_ELEMENTS = 1 << 24  # of a matrix that is not held
CURVATURE_SLAB = 2048  # outputs that are rounded together; those of a vocabulary would not fit

_FLOAT = 4
_WINDOW_TOKEN = 9  # bytes: its id, and whether it is scored
_LIBRARIES = 750_000_000  # with the run's other processes
_KEPT_SHARE = 0.2  # of a resident model's weights, for outputs that a later trial may start from
_KEPT_AT_LEAST = 64 << 20
_KEPT_ON_DISK = 7  # such outputs, of a model that is not resident
_KEPT_WHOLE = 8 << 30  # of a sweep's activations; of more, it keeps a part
_TOKENS_AN_INPUT, _MOST_TOKENS = 32, 1 << 19  # of a rounding's text, for the widest matrix
_LARGEST_FACTOR = 8
_SHORT = 128  # tokens in a window whose length costs no memory to speak of
# So much lets a small model's sweep take one block, and so compute no layer twice.
_SPARE_TO_SCORE, _SPARE_TO_ROUND = 2 << 30, 4 << 30


class Budget(msgspec.Struct, frozen=True):
    """In bytes."""

    resident: bool  # whether every matrix stays in memory
    weights: int  # for the matrices of one block
    spare: int  # for gradients, what is learnt from them, and logits
    outputs: int = 0  # for what passes between blocks; the rest of that goes to disk
    batch_factor: int = 1
    kept_chunks: int = WINDOWS_FACTOR  # of windows, whose outputs a later trial may start from
    idle: int = 0  # allowed, but of use only to `sample`, which keeps as many matrices as fit there

    @property
    def total(self) -> int:
        return self.weights + self.spare + self.outputs


def sizes(setup: Setup) -> Hashable:
    """All of a setup that a budget depends on."""
    return setup.memory, setup.windows, setup.window_tokens, setup.scored_tokens, setup.protocol


def budget(inventory: Inventory, setup: Setup, memory: int, *, rounds: bool = False) -> Budget:
    """Raises InputError if `memory` is too little."""
    check_memory(inventory, setup, memory, rounds=rounds)
    free = memory - _fixed(inventory, setup)
    least = _least_spare(inventory, setup, rounds)
    whole, block = _FLOAT * _held_elements(inventory), _FLOAT * largest_block(inventory)
    kept = max(_KEPT_AT_LEAST, int(_KEPT_SHARE * whole))
    cached = _kv_cache_bytes(inventory, setup)  # of all layers, as they may run as one block
    if whole + kept + max(least, cached) <= free:
        useful = max(_SPARE_TO_ROUND if rounds else _SPARE_TO_SCORE, whole)
        spare = min(free - whole - kept, max(cached, least + useful))
        chunks = min(WINDOWS_FACTOR, (free - whole - spare) // kept)
        return Budget(True, whole, spare, chunks * kept, kept_chunks=chunks)
    if block + least <= free:
        heads = 2 * _FLOAT * _head_elements(inventory)
        weights = heads if block < heads <= (free - least) // 2 else block
        spare = min(free - weights, least + 2 * max(block, heads))
        return Budget(False, weights, spare, idle=free - weights - spare)
    # Experts are read for each batch, so what room there is goes to larger batches.
    dense = _FLOAT * largest_block(inventory, experts=False)
    weights = min(dense, (free - least) // 2)
    each = _batch_bytes(inventory, setup) + _graph(inventory, setup, rounds)
    factor = min(_LARGEST_FACTOR, 1 + (free - least - weights) // (2 * each))
    spare = free - weights - (factor - 1) * _batch_bytes(inventory, setup)
    return Budget(False, weights, spare, batch_factor=factor)


def least_memory(inventory: Inventory, setup: Setup, *, rounds: bool = False) -> int:
    """With no matrix held at all."""
    return _fixed(inventory, setup) + _least_spare(inventory, setup, rounds)


def peak_memory(inventory: Inventory, setup: Setup, spent: Budget, *, rounds: bool) -> int:
    larger_batches = (spent.batch_factor - 1) * _batch_bytes(inventory, setup)
    return _fixed(inventory, setup) + spent.total + larger_batches


def check_memory(inventory: Inventory, setup: Setup, memory: int, *, rounds: bool) -> None:
    if (least := least_memory(inventory, setup, rounds=rounds)) > memory:
        fix = "raise --memory" if setup.memory else "free some, or use a larger machine"
        short = msgspec.structs.replace(setup, window_tokens=_SHORT, scored_tokens=_SHORT // 2)
        if setup.window_tokens > _SHORT and least_memory(inventory, short, rounds=rounds) <= memory:
            fix = f"use windows shorter than {setup.window_tokens:,} tokens, or {fix}"
        raise InputError(
            f"{inventory.name} needs at least {byte_size(_rounded_up(least))} of memory to "
            f"{'round' if rounds else 'emulate'}, and has {byte_size(memory)}: {fix}"
        )


def _rounded_up(size: int) -> int:
    """To the digits that a message shows, so that what it asks for is enough."""
    step = 10**6 if size < 10**9 else 10**8 if size < 10**11 else 10**9
    return math.ceil(size / step) * step


def largest_block(inventory: Inventory, *, experts: bool = True) -> int:
    """In elements, with the matrices outside the layers, but for the head."""
    sizes: Counter[int | None] = Counter()
    for weight in inventory.weights:
        if weight.role != "head" and (experts or not weight.expert):
            sizes[weight.layer] += weight.elements
    outside = sizes.pop(None, 0)
    routers = (other.elements for other in inventory.unlowerable if other.reason == ROUTER)
    return outside + max(sizes.values(), default=0) + 2 * max(routers, default=0)


def graph_bytes(inventory: Inventory, weights: Iterable[Weight], tokens: int) -> int:
    """What a backward pass keeps of so many tokens: about twice each matmul's two sides."""
    sides = (sum(w.sides) * calls(inventory, w) for w in weights if w.role != "head")
    return int(2 * _FLOAT * tokens * sum(sides))


def layers_graph_bytes(
    inventory: Inventory, weights: Iterable[Weight], layers: int, tokens: int, length: int
) -> int:
    """What a backward pass keeps of so many layers, in windows of `length` tokens."""
    own = max(graph_bytes(inventory, weights, tokens), layers * tokens * inventory.footprint.token)
    return own + layers * _pair_bytes(inventory, tokens, length)


def curvature_bytes(weight: Weight) -> int:
    return int(_FLOAT * curvature_elements(weight))


def curvature_elements(weight: Weight) -> float:
    """Of one expert. Only half of each sum of outer products is kept, and its diagonal."""
    inputs, outputs = weight.sides
    return 0.55 * (inputs**2 + outputs * min(outputs, CURVATURE_SLAB))


def rounding_bytes(weights: Iterable[Weight], slabs_at_once: int = 1) -> int:
    """What rounding the most demanding of them takes: its factors, and a copy of the matrix."""

    def needed(weight: Weight) -> int:
        inputs, outputs = weight.sides
        slab = min(outputs, CURVATURE_SLAB)
        slabs = min(slabs_at_once, math.ceil(outputs / CURVATURE_SLAB))
        of_inputs = (5 + slabs) * inputs**2  # each slab has a copy of this factor
        factors = _FLOAT * (of_inputs + 6 * slabs * (slab**2 + inputs * slab))
        return curvature_bytes(weight) + factors + 2 * inputs * outputs

    return max(map(needed, weights), default=0)


def kept_cuts(inventory: Inventory, spent: Budget, tokens: int) -> int:
    """At how many places between blocks a trial keeps its activations, for the next one."""
    if not spent.resident:
        return _KEPT_ON_DISK
    return max(0, spent.outputs // (spent.kept_chunks * tokens * _width(inventory) * _FLOAT) - 2)


def rounding_tokens(inventory: Inventory, effort: Effort) -> int:
    """How much text a rounding should have: a sum of outer products needs more, the wider it is."""
    if effort == "quick" or inventory.task != "causal":
        return 0
    share = inventory.routed_share
    widths = (w.sides[0] / (share if w.expert else 1) for w in inventory.weights)
    return min(_MOST_TOKENS, int(_TOKENS_AN_INPUT * max(widths)))


def sweep_spacing(inventory: Inventory, tokens: int, blocks: int) -> int:
    """A sweep keeps what reaches every so many blocks, and computes the others again."""
    is_small = tokens * _width(inventory) * _FLOAT * blocks <= _KEPT_WHOLE
    return 1 if is_small else max(1, math.isqrt(blocks))


def scratch_bytes(inventory: Inventory, setup: Setup, spent: Budget, rounds: Effort | None) -> int:
    """Of disk, for activations and for rounded weights."""
    token, length = _width(inventory) * _FLOAT, window_tokens(inventory, setup)
    swept = length * (setup.calibration_windows if rounds else setup.score_windows)
    swept = max(swept, rounding_tokens(inventory, rounds or "quick"))
    spacing = sweep_spacing(inventory, swept, inventory.layers)
    cuts = inventory.layers // spacing + spacing - 1
    kept = length * setup.windows * (spent.kept_chunks * _KEPT_ON_DISK + 4)
    between = max(swept * cuts, kept) * token
    layer = _largest_layer(inventory)
    summed = sum(weight.experts * curvature_bytes(weight) for weight in layer)
    waits = not rounds or summed + _least_spare(inventory, setup, True) > spent.spare
    waiting = waits * graph_bytes(inventory, layer, swept) // 2
    on_disk = (between + waiting) * (bool(rounds) or not spent.resident)
    return max(0, on_disk - spent.outputs) + 2 * inventory.elements * bool(rounds)


def active_elements(inventory: Inventory) -> float:
    """Of the matrices that one token goes through."""
    return sum(w.sides[0] * w.sides[1] * calls(inventory, w) for w in matmuls(inventory))


def matmuls(inventory: Inventory) -> list[Weight]:
    return [*inventory.weights, *filter(None, [inventory.tied_head])]


def calls(inventory: Inventory, weight: Weight) -> float:
    """Of its matrices, by one token."""
    return weight.experts * (inventory.routed_share if weight.expert else 1)


def _fixed(inventory: Inventory, setup: Setup) -> int:
    vocabulary = max((w.sides[1] for w in _heads(inventory)), default=0)
    largest = max(w.sides[0] * w.sides[1] for w in inventory.weights)
    # A slice at two levels, with the change between them.
    reading = 4 * _FLOAT * min(SLICE_ELEMENTS, max(largest, _head_elements(inventory)))
    # Each lane's and the reference's, and two more for the copies that making one takes.
    logits = (COMPARED_LANES + 3) * _FLOAT * LOGIT_ROWS * vocabulary
    windows = _WINDOW_TOKEN * setup.window_tokens * (setup.most_windows + setup.calibration_windows)
    # These follow one another.
    passing = max(
        _batch_bytes(inventory, setup),
        _head_input_bytes(inventory, setup),
        _tt_xla_bytes(inventory, setup, vocabulary),
    )
    return _LIBRARIES + reading + logits + windows + passing


def _least_spare(inventory: Inventory, setup: Setup, rounds: bool) -> int:
    matrices = (weight for weight in inventory.weights if not weight.convolution)
    return _graph(inventory, setup, rounds) + (rounding_bytes(matrices) if rounds else 0)


def _graph(inventory: Inventory, setup: Setup, rounds: bool) -> int:
    length, layers = window_tokens(inventory, setup), inventory.footprint.joined
    tokens = max(BATCH_TOKENS if rounds else SCORING_TOKENS, length)
    return layers * layers_graph_bytes(inventory, _largest_layer(inventory), 1, tokens, length)


def _batch_bytes(inventory: Inventory, setup: Setup) -> int:
    """Of a forward pass, which holds a few of its widest tensors at once."""
    widest = max((max(w.sides) for w in inventory.weights if w.role != "head"), default=0)
    each = max(_FLOAT * widest, _FLOAT * inventory.widest, inventory.footprint.widest)
    length = window_tokens(inventory, setup)
    tokens = max(BATCH_TOKENS, length)
    # The pairs of one window fit in the room of the backward pass, which is idle meanwhile.
    return 5 * tokens * each + _pair_bytes(inventory, tokens - length, length)


def _pair_bytes(inventory: Inventory, tokens: int, length: int) -> int:
    """What one layer makes for the pairs among so many tokens. A scan pads to whole chunks."""
    footprint = inventory.footprint
    scanned = math.ceil(length / footprint.chunk) * footprint.chunk**2
    return tokens * (length**2 * footprint.pair + scanned * footprint.scan_pair) // length


def _head_input_bytes(inventory: Inventory, setup: Setup) -> int:
    """Each lane's and the reference's, with the copies that joining and storing one take."""
    scored = 1 if inventory.task == "image" else setup.scored_tokens
    return (COMPARED_LANES + 3) * _FLOAT * setup.windows * scored * _width(inventory)


def _kv_cache_bytes(inventory: Inventory, setup: Setup) -> int:
    return _FLOAT * inventory.kv_elements * max(BATCH_TOKENS, setup.window_tokens)


def _tt_xla_bytes(inventory: Inventory, setup: Setup, vocabulary: int) -> int:
    """Its reference keeps a whole window's logits and KV cache, in bf16, and masks every pair."""
    if setup.protocol != "tt-xla":
        return 0
    length = setup.window_tokens
    return length * (_FLOAT * vocabulary + 2 * inventory.kv_elements + 2 * _FLOAT * length)


def _largest_layer(inventory: Inventory) -> list[Weight]:
    layers: dict[int | None, list[Weight]] = {}
    for weight in inventory.weights:
        layers.setdefault(weight.layer, []).append(weight)
    return max(layers.values(), key=lambda layer: graph_bytes(inventory, layer, 1))


def _held_elements(inventory: Inventory) -> int:
    """The head counts twice, as it is set and unrounded."""
    return inventory.elements + _head_elements(inventory) * (2 if inventory.tied_head else 1)


def _heads(inventory: Inventory) -> list[Weight]:
    return [weight for weight in matmuls(inventory) if weight.role == "head"]


def _head_elements(inventory: Inventory) -> int:
    return max((weight.elements for weight in _heads(inventory)), default=0)


def _width(inventory: Inventory) -> int:
    return max((weight.sides[0] for weight in _heads(inventory)), default=1)


def window_tokens(inventory: Inventory, setup: Setup) -> int:
    return IMAGE_TOKENS if inventory.task == "image" else setup.window_tokens


def has_room_for_window(inventory: Inventory, setup: Setup, spent: Budget, length: int) -> bool:
    """Whether a forward pass over a window of that length fits where a backward pass would."""
    long = msgspec.structs.replace(setup, window_tokens=length)
    more = _batch_bytes(inventory, long) - _batch_bytes(inventory, setup)
    cached = _kv_cache_bytes(inventory, long) // (1 if spent.resident else inventory.layers or 1)
    return more + _pair_bytes(inventory, length, length) + cached <= spent.spare
