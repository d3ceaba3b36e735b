"""Random numbers that a seed fixes, which are the same on any device and are never drawn twice.

Drawing one for each output of a product would take as long as the product. So each row reads a run
of one table, from a place that its seed gives. Two rows seldom start at the same place.
"""

from functools import cache

import torch
from torch import Tensor

_TABLE_LENGTH = 1 << 18  # 1 MB, which stays in a CPU's cache


def gaussians(seeds: Tensor, width: int) -> Tensor:
    """[seeds, width]. A seed that is higher by one starts a place further on."""
    return _runs(_table(seeds.device, _copies(width), signs=False), seeds, width)


def signs(seeds: Tensor, width: int) -> Tensor:
    """Likewise, of 1 and -1, which have nothing to do with the Gaussians."""
    return _runs(_table(seeds.device, _copies(width), signs=True), seeds, width)


def _runs(table: Tensor, seeds: Tensor, width: int) -> Tensor:
    return table.unfold(0, width, 1).index_select(0, seeds % _TABLE_LENGTH)


def _copies(width: int) -> int:
    """So that a run may start anywhere in the first."""
    return 2 + width // _TABLE_LENGTH


@cache
def _table(device: torch.device, copies: int, *, signs: bool) -> Tensor:
    drawn = torch.randn(_TABLE_LENGTH, generator=torch.Generator().manual_seed(int(signs)))
    table = (drawn - drawn.mean()) / drawn.std()
    return (torch.ones_like(table).copysign_(table) if signs else table).repeat(copies).to(device)
