"""The unrounded model's predictions, stored as what reaches its head.

That is a hundredth of the logits' size, and gives them back exactly.
"""

import hashlib

import safetensors.torch
import torch
from torch import Tensor

from mpconsole.backends.model.model import LoadedModel
from mpconsole.backends.model.windows import Windows
from mpconsole.backends.serving import progress
from mpconsole.core.files import cache
from mpconsole.core.measure.preflight import software_key

_SECTION = "references"


def reference_head_inputs(model: LoadedModel, windows: Windows) -> Tensor:
    """[scored tokens, width]. Unless the cache has them, this leaves the model unrounded."""
    text = hashlib.sha256(windows.tokens.numpy().tobytes() + windows.scored.numpy().tobytes())
    shape = list(windows.tokens.shape)
    inventory = model.inventory
    key = cache.digest(
        inventory.model,
        inventory.revision,
        text.hexdigest(),
        shape,
        model.device.type,
        software_key(),
    )
    if stored := cache.load(_SECTION, key, bytes):
        return safetensors.torch.load(stored)["head_inputs"].to(model.device)
    model.restore()
    batches = windows.batches()
    pieces = []
    progress("reference", 0, len(batches))
    for done, batch in enumerate(batches, 1):
        pieces.append(model.head_inputs(batch))
        progress("reference", done, len(batches))
    head_inputs = torch.cat(pieces)
    cache.store(_SECTION, key, safetensors.torch.save({"head_inputs": head_inputs.cpu()}))
    return head_inputs
