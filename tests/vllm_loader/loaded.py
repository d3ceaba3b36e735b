"""A checkpoint as vLLM's own config, model classes, choice of kernel and loader make it."""

import json
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import pretend_card  # noqa: F401
import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    ensure_model_parallel_initialized,
    get_tp_group,
    init_distributed_environment,
)
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype

_PARSER = EngineArgs.add_cli_args(FlexibleArgumentParser())
_OPTIONS = ["--skip-tokenizer-init", "--enforce-eager", "--no-use-tqdm-on-load"]
_OPTIONS += ["--max-model-len", "128", "--dtype", "bfloat16"]

_UNSET = 0x7B  # each byte of a parameter, before loading
# What vLLM makes room for, and a checkpoint need not have.
_OPTIONAL = ("k_scale", "v_scale", "q_scale", "prob_scale", "zero_point", "g_idx", "indices")
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def engine_config(model, options=()):
    """Through the parser of `vllm serve`."""
    words = ["--model", str(model), *_OPTIONS, *options]
    config = Path(model, "config.json")
    if config.exists() and "text_config" in json.loads(config.read_text()):
        words.append("--language-model-only")
    return EngineArgs.from_cli_args(_PARSER.parse_args(words)).create_engine_config()


@contextmanager
def loaded_model(config, shards=1):
    """The first shard's. Once a process, since vLLM keeps its groups and layers in globals."""
    with TemporaryDirectory() as meeting, set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{meeting}/store", 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        get_tp_group().world_size = config.parallel_config.tensor_parallel_size = shards
        with set_default_torch_dtype(torch.bfloat16):
            model = initialize_model(vllm_config=config, model_config=config.model_config)
            for parameter in _bytes_of(model).values():
                parameter.fill_(_UNSET)
            loader = get_model_loader(config.load_config)
            model.load_weights(loader.get_all_weights(config.model_config, model))
        yield model


def never_loaded(model):
    unset = (name for name, parameter in _bytes_of(model).items() if (parameter == _UNSET).all())
    return [name for name in unset if not (name.endswith(_OPTIONAL) or _is_idle(model, name))]


def _is_idle(model, name):
    """NVFP4 experts have scales for their inputs even where those stay in bf16."""
    method = getattr(model.get_submodule(name.rpartition(".")[0]), "quant_method", None)
    return name.endswith("input_global_scale") and getattr(method, "use_a16", False)


def _bytes_of(model):
    return {
        name: parameter.data.reshape(-1).view(torch.uint8)
        for name, parameter in model.named_parameters()
        if parameter.numel() and parameter.is_contiguous() and not parameter.is_meta
    }


def matmuls(model):
    """By module, its matrices as [out, in]: one, or the w13 and then the w2 of each expert."""
    found = {}
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False))
        if any(parameter.is_meta for parameter in own.values()):
            continue
        if isinstance(module, LinearBase) and own.keys() & {"weight", "weight_packed"}:
            found[module] = [_decoded(own, getattr(module, "logical_widths", None))]
        elif isinstance(module, RoutedExperts):
            found[module] = [
                _decoded({n.removeprefix(stack): p[expert] for n, p in own.items() if stack in n})
                for expert in range(module.local_num_experts)
                for stack in ("w13_", "w2_")
            ]
    return found


def _decoded(tensors, widths=None):
    """As compressed-tensors defines it, but with one global scale, as vLLM's kernels have."""
    codes = tensors["weight_packed" if "weight_packed" in tensors else "weight"].data
    if "weight_scale" not in tensors:
        return codes.float()
    if codes.dtype == torch.int32:
        values = ((codes[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(1) - 8.0
    elif codes.dtype == torch.uint8:
        values = _E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()]
    else:
        values = codes.float()
    scales = tensors["weight_scale"].data
    scales = 2.0 ** (scales - 127.0) if scales.dtype == torch.uint8 else scales.float()
    if "weight_global_scale" in tensors:
        scales = scales / tensors["weight_global_scale"].max()
    rows, columns = values.shape
    if scales.ndim < 2:  # one for each merged part
        heights = torch.tensor(widths) if widths else rows // scales.numel()
        scales = scales.reshape(-1).repeat_interleave(heights)[:, None]
    elif len(scales) < rows:  # tiles
        scales = scales.repeat_interleave(128, 0)[:rows]
    return values * scales.repeat_interleave(columns // scales.shape[1], 1)


def quantises_inputs(module):
    """Whether the kernel that vLLM chose for a linear module does."""
    for kernel in vars(getattr(module, "scheme", module)).values():
        if hasattr(kernel, "executed_activation_key"):
            asked = getattr(kernel.config, "activation_quant_key", None)
            return kernel.executed_activation_key(asked) is not None
    return False
