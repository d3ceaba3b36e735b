"""Runs a model that vLLM has loaded, with plain PyTorch in place of its kernels."""

from functools import partial
from types import SimpleNamespace

import torch
from torch.nn import functional
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from mpconsole.backends.formats.grids import packed_grid, tensor_scale
from mpconsole.backends.formats.served import served_inputs


def predictions(model, matmuls, activations, tokens, scored):
    """Log-probabilities. `activations` has the format of each module that quantises its own."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dtype == torch.bfloat16:
            tensor.data = tensor.data.float()
    for module in model.modules():
        if isinstance(module, LinearBase) and module in matmuls:
            apply = partial(_linear, *matmuls[module], activations.get(module))
            module.quant_method = SimpleNamespace(apply=apply)
        elif isinstance(module, VocabParallelEmbedding):
            module.quant_method.apply = partial(_linear, module.weight, None)
        elif isinstance(module, Attention):
            module.forward = partial(_attend, module)
        elif isinstance(module, MoERunner):
            experts = module.routed_experts
            own = matmuls[experts], activations.get(experts)
            module._forward_entry = partial(_mix_experts, module, *own)
    positions = torch.arange(tokens.shape[1])
    states = [
        model(input_ids=row, positions=positions, intermediate_tensors=None) for row in tokens
    ]
    return model.compute_logits(torch.stack(states)[scored]).float().log_softmax(-1)


def _linear(matrix, dtype, module, inputs, bias=None):
    cast = _cast(inputs.float(), dtype, getattr(module, "input_global_scale", None))
    return functional.linear(cast, matrix, bias)


def _cast(inputs, dtype, global_scale):
    if dtype is None:
        return inputs
    rows = inputs.flatten(0, -2)
    if dtype != "nvfp4":
        return served_inputs(rows, dtype, (0, 0)).view(inputs.shape)
    grid = packed_grid(dtype, rows.shape[1], 1 / (global_scale.max().item() * tensor_scale(1)))
    return grid.cast(rows).values(grid.size).view(inputs.shape)


def _attend(layer, *queries_keys_values, **_):
    tokens = len(queries_keys_values[0])
    heads = layer.num_heads, layer.num_kv_heads, layer.num_kv_heads
    split = (
        states.reshape(tokens, count, -1).transpose(0, 1)[None]
        for states, count in zip(queries_keys_values, heads, strict=True)
    )
    attended = functional.scaled_dot_product_attention(
        *split, is_causal=True, scale=layer.impl.scale, enable_gqa=True
    )
    return attended[0].transpose(0, 1).flatten(1)


def _mix_experts(runner, matrices, dtype, states, logits, shared_inputs, *_):
    """For gated experts with SiLU, routed in the usual ways."""
    experts = runner.routed_experts
    if runner.gate is not None:
        logits, _ = runner.gate(states)
    scores = logits.sigmoid() if experts.scoring_func == "sigmoid" else logits.softmax(-1)
    bias = experts.e_score_correction_bias
    chosen = (scores if bias is None else scores + bias).topk(experts.top_k).indices
    shares = torch.zeros_like(scores).scatter(1, chosen, scores.gather(1, chosen))
    if experts.renormalize:
        shares /= shares.sum(-1, keepdim=True)
    shares *= experts.routed_scaling_factor

    def product(inputs, matrix, stack):
        scale = getattr(experts, f"{stack}_input_global_scale", None)
        return _cast(inputs, dtype, scale) @ matrix.T

    mixed = torch.zeros_like(states)
    for share, w13, w2 in zip(shares.T, matrices[::2], matrices[1::2], strict=True):
        gate, up = product(states, w13, "w13").chunk(2, -1)
        mixed += share[:, None] * product(functional.silu(gate) * up, w2, "w2")
    if runner._shared_experts is None:
        return mixed
    return runner._shared_experts._layer(shared_inputs), mixed
