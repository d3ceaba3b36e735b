"""Teacher-forced agreement of rounded models' logits with the unrounded one's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from mpconsole.backends.formats.blocks import cached_rows
from mpconsole.backends.model.blocks import Runner
from mpconsole.backends.model.model import Config
from mpconsole.backends.model.references import Reference
from mpconsole.backends.model.seeds import token_seeds
from mpconsole.backends.model.windows import Windows
from mpconsole.core.errors import RunError
from mpconsole.core.measure.memory import LOGIT_ROWS
from mpconsole.core.precision.inventory import Task

_RULED_OUT = -1e9  # some models give a token that may never come the lowest logit there is
_UNKNOWN = -1  # in place of a token
_LEAST_LENGTH = 1e-12  # logits that are all the same have no direction


class TokenFigures(NamedTuple):
    """Each is [windows, scored tokens]."""

    top1: Tensor  # 1 where the model's choice is the reference's
    top5: Tensor  # or among the reference's first five
    kl: Tensor
    pcc: Tensor
    nll: Tensor  # of the text's own next token; NaN where that is not known
    original_nll: Tensor
    lost: Tensor  # 1 where the model's logits were not finite, and count as a blind guess


def token_figures(
    runner: Runner, config: Config, windows: Windows, lanes: Sequence[Tensor], reference: Reference
) -> list[TokenFigures]:
    """Of each lane.

    `lanes` is what each has brought to the head, which is as `config` sets it for them all. They
    share the work on the reference.
    """
    model = runner.model
    seeds = token_seeds(windows)[windows.scored].to(model.device)
    pieces = [slice(at, at + LOGIT_ROWS) for at in range(0, len(seeds), LOGIT_ROWS)]
    targets = _next_tokens(windows, model.inventory.task).to(model.device)
    figures: list[Tensor] = []
    model.apply(config)
    with runner.holding_heads(len(lanes)) as together:
        for first in range(0, len(pieces), together):
            some = pieces[first : first + together]
            ours = model.logits(
                [head_inputs[piece] for piece in some for head_inputs in lanes],
                [seeds[piece] for piece in some for _ in lanes],
            )
            for piece, expected in zip(some, reference(some), strict=True):
                logits = [next(ours) for _ in lanes]
                if config.in_bfloat16:
                    logits = [each.bfloat16().float() for each in logits]
                figures.append(_compare(logits, expected, targets[piece]))
    by_lane = torch.cat(figures, 1).cpu().double().unflatten(1, (len(windows), -1))
    found = [TokenFigures(*each.unbind(-1)) for each in by_lane]
    for each in found:
        is_finite = each.kl.isfinite().all() and each.pcc.isfinite().all()
        if not is_finite or (each.lost.any() and not config.is_given):
            raise RunError(f"{model.inventory.model} gave logits that are not finite")
    return found


def _next_tokens(windows: Windows, task: Task) -> Tensor:
    """For each scored token. After the last of a run, there may be another text, or none."""
    if task != "causal":
        return torch.full([int(windows.scored.sum())], _UNKNOWN)
    is_known = pad(windows.scored[:, 1:], (0, 1))
    return windows.tokens.roll(-1, 1).where(is_known, _UNKNOWN)[windows.scored]


def _compare(lanes: Sequence[Tensor], expected: Tensor, targets: Tensor) -> Tensor:
    """[lanes, tokens, figures], of logits that are [tokens, vocabulary]."""
    figures = []
    for rows in cached_rows(expected):
        some = _Expected(expected[rows], targets[rows])
        figures.append(torch.stack([some.figures(logits[rows]) for logits in lanes]))
    return torch.cat(figures, 1)


class _Expected:
    """A few tokens' reference logits, with all that does not depend on what they are held to."""

    def __init__(self, logits: Tensor, targets: Tensor) -> None:
        self._logits, self._targets = logits, targets
        self._choice = _choices(logits)
        self._log_p = logits.log_softmax(-1)
        self._p = logits.softmax(-1)
        self._nll = self._nll_by(self._log_p)
        self._possible = logits.amin(0) >= _RULED_OUT if logits.amin() < _RULED_OUT else None
        self._direction = self._directions(logits)

    def figures(self, logits: Tensor) -> Tensor:
        """For each token, in the order of `TokenFigures`."""
        log_q = logits.log_softmax(-1)
        if (is_lost := log_q[:, 0].isnan()).any():  # one NaN among the logits reaches them all
            logits = logits.masked_fill(is_lost[:, None], 0)
            log_q = logits.log_softmax(-1)
        nll = self._nll_by(log_q)
        chosen = _choices(logits)
        is_first = chosen == self._choice
        # Counting those that beat it is far quicker than finding the first five.
        its_logit = self._logits.gather(1, chosen[:, None])
        in_five = is_first if is_first.all() else (self._logits > its_logit).sum(-1) < 5
        # A token that both models rule out gives 0 x (inf - inf).
        kl = torch.sub(self._log_p, log_q, out=log_q).mul_(self._p).nansum(-1).clamp_(min=0)
        # As a distance between unit vectors, Pearson's correlation keeps its digits near 1.
        apart = self._directions(logits).sub_(self._direction)
        pcc = 1 - torch.linalg.vector_norm(apart, dim=-1).square_() / 2
        return torch.stack([is_first, in_five, kl, pcc, nll, self._nll, is_lost], -1)

    def _nll_by(self, log_probabilities: Tensor) -> Tensor:
        known = self._targets.clamp(0, log_probabilities.shape[1] - 1)
        nll = -log_probabilities.gather(1, known[:, None])[:, 0]
        return nll.masked_fill_(known != self._targets, torch.nan)

    def _directions(self, logits: Tensor) -> Tensor:
        """Each row less its mean, at a length of 1."""
        if self._possible is not None:
            logits = logits[:, self._possible]
        centred = logits - logits.mean(-1, keepdim=True)
        lengths = torch.linalg.vector_norm(centred, dim=-1, keepdim=True)
        return centred.div_(lengths.clamp_(min=_LEAST_LENGTH))


def _choices(logits: Tensor) -> Tensor:
    """As on a device, one token is chosen even where bf16 logits tie: the first."""
    if logits.is_cpu:  # NumPy's is vectorised, and torch's is not
        return torch.from_numpy(logits.numpy().argmax(-1))
    return logits.argmax(-1)
