"""The predictions that a trial is compared with, which are cached across runs."""

import hashlib
from collections.abc import Callable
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

Reference = Callable[[slice], Tensor]  # the logits of these of the scored tokens


def float32_reference(model: LoadedModel, windows: Windows) -> Reference:
    """The unrounded model. Unless the cache has its predictions, this leaves it unrounded.

    They are kept as what reaches its head: a hundredth of the logits' size, and just as exact.
    """

    def compute() -> Tensor:
        model.restore()
        batches = windows.batches()
        pieces = []
        progress("reference", 0, len(batches))
        for done, batch in enumerate(batches, 1):
            pieces.append(model.head_inputs(batch))
            progress("reference", done, len(batches))
        return torch.cat(pieces)

    head_inputs, finish = _cached("head_inputs", model, windows, compute), model.unrounded_logits()
    return lambda tokens: finish(head_inputs[tokens])


def tt_xla_reference(model: LoadedModel, window: Windows, setup: Setup) -> Reference:
    """As tt-xla's: the bf16 model on a CPU, which prefills and then decodes a token at a time.

    bf16 logits are coarse and often tie, so any other order of work would choose other tokens.
    """

    def compute() -> Tensor:
        config = loading.load_config(setup, model.folder)
        network = loading.load_network(setup, model.folder, config, torch.bfloat16)
        with suppress(Exception):  # whatever a model raises that cannot use a static cache
            if (decoded := _decoded(network, window)) is not None:
                return decoded
        whole: Tensor = network(input_ids=window.tokens, use_cache=False).logits
        return whole[window.scored]

    logits = _cached("bfloat16_logits", model, window, compute)
    return lambda tokens: logits[tokens].float()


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


def _cached(
    name: str, model: LoadedModel, windows: Windows, compute: Callable[[], Tensor]
) -> Tensor:
    text = hashlib.sha256(windows.tokens.numpy().tobytes() + windows.scored.numpy().tobytes())
    key = cache.digest(
        name,
        model.inventory.model,
        model.inventory.revision,
        text.hexdigest(),
        list(windows.tokens.shape),
        model.device.type,
        software_key(),
    )
    if stored := cache.load("references", key, bytes):
        return safetensors.torch.load(stored)[name].to(model.device)
    tensor = compute()
    cache.store("references", key, safetensors.torch.save({name: tensor.cpu()}))
    return tensor.to(model.device)
