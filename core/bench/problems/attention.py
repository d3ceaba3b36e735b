"""Attention, with each of the ways in which sweeps give its shape."""

import msgspec

from mpconsole.core.bench.definitions import element_bytes
from mpconsole.core.bench.work import (
    Unfit,
    Work,
    require_float,
    require_split,
)


class Attention(msgspec.Struct, frozen=True, tag=True):
    batch_size: int
    q_seq_len: int
    kv_seq_len: int
    q_heads: int
    kv_heads: int
    qk_head_dim: int
    v_head_dim: int
    mode: str = "fwd"
    causal: bool = True
    num_samples: int = 1  # timed runs that the choice of kernel may spend
    tune_pallas_only: bool = True  # try the unfused kernel only if no fused one applies
    scale: bool = True
    unfused: bool = False
    dtype: str = "float32"

    def work(self) -> Work:
        require_float(self.dtype, "attention")
        require_split(self.q_heads, "q_heads", self.kv_heads, "key heads")
        if self.causal and self.q_seq_len > self.kv_seq_len:
            raise Unfit("with more queries than keys, a causal mask leaves the first ones no key")
        heads, pairs = self.batch_size * self.q_heads, self.q_seq_len * self.kv_seq_len
        vectors = heads * (self.q_seq_len + self.kv_seq_len) * (self.qk_head_dim + self.v_head_dim)
        fused = self.tune_pallas_only and not self.unfused and self.qk_head_dim == self.v_head_dim
        masked = self.causal and (self.q_seq_len != self.kv_seq_len or not fused)
        elements = vectors * (2 if self.mode == "fwd" else 4) + 2 * pairs * masked
        if not fused:
            elements += heads * pairs * (3 if self.mode == "fwd" else 4)
        widths = self.qk_head_dim + self.v_head_dim
        seen = pairs - self.causal * self.q_seq_len**2 / 2
        rows = heads * self.q_seq_len + self.batch_size * self.kv_heads * self.kv_seq_len
        passes = {"fwd": 1, "bwd": 2, "combined": 3}[self.mode]
        return Work(
            dtype=self.dtype,
            flops=round(2 * heads * seen * widths * passes),
            moved=rows * widths * element_bytes(self.dtype) * passes,
            memory=4 * elements,  # kernels widen what they sum
        )


def grouped_attention(
    batch: int, seq_len: int, num_q_heads: int, num_kv_heads: int, head_dim: int, **settings: str
) -> Attention:
    shape = Attention(batch, seq_len, seq_len, num_q_heads, num_kv_heads, head_dim, head_dim)
    return msgspec.structs.replace(shape, **settings)


def self_attention(
    batch: int, seq_len: int, d_model: int, num_heads: int, **settings: str | bool
) -> Attention:
    """The older benchmarks' way to give the shape."""
    require_split(d_model, "d_model", num_heads, "heads")
    width = d_model // num_heads
    shape = Attention(batch, seq_len, seq_len, num_heads, num_heads, width, width)
    return msgspec.structs.replace(shape, **settings)
