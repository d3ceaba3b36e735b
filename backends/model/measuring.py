"""Teacher-forced agreement of the rounded model with the unrounded one."""

import msgspec
import numpy
import torch
from torch import Tensor

from mpconsole.backends.model.model import LOGIT_ROWS, LoadedModel
from mpconsole.backends.model.shortcuts import Shortcuts
from mpconsole.backends.serving import progress
from mpconsole.core.errors import RunError
from mpconsole.core.measure.protocol import Measurement, Summary

_COMPARED_ROWS = 8  # few enough for their logits to stay in the processor's cache


def measure(model: LoadedModel, shortcuts: Shortcuts, reference: Tensor) -> Measurement:
    """The model as it is now, against `reference`, the unrounded model's head inputs."""
    unrounded_head = model.unrounded_head()
    step = _COMPARED_ROWS if model.device.type == "cpu" else LOGIT_ROWS
    figures: list[Tensor] = []
    done = 0
    progress("measuring", 0, len(reference))
    for head_inputs in shortcuts.head_inputs():
        for piece in head_inputs.split(LOGIT_ROWS):
            expected = model.logits(reference[done : done + len(piece)], unrounded_head)
            figures += map(_compare, model.logits(piece).split(step), expected.split(step))
            done += len(piece)
        progress("measuring", done, len(reference))
    by_window = torch.cat(figures).cpu().double().view(len(shortcuts.windows), -1, 3).mean(1)
    if not by_window.isfinite().all():
        raise RunError(f"{model.inventory.model} gave logits that are not finite")
    top1, top5, kl = by_window.T
    return Measurement(
        top1=_summary(100 * top1),
        top5=_summary(100 * top5),
        kl=kl.mean().item(),
        window_top1=tuple((100 * top1).tolist()),
    )


def result_lines(measurement: Measurement) -> str:
    """As tt-xla's accuracy test prints them, and then the KL divergence."""
    lines = [f"Token accuracy over {len(measurement.window_top1)} users:"]
    for name, summary in (("TOP1", measurement.top1), ("TOP5", measurement.top5)):
        figures = (f"{key}={value:.2f}%" for key, value in msgspec.structs.asdict(summary).items())
        lines.append(f"  {name} — {'  '.join(figures)}")
    return "\n".join([*lines, f"  KL {measurement.kl:.5f} nats a token (emulated)"])


def _compare(logits: Tensor, expected: Tensor) -> Tensor:
    """A row a token: whether the expected choice is first, whether in the first five, and KL."""
    log_p, log_q = expected.log_softmax(-1), logits.log_softmax(-1)
    chosen = logits.gather(-1, expected.max(-1, keepdim=True).indices)
    ahead = (logits - chosen).sign_().clamp_(min=0).sum(-1)
    p = log_p.exp()
    # A token that both models rule out gives 0 x (inf - inf).
    kl = log_p.sub_(log_q).mul_(p).nansum(-1).clamp_(min=0)
    kl = kl.masked_fill(log_q.amax(-1).isnan(), torch.nan)
    return torch.stack([ahead < 1, ahead < 5, kl], -1)


def _summary(percentages: Tensor) -> Summary:
    values = percentages.numpy()
    least, p5, median, most = numpy.percentile(values, [0, 5, 50, 100]).tolist()
    return Summary(least, p5, median, float(values.mean()), most)
