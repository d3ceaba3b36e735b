"""What a checkpoint holds, in the terms of the model that it was made from."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from mpconsole.backends.model.kv_cache import Cast
from mpconsole.backends.model.matrices import InputCast
from mpconsole.core.measure.checkpoints import StoredAs


@dataclass(frozen=True, eq=False, kw_only=True)
class Contents:
    """Each mapping goes by the names of the original network's parameters."""

    method: str  # for people: `compressed-tensors`, `GPTQ`, `GGUF`, `safetensors`
    bytes: int  # of its weights' files
    # In the original's shapes. Those with several axes are `Deferred`, and so stay on disk. A tied
    # head is here under its own name too. The original's stands in for one that is missing.
    parameters: Mapping[str, Tensor]
    formats: Mapping[str, StoredAs]  # of every parameter that has several axes
    input_casts: Mapping[str, InputCast] = field(default_factory=dict)
    kv_cast: Cast | None = None
    kv_cache: str | None = None  # the name of that cast's format
    notes: tuple[str, ...] = ()  # where what is measured is not simply what its runtime does
