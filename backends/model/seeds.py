"""The seeds of the noise in a device's products, one for each row of a matmul's inputs.

A seed follows from the window's content, the token's place in it and the matrix. So figures repeat
however the work is cut up, and two configs meet the same noise.
"""

import zlib

import torch
from torch import Tensor

from mpconsole.backends.model.windows import Batch

# From one token's seed to the next one's. It is 2^18 over the golden ratio, which spreads a
# window's tokens evenly over the table of noise.
_STRIDE = 162_013
_SIGNS = 32  # of a row's first inputs: enough to tell rows apart, and too few to flip by chance


def matrix_seed(name: str, expert: int = 0) -> int:
    """To be added to those of the rows."""
    return text_seed(f"{name} {expert}")


def text_seed(text: str) -> int:
    return zlib.crc32(text.encode())


def token_seeds(batch: Batch) -> Tensor:
    """In the shape of `batch.scored`."""
    firsts = torch.tensor([zlib.crc32(row.numpy().tobytes()) for row in batch.tokens])
    return _counted_on(firsts, batch.scored.shape[1])


def row_seeds(rows: Tensor, of_batch: Tensor | None, tokens: Tensor | None) -> Tensor:
    """`of_batch` is the `token_seeds` that the rows come from, and `tokens` their places in it.

    Without `tokens`, each of the batch's rows has as many, in order: its tokens, or its patches.
    """
    if of_batch is None:
        return sign_seeds(rows)
    if tokens is not None:
        return of_batch.flatten()[tokens % of_batch.numel()]  # a model may add tokens of its own
    if len(rows) % len(of_batch):
        return sign_seeds(rows)
    return _counted_on(of_batch[:, 0], len(rows) // len(of_batch)).flatten()


def sign_seeds(rows: Tensor) -> Tensor:
    """For rows whose place in a window is not known. Rounding seldom changes a sign."""
    positive = rows[:, :_SIGNS] > 0
    # Powers of three, so that every sign reaches the seed's low bits.
    return (positive * 3 ** torch.arange(positive.shape[1], device=rows.device)).sum(1)


def _counted_on(firsts: Tensor, count: int) -> Tensor:
    return firsts[:, None] + _STRIDE * torch.arange(count, device=firsts.device)
