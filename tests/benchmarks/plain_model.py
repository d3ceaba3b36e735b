"""Exported files, measured by plain transformers in float32.

Only the windows of text and the device's cast come from mpconsole.
"""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from mpconsole.backends.formats import quantize
from mpconsole.backends.model.windows import cut_splits
from mpconsole.core.measure.protocol import Setup

HIGH, LOW = "bfp_bf8", "bfp_bf4"
SCORED = Setup(model="").scored_tokens
BATCH = 8


def load(model):
    transformers.logging.disable_progress_bar()
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return network.requires_grad_(False)


def splits(model, corpus="", **sizes):
    """The windows that a search would use. An empty `corpus` is the default text."""
    setup = Setup(model=model, corpus=str(Path(corpus).absolute()) if corpus else "", **sizes)
    return cut_splits(setup, transformers.AutoTokenizer.from_pretrained(model), "causal")


def matrices(network):
    """The modules whose weights can be lowered, by the weight's name. A tied head cannot."""
    embeddings = network.get_input_embeddings().weight
    return {
        f"{name}.weight": module
        for name, module in network.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module.weight is not embeddings
    }


def matrix_values(checkpoint):
    """By the weight's name. Packed ones are unpacked by the first forward pass."""
    network = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16)
    network(torch.zeros(1, 1, dtype=torch.long))
    return {name: module.weight.detach() for name, module in matrices(network).items()}


def help_topics(folder):
    """Technical text that comes with Python, as a file."""
    (file := folder / "help-topics.txt").write_text("\n\n".join(topics.values()))
    return file


def cast(module, dtype):
    """The module's weight as the device holds it, in blocks along the outputs."""
    if isinstance(module, Conv1D):
        return quantize(module.weight, dtype)
    return quantize(module.weight.T, dtype).T


def load_on_device(model, config):
    """With a tt-xla config applied. Also the share lowered, and whether the cast left it alone."""
    network, rules = load(model), json.loads(Path(config).read_text())
    default = rules.pop("default", "bf16")
    lowered, total, unchanged = 0, 0, True
    for name, module in matrices(network).items():
        dtype = [default, *(dtype for glob, dtype in rules.items() if fnmatchcase(name, glob))][-1]
        values = cast(module, dtype)
        total += values.numel()
        if dtype == LOW:
            lowered += values.numel()
            unchanged &= torch.equal(values, module.weight)
        module.weight.copy_(values)
    head = network.get_output_embeddings()
    if head.weight is network.get_input_embeddings().weight:  # its matmul takes the default too
        head.weight = torch.nn.Parameter(cast(head, default), requires_grad=False)
    return network, lowered / total, unchanged


def predictions(network, tokens):
    """The argmax at each scored position, from a whole forward pass, as a device test has it."""
    return torch.cat(
        [network(batch).logits[:, -SCORED:].argmax(-1) for batch in tokens.split(BATCH)]
    )


def log_probabilities(network, tokens):
    for batch in tokens.split(BATCH):
        yield network(batch, logits_to_keep=SCORED, use_cache=False).logits.log_softmax(-1)


def window_kl(reference, network, tokens):
    """Nats a scored token for each window, given the unrounded model's `log_probabilities`."""
    pairs = zip(reference, log_probabilities(network, tokens), strict=True)
    return torch.cat([(want.exp() * (want - got)).sum(-1).mean(-1) for want, got in pairs])
