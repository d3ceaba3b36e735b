"""Runs configs on a launch's first values, and compares what they write.

The program may have filled its card, so nothing is allocated there. The host holds one copy of the
launch's tensors, but for large inputs, and one of what the reference wrote, or two if inputs had to
be varied. All else goes a piece at a time.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any
from zlib import crc32

from .autotuner import Fields, Launch, swapped
from .digests import Reading, python_function
from .pointers import pointer_uses
from .tolerances import noise, tolerance

_PIECE = 1 << 20  # values
_MARGIN = 1 << 24  # bytes on either side of a view, which a wrong config may write over
_LARGE = 1 << 28  # bytes of an input, such as a KV cache, that is too large to copy for safety
_AS_BYTES = ("bool", "_x2")  # a copy changes a poisoned truth value; packed FP4 has no arithmetic
_ROUNDED_SHARE = 0.01  # of a quantised output's values may be one step off

_Filter = Callable[[list[str], int], bool]  # of arguments that overlap, and their size in bytes


class _Buffer:
    """A stretch of one storage, as a flat tensor. Arguments that overlap share one."""

    def __init__(self, views: dict[str, Any], values: Any) -> None:
        self.names, self._views = list(views), list(views.values())
        self.dtype, self.size = values.dtype, values.numel()
        self._values, self._first = values, values.to("cpu", copy=True)
        self._poisoned: Any = None  # a mask
        self.varied: Any = None  # a mask

    def poison(self) -> None:
        """From now on. Else a config that leaves values unwritten passes on an earlier result."""
        if (own := self._own()) is None:
            return
        # A program puts 0, -1 or a value far out where its kernel need not write.
        fill = self._fill(own)
        if fill is None or not (fill in (0, -1) or fill <= -100 or fill >= 1e9):
            self._poisoned = own

    def placeholder(self) -> Any:
        """A mask of the arguments' values, if they are all one real number. Else None."""
        own = self._own() if self.dtype.is_floating_point else None
        return None if own is None or self._fill(own) is None else own

    def _own(self) -> Any:
        """A mask of the arguments' values, unless their dtypes differ."""
        if len({view.dtype for view in self._views}) > 1:
            return None
        own = self._first.new_zeros(self.size, dtype=sys.modules["torch"].bool)
        for view in self._views:
            parts = view.element_size() // self._values.element_size()  # two, if it is complex
            start = view.storage_offset() * parts - self._values.storage_offset()
            strides = [stride * parts for stride in view.stride()]
            own.as_strided((*view.shape, parts), (*strides, 1), start).fill_(True)
        return own

    def _fill(self, own: Any) -> float | None:
        """The one value that they hold, if there is only one."""
        fills: set[float] = set()
        for piece, mask in zip(self._first.split(_PIECE), own.split(_PIECE)):
            if mask.any():
                fills.update(map(float, piece.double()[mask].aminmax()))
        return fills.pop() if len(fills) == 1 else None

    def start_of(self, at: int) -> Any:
        """A piece as each config finds it."""
        piece = self._first[at : at + _PIECE]
        if self._poisoned is not None:
            piece, mask = piece.clone(), self._poisoned[at : at + _PIECE, None]
            _bytes(piece).view(piece.numel(), -1).masked_fill_(mask, 255)  # a NaN, or -1
        elif self.varied is not None:
            torch = sys.modules["torch"]
            generator = torch.Generator("cpu").manual_seed(crc32(f"{self.names} {at}".encode()))
            # Less than 1, so that a count or an index that is kept as a float stays what it was.
            offsets = torch.rand(piece.numel(), generator=generator, device="cpu") / 2
            piece = (piece.double() + offsets * self.varied[at : at + _PIECE]).to(self.dtype)
        return piece

    def pieces(self) -> Iterator[tuple[int, Any]]:
        """What it now holds, on the host."""
        for at in range(0, self.size, _PIECE):
            yield at, self._values[at : at + _PIECE].to("cpu")

    def reset(self, *, poisoned: bool) -> None:
        """Writes only what has changed, since an input may be read-only."""
        for at, piece in self.pieces():
            wanted = self.start_of(at) if poisoned else self._first[at : at + _PIECE]
            if not _same(piece, wanted):
                self._values[at : at + _PIECE].copy_(wanted)


class _Written:
    """What the reference config left in one buffer."""

    def __init__(self, buffer: _Buffer, inputs: list[Any], *, is_update: bool) -> None:
        """With `is_update`, the kernel changes values that it has read, perhaps by very little."""
        self._buffer, self._is_update = buffer, is_update
        self._pieces: dict[int, Any] = {}  # those that it changed
        self.count, total = 0, 0.0
        for at, piece in buffer.pieces():
            if not _same(piece, start := buffer.start_of(at)):
                self._pieces[at] = piece.clone()
                sizes = self._sizes(piece, start)[_changed(piece, start)]
                self.count += sizes.numel()
                total += float(sizes.nan_to_num(0, 0, 0).sum())
        self._typical = total / max(self.count, 1)
        self._noise = noise(inputs, self.count, self._typical) if self.count else 0

    def differing(self, tolerance: float, *, rounds: bool) -> int:
        """How many of the buffer's values are not these. `rounds` if int8 may be quantised."""
        wrong = one_off = 0
        for at, got in self._buffer.pieces():
            start = self._buffer.start_of(at)
            if _same(got, expected := self._pieces.get(at, start)):
                continue
            changed, error = _changed(got, expected), (got.double() - expected.double()).abs()
            if got.is_floating_point():
                close = error <= self._allowance(expected, start, tolerance)
                close |= got.double().isnan() & expected.double().isnan()
                changed &= ~close
            elif rounds and str(got.dtype) == "torch.int8":
                one_off += int((error == 1).sum())
            wrong += int(changed.sum())
        return 0 if wrong == one_off <= _ROUNDED_SHARE * self.count else wrong

    def _allowance(self, expected: Any, start: Any, tolerance: float) -> Any:
        limits = sys.modules["torch"].finfo(expected.dtype)
        steps = 1 if expected.element_size() == 1 else 4
        rounding = steps * limits.eps * (expected.double().abs() + limits.tiny)
        share = tolerance * self._sizes(expected, start).clamp(min=self._typical)
        return share.maximum(rounding).clamp(min=self._noise).nan_to_num(0, 0, 0)

    def _sizes(self, values: Any, start: Any) -> Any:
        sizes = values.double().abs()
        return sizes.fmin((values.double() - start.double()).abs()) if self._is_update else sizes


class Outputs:
    def __init__(self, launch: Launch, scratch: list[str]) -> None:
        self._launch, self._uses = launch, pointer_uses(python_function(launch.tuner))
        self._buffers = list(_buffers(launch.tensors, self._is_large_input))
        self._compared = [
            buffer
            for buffer in self._buffers
            if not all(_is_marked(launch, name, scratch) for name in buffer.names)
        ]
        for buffer in self._compared:
            if set(map(_parameter, buffer.names)) <= self._uses.only_stored:
                buffer.poison()
        self._expected: list[_Written] = []
        self._expected_if_varied: list[_Written] = []
        self._reference: Any = None
        self._text = f"{Reading(launch.tuner).text} {launch.traits}"

    def adopt(self, config: Any) -> Fields:
        """Makes this config the reference."""
        self._reference, self._expected, self._expected_if_varied = config, [], []
        self._expected = self._written_by(config)
        return {
            "written": sum(written.count for written in self._expected),
            "unseen": self._uses.may_store_elsewhere,
        }

    def compare(self, config: Any, *, added: bool) -> Fields:
        """For each argument that it leaves unlike the reference: how many values, of how many."""
        differences = self._differences(config, self._expected, added=added)
        if added and not differences and self._placeholders:
            differences = self._differences_if_varied(config)
        return {"differences": differences}

    @functools.cached_property
    def _placeholders(self) -> dict[_Buffer, Any]:
        """Inputs such as a warm-up's zeros, on which a wrong config agrees too. With masks."""
        masks = {
            buffer: buffer.placeholder()
            for buffer in self._buffers
            if set(map(_parameter, buffer.names)) <= self._uses.only_loaded
        }
        return {buffer: mask for buffer, mask in masks.items() if mask is not None}

    def _differences_if_varied(self, config: Any) -> Fields:
        """Only for a config of ours: the program's own may count on what its inputs are like."""
        with ExitStack() as stack:
            for buffer, mask in self._placeholders.items():
                stack.enter_context(swapped(buffer, "varied", mask))
            self._expected_if_varied = self._expected_if_varied or self._written_by(self._reference)
            return self._differences(config, self._expected_if_varied, added=True)

    def _written_by(self, config: Any) -> list[_Written]:
        read, tensors = self._uses.only_loaded, self._launch.tensors
        inputs = [tensor for name, tensor in tensors.items() if _parameter(name) in read]
        try:
            self._run(config)
            return [
                _Written(buffer, inputs, is_update=self._is_updated(buffer, config))
                for buffer in self._compared
            ]
        finally:
            self.restore()

    def _differences(self, config: Any, reference: list[_Written], *, added: bool) -> Fields:
        tensors, differences = self._launch.tensors, {}
        text = f"{self._text} {self._reference.kwargs} {config.kwargs}"
        dtypes = [tensor.dtype for tensor in tensors.values()]
        rounds = any(dtype.is_floating_point for dtype in dtypes)
        try:
            self._run(config)
            for buffer, expected in zip(self._compared, reference):
                share = tolerance(text, dtypes, buffer.dtype, added=added)
                if wrong := expected.differing(share, rounds=rounds):
                    size = sum(tensors[name].numel() for name in buffer.names)
                    differences[" and ".join(buffer.names)] = wrong, max(wrong, size)
        finally:
            self.restore()
        return differences

    def restore(self) -> None:
        for buffer in self._buffers:
            buffer.reset(poisoned=False)

    def _run(self, config: Any) -> None:
        for buffer in self._buffers:
            buffer.reset(poisoned=True)
        self._launch.run_once(config)

    def _is_large_input(self, names: list[str], size: int) -> bool:
        return size > _LARGE and set(map(_parameter, names)) <= self._uses.only_loaded

    def _is_updated(self, buffer: _Buffer, config: Any) -> bool:
        """Not if a hook may have replaced its first values."""
        tuner, names = self._launch.tuner, set(map(_parameter, buffer.names))
        if config.pre_hook or getattr(tuner, "user_defined_pre_hook", False):
            return False
        return names <= self._uses.loaded and names.isdisjoint(self._launch.zeroed)


def _buffers(tensors: dict[str, Any], left_out: _Filter) -> Iterator[_Buffer]:
    storages: dict[object, dict[str, Any]] = {}
    for name, tensor in tensors.items():
        if tensor.numel() and not tensor.is_meta:
            place = str(tensor.device), tensor.untyped_storage().data_ptr()
            storages.setdefault(place, {})[name] = tensor
    for views in storages.values():
        yield from _buffers_of_storage(views, left_out)


def _buffers_of_storage(views: dict[str, Any], left_out: _Filter) -> Iterator[_Buffer]:
    groups: list[tuple[int, int, list[str]]] = []  # in bytes
    for name in sorted(views, key=lambda name: _span(views[name])):
        start, stop = _span(views[name])
        if groups and start < groups[-1][1]:
            groups[-1] = groups[-1][0], max(stop, groups[-1][1]), [*groups[-1][2], name]
        else:
            groups.append((start, stop, [name]))
    taken = 0
    for number, (start, stop, names) in enumerate(groups):
        view = views[names[0]]
        storage, width = view.untyped_storage(), view.element_size()
        limit = groups[number + 1][0] if number + 1 < len(groups) else storage.nbytes()
        first = math.ceil(max(taken, start - _MARGIN) / width)
        last = min(limit, stop + _MARGIN) // width
        taken = last * width
        if left_out(names, stop - start):
            continue
        # A tensor of our own, so that autograd and inference mode see nothing of it.
        values = sys.modules["torch"].empty(0, dtype=view.dtype, device=view.device)
        values.set_(storage, first, (last - first,), (1,))
        if str(values.dtype).endswith(_AS_BYTES):
            values = _bytes(values)
        elif values.is_complex():
            values = values.view(values.real.dtype)
        yield _Buffer({name: views[name] for name in names}, values)


def _span(tensor: Any) -> tuple[int, int]:
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    start, width = tensor.storage_offset(), tensor.element_size()
    return start * width, (start + reach + 1) * width


def _is_marked(launch: Launch, name: str, scratch: list[str]) -> bool:
    """By the argument's name, which the kernel's and its module's may go before."""
    paths = [f".{launch.module}.{launch.kernel}.{each}" for each in (name, _parameter(name))]
    return any(path.endswith(f".{mark}") for path in paths for mark in scratch)


def _parameter(name: str) -> str:
    """Of `pair[1]`, `pair`."""
    return name.partition("[")[0]


def _bytes(values: Any) -> Any:
    return values.view(sys.modules["torch"].uint8)


def _same(one: Any, other: Any) -> bool:
    return bool(_bytes(one).equal(_bytes(other)))


def _changed(one: Any, other: Any) -> Any:
    """For each value, whether any of its bits differ."""
    return (_bytes(one) != _bytes(other)).view(one.numel(), -1).any(1)
