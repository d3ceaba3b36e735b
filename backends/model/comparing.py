"""Teacher-forced agreement of the rounded model's logits with the unrounded one's."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from mpconsole.backends.model.blocks import Lane, Runner
from mpconsole.backends.model.references import Reference
from mpconsole.core.errors import RunError
from mpconsole.core.measure.memory import LOGIT_ROWS

_COMPARED_ROWS = 8  # few enough for their logits to stay in the processor's cache
_RULED_OUT = -1e9  # some models give a token that may never come the lowest logit there is


def token_figures(runner: Runner, lane: Lane, head_inputs: Tensor, reference: Reference) -> Tensor:
    """[windows, scored tokens, 4]: TOP1, TOP5, KL and PCC."""
    model = runner.model
    figures: list[Tensor] = []
    step = _COMPARED_ROWS if model.device.type == "cpu" else LOGIT_ROWS
    pieces = [slice(at, at + LOGIT_ROWS) for at in range(0, len(head_inputs), LOGIT_ROWS)]
    model.apply(lane.config)
    with runner.holding_heads() as together:
        for first in range(0, len(pieces), together):
            some = pieces[first : first + together]
            ours = model.logits([head_inputs[piece] for piece in some])
            for logits, expected in zip(ours, reference(some), strict=True):
                figures += map(_compare, logits.split(step), expected.split(step))
    by_token = torch.cat(figures).cpu().double().view(len(lane.windows), -1, 4)
    if not by_token.isfinite().all():
        raise RunError(f"{model.inventory.model} gave logits that are not finite")
    return by_token


def _compare(logits: Tensor, expected: Tensor) -> Tensor:
    """A row a token: whether its choice is the expected one, or among the expected five; KL; PCC.

    As on a device, one token is chosen even where bf16 logits tie.
    """
    log_p, log_q = expected.log_softmax(-1), logits.log_softmax(-1)
    chosen = logits.max(-1).indices
    is_first = chosen == expected.max(-1).indices
    in_five = is_first.clone()
    missed = ~is_first  # few, and sorting is slow
    five = expected[missed].topk(min(5, expected.shape[1])).indices
    in_five[missed] = (five == chosen[missed, None]).any(-1)
    p = log_p.exp()
    # A token that both models rule out gives 0 x (inf - inf).
    kl = log_p.sub_(log_q).mul_(p).nansum(-1).clamp_(min=0)
    kl = kl.masked_fill(log_q.amax(-1).isnan(), torch.nan)
    return torch.stack([is_first, in_five, kl, _correlation(logits, expected)], -1)


def _correlation(logits: Tensor, expected: Tensor) -> Tensor:
    """Pearson's, of each row. As a distance between unit vectors, it keeps its digits near 1."""
    if expected.amin() < _RULED_OUT:
        possible = expected.amin(0) >= _RULED_OUT
        logits, expected = logits[:, possible], expected[:, possible]
    ours, theirs = (normalize(rows - rows.mean(-1, keepdim=True)) for rows in (logits, expected))
    return 1 - ours.sub_(theirs).square_().sum(-1) / 2
