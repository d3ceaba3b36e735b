"""Tensors in the sweep's dtypes. float4 is held as uint8, two E2M1 codes a byte, low half first."""

import math
from collections.abc import Sequence
from functools import cache

import torch

TORCH_DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float8": torch.float8_e4m3fn,
    "float4": torch.uint8,
    "int32": torch.int32,
}
NARROW_LIMITS = {"float8": 448.0, "float4": 6.0}

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_CHUNK = 1 << 22
_SAMPLES = 8


def use_float8_of(architecture: str) -> None:
    """MI300's E4M3 has no negative zero and another bias, and its kernels take no other."""
    own = torch.float8_e4m3fnuz if architecture.startswith("gfx94") else torch.float8_e4m3fn
    TORCH_DTYPES["float8"], NARROW_LIMITS["float8"] = own, torch.finfo(own).max


def random_tensor(
    shape: Sequence[int], dtype: str, device: torch.device, seed: int = 0
) -> torch.Tensor:
    """Normal values, the same for the same seed. Drawn in chunks, to need no second copy."""
    per_byte = 2 if dtype == "float4" else 1
    stored = (*shape[:-1], shape[-1] // per_byte)
    tensor = torch.empty(math.prod(stored), dtype=TORCH_DTYPES[dtype], device=device)
    generator = torch.Generator(device).manual_seed(seed)
    for chunk in tensor.split(_CHUNK):
        values = torch.randn(len(chunk) * per_byte, device=device, generator=generator)
        chunk.copy_(encode(values.mul_(2) if dtype == "int32" else values, dtype))
    return tensor.view(stored)


def saturate(values: torch.Tensor, dtype: str) -> torch.Tensor:
    limit = NARROW_LIMITS.get(dtype)
    return values.clamp(-limit, limit) if limit else values


def encode(values: torch.Tensor, dtype: str) -> torch.Tensor:
    """Round to the nearest value of `dtype`."""
    if dtype == "int32" and values.is_floating_point():
        values = values.round()
    if dtype != "float4":
        return saturate(values, dtype).to(TORCH_DTYPES[dtype])
    _, bounds = _e2m1_tables(values.device)
    codes = torch.bucketize(values.abs().float(), bounds, out_int32=True).to(torch.uint8)
    codes |= (values < 0).to(torch.uint8) << 3
    return codes[..., 0::2] | codes[..., 1::2] << 4


def decode(tensor: torch.Tensor, to: torch.dtype) -> torch.Tensor:
    if tensor.dtype != torch.uint8:
        return tensor.to(to)
    pairs, _ = _e2m1_tables(tensor.device)
    return torch.nn.functional.embedding(tensor.int(), pairs.to(to)).flatten(-2)


@cache
def _e2m1_tables(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Each byte's two values, and the bounds between magnitudes, with ties going to even codes."""
    signed = [*_E2M1, *(-value for value in _E2M1)]
    pairs = torch.tensor([(signed[byte & 15], signed[byte >> 4]) for byte in range(256)])
    bounds = (torch.tensor(_E2M1[:-1]) + torch.tensor(_E2M1[1:])) / 2
    bounds[1::2] = bounds[1::2].nextafter(torch.zeros(()))
    return pairs.to(device), bounds.to(device)


def arithmetic_dtype(dtype: str, device: torch.device) -> torch.dtype:
    """The type that this device multiplies `dtype` in: itself, or a wider stand-in."""
    if dtype in NARROW_LIMITS:
        return arithmetic_dtype("bfloat16", device)
    if device.type == "cuda":
        lacking = dtype == "int32" or (
            dtype == "bfloat16" and torch.cuda.get_device_capability(device) < (8, 0)
        )
    elif dtype in ("bfloat16", "float16"):
        short = "bf16" if dtype == "bfloat16" else "fp16"
        supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{short}_supported", None)
        lacking = not (supported and supported())
    else:
        lacking = False
    return torch.float32 if lacking else TORCH_DTYPES[dtype]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """float8 as bytes, which every kernel and every transport can move."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def spread(size: int) -> list[int]:
    """A few positions along an axis, with both its ends."""
    return sorted({step * (size - 1) // (_SAMPLES - 1) for step in range(_SAMPLES)})


def sample(tensor: torch.Tensor, positions: list[int], axis: int = 0) -> torch.Tensor:
    """The slices at `positions`, as float64."""
    index = torch.tensor(positions, device=tensor.device)
    picked = as_bytes(tensor).index_select(axis, index)
    return decode(picked.view(tensor.dtype), torch.float64)
