"""The check that the emulator, with nothing lowered, is the model.

A second copy of the network runs its own `forward`, untouched. Its parameters stay on disk, and are
read for each product, so it needs less memory than a trial does.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mpconsole.backends.model import loading
from mpconsole.backends.model.blocks import Lane, Runner
from mpconsole.backends.model.model import Config, LoadedModel
from mpconsole.backends.model.tracing import blank_image
from mpconsole.backends.model.windows import Windows
from mpconsole.core.errors import InputError
from mpconsole.core.files import cache
from mpconsole.core.measure.preflight import software_key
from mpconsole.core.measure.protocol import Setup
from mpconsole.core.precision.inventory import is_expert

_SECTION = "agreements"
_WINDOWS, _TOKENS = 4, 32
_SAME_WITHIN = 2e-3  # of the logits' spread. Both run in float32, but sum in other orders
_RULED_OUT = -1e9  # some models give a token that may never come the lowest logit there is
_SAMPLED = 512  # of a module's outputs, to tell whether two runs part there


def check_agreement(runner: Runner, setup: Setup) -> None:
    """Raises InputError unless a trial's own path gives the logits that the model itself does."""
    model, inventory = runner.model, runner.model.inventory
    source = model.origin, setup.trust_remote_code
    key = cache.digest(source, model.device.type, runner.budget.resident, software_key())
    if cache.load(_SECTION, key, bool):
        return
    windows, network = _example(model, setup), _own_network(model, setup)
    with loading.explained(f"{inventory.model} fails in its own forward pass"):
        expected = _own_logits(network, model, windows)
    if not expected.softmax(-1).isfinite().all():
        raise InputError(
            f"{inventory.model} gives logits that are not finite, with nothing lowered"
        )
    with loading.explained(f"cannot emulate {inventory.model}"):
        (head_inputs,) = runner.forward([Lane(Config(), windows)], "checking the emulator")
        (logits,) = model.logits([head_inputs], unrounded=True)
        errors = _errors(logits, expected).view(len(windows), -1).amax(1)
    # Where a router's scores nearly tie, the order of a sum picks the expert, in that window alone.
    if not (error := errors.median().item()) <= _SAME_WITHIN:
        where = _parting(network, model, windows)
        raise InputError(
            f"cannot emulate {inventory.model}: with nothing lowered, its logits are {error:.1%} "
            f"off those of its own forward pass. The two first part {where}"
        )
    cache.store(_SECTION, key, True)


def _example(model: LoadedModel, setup: Setup) -> Windows:
    generator = torch.Generator().manual_seed(0)
    if model.head is None:
        shape = (_WINDOWS, *blank_image(model.network.config).shape[1:])
        pixels = torch.randn(shape, generator=generator)
        return Windows(pixels, torch.ones(_WINDOWS, 1, dtype=torch.bool))
    length, vocabulary = min(_TOKENS, setup.window_tokens), model.head.outputs
    # Special tokens, which may ask for an image, lie at the ends of a vocabulary.
    tokens = torch.randint(
        vocabulary // 8, vocabulary // 2, (_WINDOWS, length), generator=generator
    )
    return Windows(tokens, (torch.arange(length) >= length // 2).expand_as(tokens))


def _own_network(model: LoadedModel, setup: Setup) -> Any:
    config = loading.load_config(setup, model.folder)
    network = loading.load_network(setup, model.folder, config, torch.float32)
    network.set_experts_implementation("eager")  # the others read a whole stack at once
    loading.place(network, model.device)
    return network


def _own_logits(network: Any, model: LoadedModel, windows: Windows) -> Tensor:
    inputs = windows.tokens.to(model.device)
    if model.inventory.task == "image":
        of_classes: Tensor = network(pixel_values=inputs).logits
        return of_classes
    options = {"use_cache": False} if model.inventory.task == "causal" else {}
    mask = torch.ones_like(inputs)
    logits: Tensor = network(input_ids=inputs, attention_mask=mask, **options).logits
    return logits[windows.scored.to(model.device)].float()


def _errors(logits: Tensor, expected: Tensor) -> Tensor:
    """For each prediction, as a share of its logits' spread."""
    is_possible = expected > _RULED_OUT
    logits = logits.where(is_possible | (logits > _RULED_OUT), 0)
    expected = expected.where(is_possible, 0)
    spreads = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
    errors: Tensor = (logits - expected).norm(dim=-1) / spreads.clamp(min=torch.finfo().tiny)
    return errors.nan_to_num(nan=torch.inf)


def _parting(network: Any, model: LoadedModel, windows: Windows) -> str:
    """Says where, by the first module whose outputs differ."""
    with _sampling(network) as expected:
        _own_logits(network, model, windows)
    with _sampling(model.network) as ours:
        model.run(windows, model.stages)
    for path, own in expected.items():
        if path in ours and not _are_alike(ours[path], own):
            return f"at {path}, a {type(network.get_submodule(path)).__name__}"
    place = f"in or after {model.head.weight.module}, or " if model.head else ""
    return f"{place}when its layers run one at a time"


def _are_alike(ours: Tensor, own: Tensor) -> bool:
    return ours.shape == own.shape and bool((ours - own).norm() <= _SAME_WITHIN / 10 * own.norm())


@contextmanager
def _sampling(network: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Some outputs of each module that is called once, in the order in which they return."""
    samples: dict[str, Tensor] = {}
    calls: Counter[str] = Counter()

    def keep(path: str, _module: nn.Module, _inputs: object, output: object) -> None:
        calls[path] += 1
        first = next((each for each in tree_leaves(output) if isinstance(each, Tensor)), None)
        if calls[path] > 1 or first is None:
            samples.pop(path, None)
        else:
            step = first.numel() // _SAMPLED | 1  # odd, so that it meets many columns
            samples[path] = first.flatten()[::step].float().nan_to_num(0, 0, 0)

    with ExitStack() as stack:
        for path, module in network.named_modules():
            if not is_expert(path.rpartition(".")[0]):  # each takes its tokens in its own order
                stack.enter_context(module.register_forward_hook(partial(keep, path)))
        yield samples
