"""How a Triton kernel is described to the tuner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import torch

Tensors: TypeAlias = "torch.Tensor | Sequence[torch.Tensor]"


@dataclass(frozen=True, kw_only=True)
class Case:
    """One shape, ready to launch as `function[grid](*args, **keywords, **config)`."""

    args: Sequence[Any]
    grid: Callable[[dict[str, Any]], tuple[int, ...]] | tuple[int, ...]
    output: Tensors  # the arguments that the kernel writes; poisoned before each check
    expected: Tensors
    keywords: Mapping[str, Any] = field(default_factory=dict)
    baselines: Mapping[str, Callable[[], object]] = field(default_factory=dict)
    before: Callable[[], object] | None = None  # runs before each launch: zero an accumulator
    tolerance: float = 1e-2  # relative; absolute too, scaled down for values below 1


@dataclass(frozen=True)
class Kernel:
    """A `triton.jit` function, how to make its case for a shape on a device, and its configs.

    A candidate is a dict or a `triton.Config`. A `triton.autotune` function brings its own.
    """

    function: Any
    case: Callable[[dict[str, Any], str], Case]
    candidates: Sequence[Any] = ()
