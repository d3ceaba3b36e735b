"""The embedding as a matrix whose format can be chosen. Only the rows asked for are read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from mpconsole.backends.formats.gguf_blocks import decode
from mpconsole.backends.model import deferred
from mpconsole.backends.model.matrices import Cast, Matrix, Substitute

_KEPT_ROWS = 8192  # more than the different tokens of a pass


class Embedding(Matrix):
    """A tap gets the tokens as its inputs, [tokens, 1], and their rows as its outputs."""

    _encoded: tuple[Cast, Tensor] | None = None
    _given: tuple[Substitute, dict[int, Tensor]] | None = None

    def hold(self) -> None:
        pass

    def rows(self, tokens: Tensor, cast: Cast | None) -> Tensor:
        """[tokens, width]"""
        tokens, device = tokens.flatten().long().cpu(), self._wiring.device
        if cast and cast.given:
            return self._given_rows(tokens.tolist(), cast.given).to(device, torch.float32)
        if not (cast and cast.encoded):
            return self.source(0)[tokens].to(device, torch.float32)
        if self._encoded is None or self._encoded[0] != cast:
            self._encoded = cast, cast.load_encoded(0)
        return decode(self._encoded[1][tokens], cast.dtype).to(device)

    def _given_rows(self, tokens: list[int], given: Substitute) -> Tensor:
        """Every block of a pass looks the same tokens up again, so they are decoded once."""
        if self._given is None or self._given[0] is not given or len(self._given[1]) > _KEPT_ROWS:
            self._given = given, {}
        known = self._given[1]
        if new := sorted(set(tokens) - known.keys()):
            known |= zip(new, deferred.look_up(given.values.recipe, torch.tensor(new)), strict=True)
        return torch.stack([known[token] for token in tokens])

    def look_up(self, tokens: Tensor) -> Tensor:
        rows = self.rows(tokens, self.setting.cast)
        if tap := self._wiring.tap:
            tap(self, 0, tokens.reshape(-1, 1), rows.requires_grad_(torch.is_grad_enabled()), None)
        return rows.view(*tokens.shape, -1).clone()  # a model may scale them in place

    def take_over(self, module: Any) -> None:
        """The module's own code still runs, since some scale what they look up."""
        own = module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            with _LookingUp(module.weight, self.look_up):
                return own(*args, **kwargs)

        module.forward = forward


class _LookingUp(TorchFunctionMode):
    def __init__(self, table: Tensor, look_up: Callable[[Tensor], Tensor]) -> None:
        self._table, self._look_up = table, look_up

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.embedding and args[1] is self._table:
            return self._look_up(args[0])
        return func(*args, **kwargs or {})
