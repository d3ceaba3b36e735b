"""How far equally good checkpoints lie apart: GPTQ on SmolLM2-135M, calibrated with several seeds.

    python tests/benchmarks/quantiser_seeds.py TEXTS [--seeds 5] > tests/cases/gptq-seeds.json

It prints each seed's KL and TOP1 on 64 windows, which set the tolerances of `--against`. TEXTS is a
folder with the four books named below. A seed takes about a minute on one core.
"""

import argparse
import copy
import json
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALIBRATION = ("origin-of-species.txt", "tale-of-two-cities.txt")
MEASURED = ("frankenstein.txt", "sherlock-holmes.txt")
TOKENS, GROUP = 128, 64


def windows(tokenizer, paths, count, seed):
    parts = []
    for path in paths:
        ids = tokenizer(path.read_text()[:300_000])["input_ids"]
        parts.append(torch.tensor(ids[: len(ids) // TOKENS * TOKENS]).view(-1, TOKENS))
    rows = torch.cat(parts)
    return rows[random.Random(seed).sample(range(len(rows)), count)]


def gptq(weight, hessian):
    """To symmetric int4, in groups."""
    rows = weight.clone().T.contiguous()
    damped = hessian + 0.01 * hessian.diag().mean() * torch.eye(len(hessian))
    upper = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True)
    for start in range(0, len(rows), GROUP):
        stop = start + GROUP
        group, errors = rows[start:stop], torch.empty(GROUP, rows.shape[1])
        scale = group.abs().amax(0).clamp(min=1e-8) / 7.5
        for place, row in enumerate(range(start, stop)):
            rounded = (group[place] / scale).round().clamp(-8, 7) * scale
            errors[place] = (group[place] - rounded) / upper[row, row]
            group[place] = rounded
            group[place + 1 :].addr_(upper[row, row + 1 : stop], errors[place], alpha=-1)
        rows[stop:] -= upper[start:stop, stop:].T @ errors
    return rows.T


def quantised(model, calibration):
    result = copy.deepcopy(model)
    twins = dict(zip(model.model.layers.modules(), result.model.layers.modules(), strict=True))

    def quantise(module, inputs):
        flat = inputs[0].flatten(0, 1)
        twins[module].weight.copy_(gptq(module.weight, flat.T @ flat))

    linears = [module for module in twins if isinstance(module, torch.nn.Linear)]
    hooks = [module.register_forward_pre_hook(quantise) for module in linears]
    model.model(calibration)
    for hook in hooks:
        hook.remove()
    return result


def head_inputs(model, text):
    scored = slice(TOKENS // 2 - 1, -1)
    return torch.cat([model.model(rows).last_hidden_state[:, scored] for rows in text.split(16)])


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    asked = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()
    text = windows(tokenizer, [asked.texts / name for name in MEASURED], 64, 0)
    reference, tables = head_inputs(model, text), []
    for seed in range(asked.seeds):
        calibration = windows(tokenizer, [asked.texts / name for name in CALIBRATION], 32, seed)
        table = {"kl": [], "top1": []}
        for pair in zip(reference, head_inputs(quantised(model, calibration), text), strict=True):
            original, ours = (model.lm_head(each).log_softmax(-1) for each in pair)
            table["kl"].append(round((original.exp() * (original - ours)).sum(-1).mean().item(), 5))
            table["top1"].append(
                100 * (original.argmax(-1) == ours.argmax(-1)).float().mean().item()
            )
        tables.append(table)
    print(json.dumps(tables))


if __name__ == "__main__":
    main()
