"""An image classifier. Its logits are few, so its head runs with the rest of the network."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from mpconsole.backends.model.convolutions import norm_scales, route_convolution
from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.model.tracing import blank_image
from mpconsole.backends.model.windows import Batch
from mpconsole.core.precision.inventory import Inventory


class Classifier(LoadedModel):
    def __init__(
        self, network: Any, inventory: Inventory, folder: Path, device: torch.device
    ) -> None:
        super().__init__(network, inventory, folder, device)
        pixels = blank_image(network.config).normal_(generator=torch.Generator().manual_seed(0))
        self._prepare(Batch(pixels, torch.ones(1, 1, dtype=torch.bool)))

    def logits(
        self,
        head_inputs: Sequence[Tensor],
        seeds: Sequence[Tensor] | None = None,
        *,
        unrounded: bool = False,
    ) -> Iterator[Tensor]:
        return iter(head_inputs)

    def tapped_logits(self, head_inputs: Tensor, tokens: Tensor) -> Tensor:
        return head_inputs

    def adding_to_inputs(self, origin: Tensor) -> RemovableHandle:
        def add(_module: nn.Module, args: Any, given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return args, given | {"pixel_values": given["pixel_values"] + origin}

        network: nn.Module = self.network
        return network.register_forward_pre_hook(add, with_kwargs=True)

    def _up_to_head(self, batch: Batch, use_cache: bool) -> Tensor:
        logits: Tensor = self.network(pixel_values=batch.tokens.to(self.device)).logits
        return logits

    def _route_matmuls(self) -> None:
        super()._route_matmuls()
        kernels = {self._module_of(m): m for m in self.matrices.values() if m.weight.convolution}
        scales = norm_scales(self.network, kernels, lambda: self.run(self._probe, self.stages))
        for module, matrix in kernels.items():
            route_convolution(module, matrix, scales.get(module))
