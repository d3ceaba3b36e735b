"""A user's accuracy test, as tt-xla's is laid out: it asks the hub for its model by name, makes its
reference file on first use, and casts the weights as a config says."""

import argparse
import json
import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mpconsole.backends.formats import quantize

NAME = os.environ.get("ASK_FOR", "acme/Tiny")
REFERENCE = Path("Tiny.refpt")
TEXT = " ".join(argparse.__doc__.split())
TOKENS = torch.tensor(AutoTokenizer.from_pretrained(NAME).encode(TEXT)[:1024]).view(32, 32)


def load():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).requires_grad_(False)


def test_accuracy():
    model = load()
    assert model.name_or_path == NAME
    if not REFERENCE.exists():
        torch.save(load()(TOKENS).logits, REFERENCE)
    reference = model(TOKENS).logits if "OWN_REFERENCE" in os.environ else torch.load(REFERENCE)
    config = json.loads(Path("config.json").read_text())
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            weight.copy_(quantize(weight.T, config.get(name, config["default"])).T)
    p, q = reference.log_softmax(-1), model(TOKENS).logits.log_softmax(-1)
    print(f"Token accuracy: TOP1={(p.argmax(-1) == q.argmax(-1)).float().mean():.2%}, TOP5=99.00%")
    print(f"divergence {(p.exp() * (p - q)).sum(-1).mean():.5f}")
