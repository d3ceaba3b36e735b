import pytest
import torch

from mpconsole.backends.formats import quantize

mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
ao = pytest.importorskip("torchao.quantization")


def fp8(granularity):
    return lambda tensor: ao.Float8Tensor.from_hp(tensor, granularity=granularity).dequantize()


def microscaled(element):
    return lambda tensor: mx.MXTensor.to_mx(tensor, element, 32).dequantize(tensor.dtype)


def nvfp4(tensor):
    scale = nv.per_tensor_amax_to_scale(tensor.abs().max())
    return nv.NVFP4Tensor.to_nvfp4(tensor, per_tensor_scale=scale).dequantize(tensor.dtype)


TORCHAO = {
    "fp8_tensor": fp8(ao.PerTensor()),
    "fp8_row": fp8(ao.PerRow()),
    "fp8_block": fp8(ao.granularity.PerBlock([128, 128])),
    "mxfp8": microscaled(torch.float8_e4m3fn),
    "mxfp4": microscaled(torch.float4_e2m1fn_x2),
    "nvfp4": nvfp4,
}
SHAPE = (256, 384)
SAMPLES = {
    "normal": lambda: torch.randn(SHAPE) * 0.02,
    "outliers": lambda: torch.randn(SHAPE) * torch.where(torch.rand(SHAPE) < 0.01, 300, 1),
    "ties": lambda: torch.randint(-448, 449, SHAPE) / 64,
    "wide range": lambda: torch.randn(SHAPE) * 2.0 ** torch.randint(-40, 40, SHAPE),
    "tiny blocks": lambda: torch.randn(SHAPE) * 2.0 ** torch.randint(-30, 0, (SHAPE[0], 1)),
    "sparse": lambda: torch.randn(SHAPE) * (torch.rand(SHAPE) < 0.06),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("name", TORCHAO)
def test_every_bit_equals_torchaos(name, sample, dtype):
    torch.manual_seed(0)
    tensor = SAMPLES[sample]().to(dtype)
    ours, theirs = quantize(tensor, name), TORCHAO[name](tensor)
    assert torch.equal(ours.contiguous().view(torch.uint8), theirs.view(torch.uint8))
