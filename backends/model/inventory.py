"""Taking a network's inventory: its layers and matrices, whatever its architecture."""

import re
from collections import Counter
from functools import partial
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from mpconsole.backends.model.convolutions import is_matmul
from mpconsole.backends.model.experts import expert_projections
from mpconsole.backends.model.linears import is_plain_product
from mpconsole.backends.model.tracing import Trace, kv_elements, trace
from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import read_json
from mpconsole.core.measure.models import CONFIG, local_folder
from mpconsole.core.measure.outlines import layer_count, with_layers
from mpconsole.core.precision.inventory import (
    NEVER_CALLED,
    NOT_EMULATED,
    Inventory,
    Layout,
    Task,
    Unlowerable,
    Weight,
    is_expert,
    reason_to_keep,
    role_of,
)

_TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_topk")


def find_layers(network: Any) -> tuple[str, list[nn.Module]]:
    """The name and members of the stack of transformer layers. Empty if it has no such list.

    An image model's layers are its largest list: for a ResNet, its stages.
    """
    count = getattr(network.config.get_text_config(), "num_hidden_layers", None)
    is_image = network.main_input_name == "pixel_values"
    stacks = [
        (name, list(module))
        for name, module in network.named_modules()
        if isinstance(module, nn.ModuleList)
        and (is_image or (len(module) == count and not reason_to_keep(name)))
    ]
    return max(stacks, key=lambda stack: sum(map(_elements, stack[1])), default=("", []))


def take_inventory(network: Any, model: str, revision: str, task: Task) -> Inventory:
    """Needs only shapes, so the network may be an empty one."""
    stack, layers = find_layers(network)
    head = _classifier(network) if task == "image" else network.get_output_embeddings()
    # Embeddings come first, so that a tied head is found to be theirs and not the reverse.
    owners = {
        id(module.weight): f"{name}.weight"
        for name, module in reversed(list(network.named_modules()))
        if isinstance(module, nn.Embedding)
    }
    weights, kept, tied_head = [], [], None
    traced, untraced = _traced(network)
    for path, module in network.named_modules():
        for attribute, parameter in module.named_parameters(recurse=False):
            name = f"{path}.{attribute}".removeprefix(".")
            elements = parameter.numel()
            keep = partial(
                Unlowerable,
                name,
                elements,
                linear=attribute == "weight" and isinstance(module, nn.Linear),
            )
            layout = _layout(module, attribute, task) or (traced and traced.stacks.get(name))
            if (owner := owners.setdefault(id(parameter), name)) != name:
                kept.append(keep(0, f"tied to {owner}"))
                if module is head and layout:
                    tied_head = Weight(name, path, tuple(parameter.shape), layout, role="head")
            elif (reason := reason_to_keep(path, task)) or not layout:
                reason = reason or _kind(module, attribute, parameter)
                kept.append(keep(parameter.nbytes, reason))
            elif traced and task != "unknown" and _is_idle(path, name, traced):
                kept.append(keep(parameter.nbytes, NEVER_CALLED))
            else:
                matched = name.removesuffix(".weight")
                role = "head" if module is head else role_of(matched)
                layer = layer_of(name, stack)
                shape = tuple(parameter.shape)
                if isinstance(module, nn.Conv1d):  # it runs as one row of a 2-D one
                    shape = (*shape[:2], 1, shape[2])
                weights.append(Weight(name, matched, shape, layout, layer, role, is_expert(path)))
    if not weights:
        foreign = next((other.name for other in kept if other.reason == NOT_EMULATED), None)
        cause = f": {foreign}, for one, is {NOT_EMULATED}" if foreign else ""
        raise InputError(f"{model} has no matrices whose format can be chosen{cause}")
    # It may have two stacks, as an encoder-decoder does.
    placed = with_layers(weights) if task == "unknown" else tuple(weights)
    dtype = str(network.dtype).removeprefix("torch.")
    architecture = type(network).__name__
    return Inventory(
        model,
        revision,
        task,
        layer_count(placed) if task == "unknown" else len(layers),
        placed,
        tuple(kept),
        architecture,
        dtype,
        tied_head,
        traced.shared_inputs if traced else (),
        untraced,
        _is_text_half(network, model, revision),
        _kv_elements(network) if task == "causal" else 0,
        routed_share=_routed_share(network, weights),
        widest=traced.widest if traced else 0,
        kv_heads=_kv_heads(network),
        embedding=_embedding(network) if task == "causal" else None,
    )


def _embedding(network: Any) -> Weight | None:
    table = network.get_input_embeddings()
    for path, module in network.named_modules():
        if module is table and isinstance(module, nn.Embedding):
            return Weight(f"{path}.weight", path, tuple(module.weight.shape), role="embedding")
    return None


def _classifier(network: Any) -> nn.Module | None:
    linears = [module for module in network.modules() if isinstance(module, nn.Linear)]
    return (
        linears[-1] if linears and linears[-1].out_features == network.config.num_labels else None
    )


def _kv_elements(network: Any) -> int:
    try:
        return kv_elements(network)
    except Exception:  # whatever a model raises whose cache needs a GPU's kernels
        return 0


def _kv_heads(network: Any) -> int:
    heads = network.config.get_text_config().to_dict().get("num_key_value_heads")
    return heads if isinstance(heads, int) else 0


def _routed_share(network: Any, weights: list[Weight]) -> float:
    config = network.config.get_text_config()
    chosen = next(filter(None, (getattr(config, name, None) for name in _TOP_K)), None)
    apart = Counter((w.layer, w.role) for w in weights if w.expert and not w.fused)
    experts = max([*apart.values(), *(weight.experts for weight in weights)])
    return min(chosen / experts, 1.0) if isinstance(chosen, int) else 1.0


def _is_idle(path: str, name: str, traced: Trace) -> bool:
    """An expert in a module of its own is only waiting for a token."""
    waits = is_expert(path) and re.search(r"experts\.\w*\d", path)
    return traced.used.isdisjoint((path, name)) and not waits


def _traced(network: Any) -> tuple[Trace | None, str]:
    """The trace, or else why there is none."""
    try:
        return trace(network), ""
    except Exception as error:  # a model's own code may raise anything
        return None, " ".join(f"{type(error).__name__}: {error}".split())[:120]


def _is_text_half(network: Any, model: str, revision: str) -> bool:
    folder = local_folder(model, revision)
    if folder is None or hasattr(network.config, "text_config"):
        return False
    return "text_config" in read_json(folder / CONFIG)


def _layout(module: Any, attribute: str, task: Task) -> Layout | None:
    if attribute == "weight" and isinstance(module, nn.Conv1d | nn.Conv2d):
        counts = module.groups == 1 if task == "unknown" else task == "image" and is_matmul(module)
        return "out_in" if counts else None
    if attribute == "weight" and isinstance(module, nn.Linear | Conv1D):
        if task != "unknown" and not is_plain_product(module):
            return None
        return "out_in" if isinstance(module, nn.Linear) else "in_out"
    if attribute in expert_projections(module):
        return "in_out" if module.is_transposed else "out_in"
    return None


def _kind(module: nn.Module, attribute: str, parameter: nn.Parameter) -> str:
    if isinstance(module, nn.Embedding):
        return "an embedding"
    if "norm" in type(module).__name__.lower() and not isinstance(module, nn.Linear):
        return "a norm"
    if attribute.endswith("bias"):
        return "a bias"
    return "not a matrix" if parameter.ndim < 2 else NOT_EMULATED


def layer_of(name: str, stack: str) -> int | None:
    if stack and name.startswith(f"{stack}."):
        return int(name.removeprefix(f"{stack}.").partition(".")[0])
    return None


def _elements(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
