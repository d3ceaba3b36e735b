"""PyTorch's scaled dot-product attention, with the fastest kernel that takes the shape."""

import warnings
from collections.abc import Callable

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from mpconsole.backends.bench.tensors import TORCH_DTYPES, arithmetic_dtype, random_tensor, spread
from mpconsole.backends.bench.timing import time_workload
from mpconsole.backends.bench.workload import Pairs, Place, Workload, is_out_of_memory
from mpconsole.core.bench.problems.attention import Attention

_FUSED = (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)
_MOST_TUNING_RUNS = 5  # of one kernel: there are too few kernels to spend a larger budget on


def build(problem: Attention, place: Place) -> Workload:
    with_kernel = _workloads(problem, place)
    fused = [] if problem.unfused else [kernel for kernel in _FUSED if _runs(with_kernel, kernel)]
    kernels = list(fused)
    if not fused or (not problem.tune_pallas_only and _runs(with_kernel, SDPBackend.MATH)):
        kernels.append(SDPBackend.MATH)
    kernels = kernels[: problem.num_samples]
    if len(kernels) == 1:
        return with_kernel(kernels[0])
    runs = min(_MOST_TUNING_RUNS, problem.num_samples // len(kernels))
    fastest = min(kernels, key=lambda k: min(time_workload(with_kernel(k), place, runs, 1)[0]))
    return with_kernel(fastest)


def _runs(with_kernel: Callable[[SDPBackend], Workload], kernel: SDPBackend) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):  # each refusal comes with several
            with_kernel(kernel).run()
    except RuntimeError as error:
        if is_out_of_memory(error) and kernel != SDPBackend.MATH:
            raise
        return False
    return True


def _workloads(p: Attention, place: Place) -> Callable[[SDPBackend], Workload]:
    """Each key head is a batch item, which its query heads share without a copy. The one fused
    CUDA kernel that takes float32 has no `enable_gqa`."""
    groups, shared, device = p.batch_size * p.kv_heads, p.q_heads // p.kv_heads, place.device
    shapes = (
        (groups, shared, p.q_seq_len, p.qk_head_dim),
        (groups, 1, p.kv_seq_len, p.qk_head_dim),
        (groups, 1, p.kv_seq_len, p.v_head_dim),
        (groups, shared, p.q_seq_len, p.v_head_dim),
    )
    q, k, v, upstream = (random_tensor(s, p.dtype, device, seed) for seed, s in enumerate(shapes))
    inputs = [tensor.requires_grad_(p.mode != "fwd") for tensor in (q, k, v)]
    scale = p.qk_head_dim**-0.5 if p.scale else 1.0
    earlier_keys = p.kv_seq_len - p.q_seq_len
    mask: torch.Tensor | None = None
    if p.causal and earlier_keys and device.type == "cuda":  # FlashAttention takes no other mask
        mask = causal_lower_right(p.q_seq_len, p.kv_seq_len)
    elif p.causal and earlier_keys:  # `is_causal` would align the mask to the first key
        mask = torch.ones(p.q_seq_len, p.kv_seq_len, dtype=torch.bool, device=device)
        mask.tril_(earlier_keys)
    emulated = arithmetic_dtype(p.dtype, device) != TORCH_DTYPES[p.dtype]

    def forward(kernel: SDPBackend) -> torch.Tensor:
        keys, values = (tensor.expand(-1, shared, -1, -1) for tensor in (k, v))
        with sdpa_kernel(kernel):
            return functional.scaled_dot_product_attention(
                q, keys, values, mask, is_causal=p.causal and mask is None, scale=scale
            )

    def compare(result: torch.Tensor) -> Pairs:
        """Some rows of the last head: their output, or the gradient of their queries."""
        rows = torch.tensor(spread(p.q_seq_len), device=device)
        queries = q[-1, -1, rows].detach().double().requires_grad_()
        scores = queries @ k[-1, 0].detach().double().t() * scale
        if p.causal:
            future = torch.arange(p.kv_seq_len, device=device) > rows[:, None] + earlier_keys
            scores = scores.masked_fill(future, -torch.inf)
        expected = scores.softmax(1) @ v[-1, 0].detach().double()
        if p.mode != "fwd":
            (expected,) = torch.autograd.grad(expected, queries, upstream[-1, -1, rows].double())
        return [(result[-1, -1, rows].detach(), expected.detach())]

    def with_kernel(kernel: SDPBackend) -> Workload:
        kept = forward(kernel) if p.mode == "bwd" else None

        def run() -> torch.Tensor:
            output = forward(kernel) if kept is None else kept
            if p.mode == "fwd":
                return output
            return torch.autograd.grad(output, inputs, upstream, retain_graph=kept is not None)[0]

        name = f"scaled_dot_product_attention ({kernel.name.lower()})"
        return Workload(name, run, compare, precision=p.dtype, emulated=emulated)

    return with_kernel
