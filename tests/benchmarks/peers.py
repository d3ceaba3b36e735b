"""One peer's rounding of every block weight, at its own defaults, under the peer's own Python.

    python peers.py METHOD FORMAT MODEL TOKENS.pt MATRICES.pt

It works in float32, since few CPUs are quick in bfloat16, and saves the values that the matrices
end with. `gptq` is written here, for a Llama on bfp4.
"""

import sys
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH = 8
BLOCK, LARGEST_CODE = 16, 7
DAMPING = 0.01


def group_size(name):
    return int(name.partition("_g")[2] or 128)


def llm_compressor(network, name, tokenizer, tokens):
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    scheme = preset_name_to_scheme("NVFP4A16" if name == "nvfp4" else "W4A16", ["Linear"])
    if name != "nvfp4":
        scheme.weights.group_size = group_size(name)
    text = {"input_ids": tokens.tolist(), "attention_mask": torch.ones_like(tokens).tolist()}
    oneshot(
        model=network,
        processor=tokenizer,
        dataset=Dataset.from_dict(text),
        recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
        num_calibration_samples=len(tokens),
        max_seq_length=tokens.shape[1],
        batch_size=BATCH,
    )
    return network


def auto_round(network, name, tokenizer, tokens, **recipe):
    from auto_round import AutoRound

    if name == "nvfp4":
        scheme = {"scheme": "NVFP4", "act_bits": 16}
    else:
        scheme = {"scheme": "W4A16", "group_size": group_size(name)}
    sizes = {"nsamples": len(tokens), "seqlen": tokens.shape[1]}
    dataset = [{"input_ids": row[None]} for row in tokens]
    rounder = AutoRound(network, tokenizer, dataset=dataset, amp=False, **sizes, **scheme, **recipe)
    return rounder.quantize()[0]


def gptq(network, _name, _tokenizer, tokens):
    """As Tenstorrent describes its recipe: the inputs' Hessian, 1 % damping, three exponents."""
    model = network.requires_grad_(False).model
    hidden = [model.embed_tokens(batch) for batch in tokens.split(BATCH)]
    rope = model.rotary_emb(hidden[0], torch.arange(tokens.shape[1])[None])
    for layer in model.layers:
        linears = [module for module in layer.modules() if isinstance(module, torch.nn.Linear)]
        hessians = dict.fromkeys(linears, 0)

        def add(module, inputs, hessians=hessians):
            rows = inputs[0].flatten(0, 1).float()
            hessians[module] += rows.T @ rows

        hooks = [module.register_forward_pre_hook(add) for module in linears]
        for batch in hidden:
            layer(batch, position_embeddings=rope)
        for module, hook in zip(linears, hooks, strict=True):
            hook.remove()
            module.weight.copy_(by_columns(module.weight.float(), hessians[module]))
        hidden = [layer(batch, position_embeddings=rope) for batch in hidden]
    return network


def by_columns(weight, hessian):
    order = hessian.diagonal().argsort(descending=True)
    hessian = hessian[order][:, order] + DAMPING * hessian.diagonal().mean() * torch.eye(len(order))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian))
    factor, columns = torch.linalg.cholesky(inverse, upper=True), weight.T[order]
    for at, column in enumerate(columns):
        blocks = column.view(-1, BLOCK)
        usual = (blocks.abs().amax(1, keepdim=True).clamp(min=1e-30).log2().floor() - 2).exp2()
        scales = usual * torch.tensor([0.5, 1, 2])[:, None, None]
        tried = (blocks / scales).round().clamp(-LARGEST_CODE, LARGEST_CODE) * scales
        best = (tried - blocks).square().sum(2, keepdim=True).argmin(0, keepdim=True)
        chosen = tried.take_along_dim(best, 0).flatten()
        columns[at + 1 :].addr_(factor[at, at + 1 :], (chosen - column) / factor[at, at])
        column.copy_(chosen)
    return columns[order.argsort()].T


METHODS = {
    "llm-compressor": llm_compressor,
    "auto-round": auto_round,
    "auto-round-light": partial(auto_round, iters=50, lr=5e-3),  # as its command of that name
    "gptq": gptq,
}

if __name__ == "__main__":
    peer, name, model, tokens, output = sys.argv[1:]
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    sys.stdout = sys.stderr  # ours is for one JSON document, or none
    rounded = METHODS[peer](loaded, name, AutoTokenizer.from_pretrained(model), torch.load(tokens))
    weights = {f"{n}.weight": m.weight for n, m in rounded.named_modules() if n.endswith("proj")}
    torch.save({key: weight.detach().clone() for key, weight in weights.items()}, output)
