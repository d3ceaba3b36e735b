"""Parameters that stay on disk, and remember how transformers made them from the checkpoint.

transformers renames, stacks and transposes tensors as it loads, differently for each architecture.
We hand it tensors that only record such steps. A parameter can then be read when it is needed, an
expert at a time, and new values can be put back where it came from.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from mpconsole.backends.model.shards import Stored
from mpconsole.core.errors import InputError
from mpconsole.core.measure.memory import SLICE_ELEMENTS

aten: Any = torch.ops.aten

_BAND = 256  # rows of a table that are decoded together
_COPIES = {aten.alias, aten.detach, aten.clone, aten._to_copy}
_RESHAPES = {aten.view, aten._unsafe_view}
# Each with the places of its arguments that name an axis.
_ALONG_AXES = {
    aten.cat: (1,),
    aten.stack: (1,),
    aten.transpose: (1, 2),
    aten.slice: (1,),
    aten.split: (2,),
    aten.split_with_sizes: (2,),
}
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm}
_STEPS = {*_ALONG_AXES, *_RESHAPES, aten.t, aten.permute, aten.select, aten.squeeze, aten.unsqueeze}


@dataclass(frozen=True, eq=False)
class Rearrangement:
    """An operation that only moves elements. Its arguments hold recipes in place of tensors."""

    operation: Any
    arguments: tuple[Any, ...]
    output: int | None = None  # which, of an operation that has several


Recipe = Stored | Rearrangement


class Deferred(Tensor):
    """Any operation that needs its values reads them, and keeps nothing."""

    recipe: Recipe
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, recipe: Recipe, shape: Any, dtype: torch.dtype, device: Any) -> Any:
        made: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        made.recipe = recipe
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)})"

    def read(self) -> Tensor:
        return read(self.recipe, self.device).to(self.device, self.dtype)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kind, own, kwargs = func.overloadpacket, args[0], kwargs or {}
        tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
        if kind in _COPIES:
            dtype, device = kwargs.get("dtype") or own.dtype, kwargs.get("device") or own.device
            return Deferred(own.recipe, own.shape, dtype, device)
        if kind is aten.select and own.ndim == 3 and args[1] == 0:
            one = Rearrangement(aten.select, (expert_of(own.recipe, args[2] % len(own)), 0, 0))
            return Deferred(one, own.shape[1:], own.dtype, own.device)
        if kind is aten.expand and list(args[1]) == [1, *own.shape]:  # as a matmul's batch of one
            return _record(aten.view.default, args[:2], own)
        if kind in _PRODUCTS and not kwargs and _is_large(args[-1]):
            *bias, inputs = tree_map_only(Deferred, Deferred.read, args[:-1])
            return sum(bias, _product(inputs, args[-1]))
        if all(isinstance(each, Deferred) for each in tensors):
            if kind in _STEPS:
                return _record(func, args, tensors[0])
            if kind is aten.equal:  # in their stored dtypes, which takes no memory
                return torch.equal(*(read(each.recipe) for each in args))
        if kind is aten.embedding and isinstance(own, Deferred):
            return look_up(own.recipe, args[1].cpu()).to(own.device, own.dtype)
        if func._schema.is_mutable and isinstance(own, Deferred):
            raise InputError("the model changes its own weights, which cannot be emulated")
        args, kwargs = tree_map_only(Deferred, Deferred.read, (args, kwargs))
        return func(*args, **kwargs)


def _is_large(tensor: Tensor) -> bool:
    """Whether reading it whole would take much memory. What needs no cast is only mapped."""
    if not isinstance(tensor, Deferred) or tensor.numel() <= SLICE_ELEMENTS:
        return False
    is_cast = any(one.torch_dtype != tensor.dtype for one in sources(tensor.recipe))
    return is_cast or tensor.ndim == 3 or not tensor.is_cpu


def _product(inputs: Tensor, matrix: Any) -> Tensor:
    """Reads an expert, and a few of its columns, at a time."""
    if matrix.ndim == 3:
        return torch.stack([_product(rows, matrix[index]) for index, rows in enumerate(inputs)])
    slices = read(matrix.recipe, matrix.device).split(max(1, SLICE_ELEMENTS // len(matrix)), 1)
    return torch.cat([inputs @ each.to(matrix.device, matrix.dtype) for each in slices], 1)


def _record(func: Any, args: Any, like: Tensor) -> Any:
    hollow = tree_map_only(Deferred, lambda each: torch.empty(each.shape, device="meta"), args)
    kind = aten.reshape if func.overloadpacket in _RESHAPES else func.overloadpacket
    step = Rearrangement(kind, tree_map_only(Deferred, lambda each: each.recipe, tuple(args)))
    if isinstance(made := func(*hollow), Tensor):
        return Deferred(step, made.shape, like.dtype, like.device)
    return [
        Deferred(replace(step, output=number), each.shape, like.dtype, like.device)
        for number, each in enumerate(made)
    ]


def read(recipe: Recipe, device: torch.device | str = "cpu") -> Tensor:
    """In the checkpoint's dtype, and mapped from disk if no step has to copy."""
    return _follow(recipe, lambda stored: stored.read(device))


def look_up(recipe: Recipe, tokens: Tensor) -> Tensor:
    """A table's rows. Of one that must be decoded, only the bands that hold them are."""
    if not isinstance(recipe, Stored) or recipe.on_disk == (recipe,) or not tokens.numel():
        return read(recipe)[tokens]
    wanted, places = tokens.unique(return_inverse=True)
    rows = []
    for start in (wanted - wanted % _BAND).unique().tolist():
        own = wanted[(wanted >= start) & (wanted < start + _BAND)]
        rows.append(recipe.read_rows(slice(start, start + _BAND))[own - start])
    return torch.cat(rows)[places]


def sources(recipe: Recipe) -> Iterator[Stored]:
    if isinstance(recipe, Stored):
        yield recipe
    else:
        for each in tree_leaves(recipe.arguments):
            yield from sources(each) if isinstance(each, Stored | Rearrangement) else ()


def expert_of(recipe: Recipe, index: int) -> Recipe:
    """Of a 3-D tensor, as a stack of one. Where the steps allow, it reads no other expert."""
    if isinstance(recipe, Stored):
        return recipe.expert(index)
    operation, (operands, *rest) = recipe.operation, recipe.arguments
    axes = [(*recipe.arguments, 0)[place] % 3 for place in _ALONG_AXES.get(operation, ())]
    if operation is aten.stack and axes == [0]:
        return replace(recipe, arguments=([operands[index]], *rest))
    if axes and 0 not in axes and operation is not aten.stack:
        narrowed = tree_map_only(
            (Stored, Rearrangement), lambda each: expert_of(each, index), operands
        )
        return replace(recipe, arguments=(narrowed, *rest))
    return Rearrangement(aten.slice, (recipe, 0, index, index + 1))


def write_back(recipe: Recipe, values: Tensor, copies: Mapping[str, Stored]) -> None:
    """Change `copies` of the checkpoint's tensors, so that the recipe would give these values."""

    def copy_of(stored: Stored) -> Tensor:
        return copies[stored.key].writable()[stored.first : stored.first + stored.shape[0]]

    if isinstance(recipe, Stored):
        if recipe.key in copies:
            copy_of(recipe).copy_(values)
        return
    # Following the steps with each element's own number tells where each value belongs.
    starts, total = {}, 0
    for stored in dict.fromkeys(sources(recipe)):
        starts[stored], total = total, total + math.prod(stored.shape)

    def numbers(stored: Stored) -> Tensor:
        return torch.arange(math.prod(stored.shape)).add_(starts[stored]).view(stored.shape)

    places = _follow(recipe, numbers)
    for stored, start in starts.items():
        if stored.key in copies:
            own = (places >= start) & (places < start + math.prod(stored.shape))
            copy_of(stored).view(-1)[places[own] - start] = values[own].to(stored.torch_dtype)


def _follow(recipe: Recipe, source: Callable[[Stored], Tensor]) -> Tensor:
    if isinstance(recipe, Stored):
        return source(recipe)
    arguments = tree_map_only(
        (Stored, Rearrangement), lambda each: _follow(each, source), recipe.arguments
    )
    made = recipe.operation(*arguments)
    tensor: Tensor = made if recipe.output is None else made[recipe.output]
    return tensor
