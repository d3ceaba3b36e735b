"""Has vLLM, on a CPU, build and load a model as it would for an NVIDIA card. No kernel runs.

Import this before any of vLLM.
"""

# ruff: noqa: E402
import os
import sys
from contextlib import ExitStack, contextmanager
from functools import wraps
from importlib.machinery import ModuleSpec
from unittest import mock

import torch

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_LOGGING_LEVEL="CRITICAL",
    VLLM_PLUGINS="",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
)
# PyPI's torchvision is built for CUDA. Only its Python is needed, which wants these declared.
for _name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{_name}", "(Tensor a, Tensor b, float c) -> Tensor")

# vLLM's models only import these, or make them as they are built.
for _name in ("gelu_new", "gelu_fast", "gelu_quick"):
    torch.library.define(f"_C::{_name}", "(Tensor! out, Tensor input) -> ()")
torch.cuda.Event = torch.cuda.Stream = mock.MagicMock

from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.quantization.compressed_tensors import (
    compressed_tensors,
)
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability, PlatformEnum
from vllm.utils.import_utils import resolve_obj_by_qualname

# What vLLM's compiled library would answer: the first card that has each.
_OPERATORS = {
    "cutlass_scaled_mm_supports_fp8": 89,
    "cutlass_scaled_mm_supports_block_fp8": 90,
    "cutlass_group_gemm_supported": 90,
    "cutlass_scaled_mm_supports_fp4": 100,
    "mxfp4_experts_quant_supported": 100,
}
_CONSTANTS = {"CUTLASS_FP8_SUPPORTED": 89, "CUTLASS_BLOCK_FP8_SUPPORTED": 90}

_PLATFORM = type(current_platform)
_PLATFORM.check_and_update_config = classmethod(lambda *_: None)  # no engine is started
registry._run_in_subprocess = lambda inspect: inspect()
CustomOp.dispatch_forward = lambda self, *_, **__: self.forward_native
_dense_attention = _PLATFORM.get_attn_backend_cls


def _any_attention(chosen, attn_selector_config, **options):
    """A CPU has no sparse backend, so its dense one claims to be that. Neither is ever run."""
    backend = _dense_attention(chosen, attn_selector_config._replace(use_sparse=False), **options)
    if attn_selector_config.use_sparse:
        resolve_obj_by_qualname(backend).get_impl_cls().is_sparse = True
    return backend


_PLATFORM.get_attn_backend_cls = staticmethod(_any_attention)


class _KernelLibraries:
    """Stands in for the libraries in which some models write their kernels."""

    def find_spec(self, name, *_):
        is_ours = name.partition(".")[0] in ("cuda", "cutlass", "quack", "tilelang")
        return ModuleSpec(name, self, is_package=True) if is_ours else None

    def create_module(self, spec):
        return mock.MagicMock(__name__=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def stand_in_for_kernel_libraries():
    """Only once vLLM's own layers are imported, so that they choose none of those kernels."""
    sys.meta_path.append(_KernelLibraries())


def choose_kernels_for(sm):
    """For the rest of this process. All but the quantised modules are still built for the CPU."""
    for owner, name in (
        (compressed_tensors.CompressedTensorsConfig, "get_quant_method"),
        (compressed_tensors.CompressedTensorsLinearMethod, "create_weights"),
    ):
        setattr(owner, name, _on_card(sm, getattr(owner, name)))
    for name, first in _OPERATORS.items():
        setattr(torch.ops._C, name, lambda asked, first=first: asked >= first)
    answers = {name: sm >= first for name, first in _CONSTANTS.items()}
    answers["has_flashinfer_cutedsl"] = lambda: True
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm."):
            vars(module).update({key: answers[key] for key in answers if key in vars(module)})


def _on_card(sm, method):
    @wraps(method)
    def on_card(*arguments, **options):
        with _card(sm):
            return method(*arguments, **options)

    return on_card


@contextmanager
def _card(sm):
    platform = {
        "_enum": PlatformEnum.CUDA,
        "get_device_capability": classmethod(lambda *_, **__: DeviceCapability(*divmod(sm, 10))),
        "supports_fp8": classmethod(lambda _: sm >= 89),
    }
    with ExitStack() as stack:
        for name, value in platform.items():
            stack.enter_context(mock.patch.object(_PLATFORM, name, value))
        yield
