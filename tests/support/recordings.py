"""Casts and matmuls that were recorded from ttnn on Tenstorrent's simulator."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from mpconsole.backends.formats import matmul, quantize, statistical
from mpconsole.core.precision.formats import Precision


def from_bits(array):
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


@dataclass(frozen=True)
class RecordedMatmul:
    """Tensors have two inputs along their first axis: a Gaussian one, and a heavy-tailed one."""

    precision: Precision
    k: int
    k_block: int
    output: str
    x: torch.Tensor
    w: torch.Tensor
    y: torch.Tensor

    def __str__(self):
        return f"{self.precision.short}-k{self.k}-block{self.k_block}-{self.output}"

    def emulated(self, **options):
        pairs = zip(self.x, self.w, strict=True)
        return torch.stack([matmul(x, w, self.precision.short, **options) for x, w in pairs])

    def modelled(self, seed=0):
        """By the statistical model of the sums."""
        seeds = seed + 5000 * torch.arange(self.x.shape[1])
        matrices = quantize(self.w.float(), self.precision.weights).mT
        pairs = zip(self.x.float(), matrices, strict=True)
        return torch.stack(
            [statistical.multiply(x, w, self.precision, "host", seeds) for x, w in pairs]
        )

    def modelled_over_recorded(self, draws=8):
        """The size of that model's error for each input. A few outputs decide a single draw's."""
        drawn = [torch.as_tensor(self.errors(self.modelled(999 * n))) for n in range(draws)]
        return torch.stack(drawn).mean(0) / torch.as_tensor(self.errors(self.y))

    def errors(self, products, against=None):
        """For each input, relative to the exact products of the cast operands."""
        x, w = (
            quantize(self.x, self.precision.activations),
            quantize(self.w, self.precision.weights),
        )
        exact = x.double() @ w.double()
        error = products - (exact if against is None else against)
        return (error.norm(dim=(1, 2)) / exact.norm(dim=(1, 2))).tolist()


def recorded_matmuls():
    file = dict(np.load(Path(__file__).parent.parent / "cases/tt-matmul.npz"))
    x, w, y = from_bits(file.pop("x")), from_bits(file.pop("w")), torch.from_numpy(file.pop("y"))
    columns = {name: column for name, column in file.items() if len(column) == len(y)}
    recorded = []
    for number, products in enumerate(y):
        case = {name: column[number].item() for name, column in columns.items()}
        precision = Precision(
            case["fidelity"],
            fp32=case["fp32"],
            l1acc=case["l1acc"],
            weights=case["weight_dtype"],
            activations=case["activation_dtype"],
        )
        k, k_block, output = case["k"], case["k_block"], case["output_dtype"]
        recorded.append(
            RecordedMatmul(precision, k, k_block, output, x[..., :k], w[:, :k], products)
        )
    return recorded
