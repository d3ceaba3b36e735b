"""Sparse-MLP matmuls that gather the picked rows of B as they multiply: fp16, summed in fp32."""

# Triton reads a kernel's annotations as its argument types, so most arguments can have none.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

from typing import Any

import torch
import triton
import triton.language as tl

from mpconsole.backends.autotune.kernel import Case, Kernel


@triton.jit
def _tile(m, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr):
    """This block's rows and columns. Neighbours go down a band of rows, to share B in L2."""
    band_blocks = GROUP_M * tl.cdiv(n, BLOCK_N)
    band_start = tl.program_id(0) // band_blocks * GROUP_M
    band_height = tl.minimum(tl.cdiv(m, BLOCK_M) - band_start, GROUP_M)
    within = tl.program_id(0) % band_blocks
    rows = (band_start + within % band_height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = within // band_height * BLOCK_N + tl.arange(0, BLOCK_N)
    return rows, columns


@triton.jit
def matmul_gather_kernel_col(
    a,
    b,
    bias,
    index,
    out,
    m,
    n,
    k,
    a_stride,
    b_stride,
    out_stride,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    GROUP_SIZE_M: tl.constexpr,
):
    """out[m, n] = relu(a[m, k] @ b[index].T + bias[index]), for n picked rows."""
    rows, columns = _tile(m, n, BLOCK_SIZE_M, BLOCK_SIZE_N, GROUP_SIZE_M)
    picked = tl.load(index + columns, mask=columns < n, other=0).to(tl.int64)
    depth = tl.arange(0, BLOCK_SIZE_K)
    a_tile = a + rows[:, None].to(tl.int64) * a_stride + depth[None, :]
    b_tile = b + picked[None, :] * b_stride + depth[:, None]
    total = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), tl.float32)
    for done in range(0, k, BLOCK_SIZE_K):
        left = depth < k - done
        a_part = tl.load(a_tile, mask=(rows[:, None] < m) & left[None, :], other=0.0)
        b_part = tl.load(b_tile, mask=left[:, None], other=0.0)
        total = tl.dot(a_part, b_part, total)
        a_tile += BLOCK_SIZE_K
        b_tile += BLOCK_SIZE_K
    total = tl.maximum(total + tl.load(bias + picked)[None, :].to(tl.float32), 0.0)
    target = out + rows[:, None].to(tl.int64) * out_stride + columns[None, :]
    tl.store(target, total.to(tl.float16), mask=(rows[:, None] < m) & (columns[None, :] < n))


@triton.jit
def matmul_gather_kernel_row(
    a,
    b,
    bias,
    index,
    out,
    m,
    n,
    k,
    a_stride,
    b_stride,
    out_stride,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    GROUP_SIZE_M: tl.constexpr,
):
    """out[m, n] = a[m, k] @ b[index] + bias, for k picked rows."""
    rows, columns = _tile(m, n, BLOCK_SIZE_M, BLOCK_SIZE_N, GROUP_SIZE_M)
    depth = tl.arange(0, BLOCK_SIZE_K)
    a_tile = a + rows[:, None].to(tl.int64) * a_stride + depth[None, :]
    total = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), tl.float32)
    for done in range(0, k, BLOCK_SIZE_K):
        left = depth < k - done
        picked = tl.load(index + done + depth, mask=left, other=0).to(tl.int64)
        b_tile = b + picked[:, None] * b_stride + columns[None, :]
        a_part = tl.load(a_tile, mask=(rows[:, None] < m) & left[None, :], other=0.0)
        b_part = tl.load(b_tile, mask=left[:, None] & (columns[None, :] < n), other=0.0)
        total = tl.dot(a_part, b_part, total)
        a_tile += BLOCK_SIZE_K
    total += tl.load(bias + columns, mask=columns < n, other=0.0)[None, :].to(tl.float32)
    target = out + rows[:, None].to(tl.int64) * out_stride + columns[None, :]
    tl.store(target, total.to(tl.float16), mask=(rows[:, None] < m) & (columns[None, :] < n))


def _col_case(shape: dict[str, Any], device: str) -> Case:
    batch, width, hidden = shape["batch"], shape["in_features"], shape["hidden"]
    a, b = _random(device, batch, width), _random(device, hidden, width, fan_in=width)
    bias, index = _random(device, hidden), _index(device, hidden, shape["index_size"])
    return _case(
        (a, b, bias, index),
        expected=torch.addmm(bias[index].float(), a.float(), b[index].float().T).relu(),
        dense=lambda: torch.matmul(a, b.T),
        indexed=lambda: torch.matmul(a, b[index].T),
    )


def _row_case(shape: dict[str, Any], device: str) -> Case:
    batch, width, hidden = shape["batch"], shape["in_features"], shape["hidden"]
    picked = shape["index_size"]
    a, b = _random(device, batch, picked), _random(device, hidden, width, fan_in=picked)
    bias, index = _random(device, width), _index(device, hidden, picked)
    whole_a = _random(device, batch, hidden)
    return _case(
        (a, b, bias, index),
        expected=torch.addmm(bias.float(), a.float(), b[index].float()),
        dense=lambda: torch.matmul(whole_a, b),
        indexed=lambda: torch.matmul(a, b[index]),
    )


def _case(inputs: tuple[torch.Tensor, ...], expected: torch.Tensor, **baselines: Any) -> Case:
    a, b, *_ = inputs
    (m, n), k = expected.shape, a.shape[1]
    out = torch.empty((m, n), dtype=torch.float16, device=a.device)

    def blocks(meta: dict[str, Any]) -> tuple[int]:
        return (triton.cdiv(m, meta["BLOCK_SIZE_M"]) * triton.cdiv(n, meta["BLOCK_SIZE_N"]),)

    args = (*inputs, out, m, n, k, a.stride(0), b.stride(0), out.stride(0))
    return Case(args=args, grid=blocks, output=out, expected=expected, baselines=baselines)


def _random(device: str, *sizes: int, fan_in: int = 1) -> torch.Tensor:
    """Scaled so that products stay near 1, where one tolerance serves every shape."""
    return torch.empty(sizes, dtype=torch.float16, device=device).normal_(std=fan_in**-0.5)


def _index(device: str, hidden: int, picked: int) -> torch.Tensor:
    return torch.randperm(hidden)[:picked].sort().values.to(device, torch.int32)


COL = Kernel(matmul_gather_kernel_col, _col_case)
ROW = Kernel(matmul_gather_kernel_row, _row_case)
