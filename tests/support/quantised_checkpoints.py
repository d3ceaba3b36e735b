"""Copies of a tiny model in each maker's format. Each writer gives the values that it stored."""

import shutil

import torch

from support.checkpoints import everything, rewrite

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the outputs of a word, from its lowest bits up


def is_quantised(key, tensor):
    is_in_layer = ".layers." in key or ".h." in key
    return is_in_layer and tensor.ndim == 2 and not key.endswith((".gate.weight", "router.weight"))


def save_quantised(source, folder, store, **config):
    """`store` takes a module's name and weight, and gives its tensors and their values."""
    shutil.copytree(source, folder)
    tensors, values = {}, {}
    for key, tensor in everything(source).items():
        if not is_quantised(key, tensor):
            tensors[key] = tensor
            continue
        module = key.removesuffix(".weight")
        stored, values[key] = store(module, tensor)
        tensors |= {f"{module}.{name}": each.contiguous().clone() for name, each in stored.items()}
    rewrite(folder, tensors, **config)
    return values


def packed_rows(codes, bits):
    """Each row as one long integer with its first code lowest, cut into words."""
    numbers = (sum(code << bits * n for n, code in enumerate(row)) for row in codes.tolist())
    data = b"".join(number.to_bytes(codes.shape[1] * bits // 8, "little") for number in numbers)
    return torch.frombuffer(bytearray(data), dtype=torch.int32).view(len(codes), -1)


def as_integers(weight, bits, size, groups=None):
    """Unsigned codes, and each group's scale and zero point, with the values that they give."""
    weight = weight.float()
    groups = torch.arange(weight.shape[1]) // size if groups is None else groups
    parts = [weight[:, groups == group] for group in groups.unique()]
    low = torch.stack([part.amin(1) for part in parts], 1).clamp(max=0)
    high = torch.stack([part.amax(1) for part in parts], 1).clamp(min=0)
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = (-low / scales).round().clamp(1, 2**bits - 1).int()
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1).int()
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def as_gptq(weight, bits=4, size=16, zero_offset=1, *, reordered=False):
    groups = torch.arange(weight.shape[1]) // size
    if reordered:
        groups = groups[torch.randperm(len(groups))]
    codes, scales, zeros, values = as_integers(weight, bits, size, groups)
    stored = {
        "qweight": packed_rows(codes, bits).T,
        "qzeros": packed_rows(zeros.T - zero_offset, bits),
        "scales": scales.T,
        "g_idx": groups.int(),
    }
    return stored, values


def as_awq(weight, size=16):
    def packed(codes):
        return packed_rows(codes.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4)

    codes, scales, zeros, values = as_integers(weight, 4, size)
    return {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.T}, values


def as_fp8(weight):
    scale = weight.float().abs().amax() / 448
    codes = (weight.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def scheme_of(weights, inputs=None, targets=("Linear",)):
    """compressed-tensors' own."""
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(targets=list(targets), weights=weights, input_activations=inputs)
    scheme.format = infer_module_format(torch.nn.Linear, scheme).value
    return scheme


def config_of(*schemes, **more):
    groups = {f"group_{n}": each.model_dump(mode="json") for n, each in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **more}


def as_compressed(weight, scheme):
    """By compressed-tensors' own code, which also gives the values."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    weight, numbers = weight.float(), scheme.weights
    rows, columns = numbers.block_structure or (1, numbers.group_size or weight.shape[1])
    rows = len(weight) if numbers.strategy == "tensor" else rows
    tiles = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    whole = {}
    if numbers.strategy == "tensor_group":
        whole["weight_global_scale"] = torch.tensor([2048.0])  # equal in merged modules
    scale, zero_point = calculate_qparams(
        tiles.amin((1, 3)), tiles.amax((1, 3)), numbers, whole.get("weight_global_scale")
    )
    state = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point, **whole}
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    stored = compressor.compress(state, scheme)
    return stored, compressor.decompress(stored, scheme)["weight"].float()
