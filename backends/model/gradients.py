"""How much the model's predictions depend on each matmul's outputs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mpconsole.backends.model.matrices import Matrix
from mpconsole.backends.model.model import LOGIT_ROWS, LoadedModel
from mpconsole.backends.model.windows import Batch

# Told of each matmul: the matrix, the expert (0 if it has none), its inputs [tokens, in] and the
# gradient at its outputs [tokens, out]. Either may be bfloat16.
Observer = Callable[[Matrix, int, Tensor, Tensor], None]
# Told of the keys, and of the values, that each layer writes to its cache, and of their gradient.
KvObserver = Callable[[Tensor, Tensor], None]


@contextmanager
def unrounded_for_gradients(model: LoadedModel) -> Iterator[None]:
    """The unrounded model, in bfloat16 where the hardware is quick at it.

    That is precise enough for statistics of gradients, and it frees the float32 working copy.
    """
    model.restore(torch.bfloat16 if _has_bfloat16(model.device) else torch.float32)
    try:
        yield
    finally:
        model.restore()


def backpropagate(
    model: LoadedModel,
    batch: Batch,
    generator: torch.Generator,
    observe: Observer,
    matrices: Iterable[Matrix] | None = None,
    observe_kv: KvObserver | None = None,
) -> None:
    """One pass forward and one back, observing these matrices or all. No weight gets a gradient.

    The gradients have the covariance of those from labels sampled at the scored positions, so the
    mean of (gradient . change in outputs)^2 / 2 is the KL divergence that the change causes.
    """

    def tap(matrix: Matrix, expert: int, inputs: Tensor, outputs: Tensor) -> None:
        kept = inputs.detach().to(outputs.dtype)
        if outputs.requires_grad:
            outputs.register_hook(lambda gradient: observe(matrix, expert, kept, gradient))

    def tap_kv(states: Tensor) -> Tensor:
        cached, kept = states.clone(), states.detach()  # only the cache's readers count
        if observe_kv and cached.requires_grad:
            cached.register_hook(lambda gradient: observe_kv(kept, gradient))
        return cached

    def halved() -> torch.autocast:
        is_bfloat16 = next(iter(model.matrices.values())).values.dtype == torch.bfloat16
        return torch.autocast(model.device.type, torch.bfloat16, enabled=is_bfloat16)

    origin = torch.zeros((), device=model.device, requires_grad=True)
    with torch.enable_grad(), model.tapping(tap, matrices):
        with halved(), model.adding_to_inputs(origin):
            hidden = model.head_inputs(batch, cast_kv=tap_kv if observe_kv else None)
        pieces = [piece.requires_grad_() for piece in hidden.detach().split(LOGIT_ROWS)]
        for piece in pieces:
            with halved():
                logits = model.logits(piece)
            logits.backward(_label_noise(logits.detach(), generator))
        hidden.backward(torch.cat([piece.grad for piece in pieces if piece.grad is not None]))


def _label_noise(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Noise with the covariance of (a sampled label, one-hot) - p, which is diag(p) - p p'.

    Random signs reach that with every token of the vocabulary at once, where a sampled label
    reaches it through rare large values, so far less text is needed.
    """
    probabilities = logits.float().softmax(-1)
    bits = torch.randint(0, 2, logits.shape, generator=generator, dtype=torch.int8)
    noise = probabilities.sqrt().mul_(bits.mul_(2).sub_(1).to(logits.device))
    return noise.addcmul_(probabilities, noise.sum(-1, keepdim=True), value=-1).to(logits.dtype)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())
