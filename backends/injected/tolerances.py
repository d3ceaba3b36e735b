"""How far apart rounding may leave the results of two configs that are both right.

Configs sum in different orders, and round what they pass from step to step. So the coarsest
arithmetic that a kernel may use sets its tolerance.
"""

from __future__ import annotations

import math
import re
import sys
from typing import Any

_FLOAT32 = 2e-4
_TF32, _FLOAT16, _BFLOAT16 = 1e-3, 1e-2, 3e-2
_ATOMIC_STEPS = 12  # of the output's dtype: each atomic addition rounds the sum so far
_SOFTMAX_STEPS = 3  # of FP8, to which attention rounds weights that depend on its block size

_LEAVES_FLOAT32 = re.compile(r"\bdot|float16|float8|fp16|bf16|fp8")
_ATTENTION = (".dot(", ".exp", ".max")

_FEWEST_TERMS = 16  # for each result, in a reduction
_SAMPLE = 4096  # values


def tolerance(text: str, dtypes: list[Any], output: Any, *, added: bool) -> float:
    """A share of a value's size. `text` has the kernel's code, its arguments and its configs.

    An added config is held more tightly where that can be, since its failure costs only itself.
    """
    step = max(map(_step, dtypes))
    if step > 0.1 and not added and all(word in text for word in _ATTENTION):
        return _SOFTMAX_STEPS * step
    if step > 1e-3:
        usual = _BFLOAT16
    elif step > 1e-6:
        usual = _FLOAT16
    elif _LEAVES_FLOAT32.search(text):
        usual = _TF32 if added else _FLOAT16
    else:
        usual = _FLOAT32
    return max(usual, _ATOMIC_STEPS * _step(output)) if "atomic_add" in text else usual


def noise(inputs: list[Any], results: int, typical: float) -> float:
    """How far results of this typical size may differ, if they are rounding errors alone.

    The mean of a normalised row is one: its terms cancel, and each config leaves other crumbs.
    """
    inputs = [tensor for tensor in inputs if tensor.numel() and _step(tensor.dtype)]
    terms = max((tensor.numel() for tensor in inputs), default=0) / max(results, 1)
    if terms < _FEWEST_TERMS:
        return 0
    term = min(filter(None, map(_typical_size, inputs)), default=0)
    crumb = 4 * _step(sys.modules["torch"].float32) * term * math.sqrt(terms)
    return 4 * crumb if typical < crumb else 0


def _step(dtype: Any) -> float:
    """From 1 to the next value. Zero for whole numbers, and for packed FP4."""
    if not dtype.is_floating_point or str(dtype).endswith("_x2"):
        return 0
    return float(sys.modules["torch"].finfo(dtype).eps)


def _typical_size(tensor: Any) -> float:
    while tensor.numel() > _SAMPLE:
        longest = tensor.shape.index(max(tensor.shape))
        tensor = tensor.detach().chunk(2, longest)[0]
    return float(tensor.detach().to("cpu").double().abs().nan_to_num(0, 0).mean())
