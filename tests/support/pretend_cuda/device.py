"""The pretend device itself. Only a `pretend_process` can use it."""

import traceback
from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    return_and_correct_aliasing,
)
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)

_MEMORY = 80 << 30
_SYNCS = {
    aten._local_scalar_dense,
    aten.item,
    aten.is_nonzero,
    aten.equal,
    aten.nonzero,
    aten._unique2,
    aten.unique_dim,
    aten.masked_select,
    aten._linalg_check_errors,
}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_NO_INTEGERS = {aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.mv, aten.dot}
_COMPOSITE = "CompositeImplicitAutograd"


class OnCuda(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        made = cls._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=CUDA, **layout)
        made.held = held
        return made

    def __repr__(self):
        return f"OnCuda({self.held})"

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.held.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return Gpu.current.run(func, args, kwargs or {})


class Gpu(TorchDispatchMode):
    """Launches are counted by operator. Syncs, and the bytes that are copied to or from the device,
    are counted by the line of ours that caused them. Such a copy is a sync too."""

    def __init__(self):
        super().__init__()
        Gpu.current = self
        self.launches, self.syncs, self.copied = Counter(), Counter(), Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for kind in types:  # such as a deferred weight, which goes first with this mode on
            if kind is not OnCuda and kind.__torch_dispatch__ is not _PLAIN_DISPATCH:
                with self:
                    return kind.__torch_dispatch__(func, (), args, kwargs or {})
        return self.run(func, args, kwargs or {})

    def run(self, func, args, kwargs):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        is_there, asked = any(isinstance(each, OnCuda) for each in tensors), kwargs.get("device")
        devices = (each for each in (asked, *args) if isinstance(each, torch.device))
        if not is_there and all(device.type != "cuda" for device in devices):
            return func(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with self:  # inference mode has not yet taken it apart
                return func._op_dk(getattr(torch._C.DispatchKey, _COMPOSITE), *args, **kwargs)
        goes_to_host = asked is not None and asked.type != "cuda"
        writes_host = func._schema.is_mutable and _is_on_host(args[0])
        _check(func, args, kwargs, tensors, is_there, writes_host)
        self._count(func, args, tensors, is_there == goes_to_host)
        held_args, held_kwargs = _held((args, kwargs))
        if asked is not None and not goes_to_host:
            held_kwargs |= {"device": torch.device("cpu")}
        with torch._C._DisableAutocast():
            result = func(*held_args, **held_kwargs)
        return result if goes_to_host or writes_host else _on_cuda(func, args, kwargs, result)

    def _count(self, func, args, tensors, changes_side):
        operator = func.overloadpacket
        is_copy = operator is aten._to_copy and changes_side
        is_copy |= operator is aten.copy_ and _is_on_host(args[0]) != _is_on_host(args[1])
        has_mask = operator in _INDEXING and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if is_copy:
            self.copied[_site()] += tensors[-1].nbytes
        if is_copy or has_mask or operator in _SYNCS:
            self.syncs[_site()] += 1
        elif not (func.is_view or "empty" in func.name() or operator is aten._unsafe_view):
            self.launches[operator.__name__] += 1


_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__


def _held(values):
    return tree_map_only(OnCuda, lambda tensor: tensor.held, values)


def _is_on_host(value):
    return isinstance(value, torch.Tensor) and not isinstance(value, OnCuda)


def _check(func, args, kwargs, tensors, is_there, writes_host):
    """Raises what CUDA would."""
    operator = func.overloadpacket
    on_host = [each for each in tensors if _is_on_host(each) and each.ndim]
    if operator in _INDEXING and isinstance(args[0], OnCuda):
        on_host = [each for each in on_host if all(each is not index for index in args[1])]
    if is_there and (on_host or writes_host) and operator not in (aten.copy_, aten.fill_):
        raise RuntimeError(f"Expected all tensors on one device, but found cuda:0 and cpu ({func})")
    if any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' ({func})")
    if operator in _NO_INTEGERS and not tensors[0].is_floating_point():
        raise RuntimeError(f"{func} is not implemented for integers on CUDA")


def _on_cuda(func, args, kwargs, result):
    changes_view = torch.Tag.inplace_view in func.tags
    if func._schema.is_mutable and not changes_view and isinstance(result, torch.Tensor):
        return kwargs.get("out", args[0])
    is_inference = args[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()
    with torch.inference_mode(is_inference):
        result = tree_map_only(torch.Tensor, OnCuda, result)
    if changes_view:
        with no_dispatch():
            return return_and_correct_aliasing(func, args, kwargs, result)
    return result


def _site():
    for frame, line in traceback.walk_stack(None):
        path = frame.f_code.co_filename
        if "/backends/" in path and "/torch/" not in path and "/tests/" not in path:
            return f"{path.rpartition('/backends/')[2]}:{line}"
    return ""


def _as_one_launch(run):
    """Triton's interpreter is given the values that the tensors hold."""

    def launch(kernel, *args, **kwargs):
        Gpu.current.launches[kernel.fn.__name__] += 1
        args, kwargs = _held((args, kwargs))
        with _disable_current_modes():
            return run(kernel, *args, **kwargs)

    return launch


@contextmanager
def pretend_cuda():
    """Gives the `Gpu`, with its counts."""
    from triton.runtime.interpreter import InterpretedFunction

    load = torch.load

    def load_onto(file, device=None, **options):
        loaded = load(file, "cpu", **options)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device or "cpu"), loaded)

    answers = {
        "_lazy_init": None,
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "synchronize": None,
        "is_bf16_supported": True,
        "get_device_name": "Pretend GPU",
        "empty_cache": None,
        "mem_get_info": (_MEMORY, _MEMORY),
        "memory_reserved": 0,
        "is_current_stream_capturing": False,
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(total_memory=_MEMORY, major=9, minor=0),
    }
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, lambda *_, a=answer, **__: a))
        stack.enter_context(mock.patch.object(torch, "load", load_onto))
        launch = _as_one_launch(InterpretedFunction.run)
        stack.enter_context(mock.patch.object(InterpretedFunction, "run", launch))
        torch._C._set_only_lift_cpu_tensors(True)
        stack.callback(torch._C._set_only_lift_cpu_tensors, False)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield stack.enter_context(Gpu())
