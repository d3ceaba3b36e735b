"""The predictions that a trial is compared with, which are cached across runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from inspect import signature
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from transformers import StaticCache

from mpconsole.backends.model import loading
from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.model.windows import Windows
from mpconsole.backends.serving import progress
from mpconsole.core.files import cache
from mpconsole.core.measure.preflight import software_key
from mpconsole.core.measure.protocol import Setup

Reference = Callable[[Sequence[slice]], Iterator[Tensor]]  # the logits of these runs of tokens

# The unrounded model's predictions are kept as what reaches its head: a hundredth of the logits'
# size, and just as exact.
HEAD_INPUTS = "head_inputs"
_TT_XLA = "bfloat16_logits"


def float32_reference(model: LoadedModel, head_inputs: Tensor) -> Reference:
    return lambda pieces: model.logits([head_inputs[piece] for piece in pieces], unrounded=True)


def tt_xla_reference(
    model: LoadedModel, window: Windows, setup: Setup, *, resident: bool
) -> Reference:
    """As tt-xla's: the bf16 model on a CPU, which prefills and then decodes a token at a time.

    bf16 logits are coarse and often tie, so any other order of work would choose other tokens.
    """

    def compute() -> Tensor:
        config = loading.load_config(setup, model.folder)
        network = loading.load_network(setup, model.folder, config, torch.bfloat16)
        loading.place(network, torch.device("cpu"), read=resident)
        with suppress(Exception):  # whatever a model raises that cannot use a static cache
            if (decoded := _decoded(network, window)) is not None:
                return decoded
        whole: Tensor = network(input_ids=window.tokens, use_cache=False).logits
        return whole[window.scored]

    if (known := recall(_TT_XLA, model, window)) is None:
        remember(_TT_XLA, model, window, known := compute().to(model.device))
    logits = known
    return lambda pieces: (logits[piece].float() for piece in pieces)


def _decoded(network: Any, window: Windows) -> Tensor | None:
    """None if the model ignores the cache, as a recurrent one does: it would lose its context."""
    length, scored = window.tokens.shape[1], int(window.scored.sum())
    past = StaticCache(config=network.config, max_cache_len=length + 1)
    # Later versions of transformers have renamed it.
    keyword = "cache" if "cache" in signature(network.forward).parameters else "past_key_values"
    rows = []
    for positions in torch.arange(length).split([length - scored + 1] + [1] * (scored - 1)):
        tokens = window.tokens[:, positions]
        step = network(tokens, cache_position=positions, use_cache=True, **{keyword: past})
        if not past.get_seq_length():
            return None
        rows.append(step.logits[0, -1])
        progress("reference", len(rows), scored)
    return torch.stack(rows)


def recall(name: str, model: LoadedModel, windows: Windows) -> Tensor | None:
    stored = cache.load("references", _key(name, model, windows), bytes)
    return safetensors.torch.load(stored)[name].to(model.device) if stored else None


def remember(name: str, model: LoadedModel, windows: Windows, tensor: Tensor) -> None:
    stored = safetensors.torch.save({name: tensor.cpu()})
    cache.store("references", _key(name, model, windows), stored)


def _key(name: str, model: LoadedModel, windows: Windows) -> str:
    return cache.digest(name, model.origin, windows.digest, model.device.type, software_key())
