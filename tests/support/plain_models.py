"""The emulator's figures, worked out by plain transformers."""

import numpy
import pytest
import torch
import transformers


def plain_network(setup, task):
    auto = getattr(transformers, f"AutoModelFor{task.title()}LM")
    return auto.from_pretrained(setup.model, dtype=torch.float32).eval()


def assert_agrees(measurement, network, rounded, windows, least_kl=1e-4):
    """Against figures worked out from two whole forward passes of plain transformers.

    The measurement is of the first of `windows`.
    """
    windows = windows[: len(measurement.top1)]
    with torch.no_grad():
        expected, got = (
            model(windows.tokens, attention_mask=torch.ones_like(windows.tokens))
            .logits[windows.scored]
            .log_softmax(-1)
            for model in (network, rounded)
        )
    hits = expected.topk(5).indices == got.argmax(-1, keepdim=True)
    top1 = 100 * hits[:, 0].view(len(windows), -1).double().mean(1).numpy()
    assert measurement.top1 == pytest.approx(top1)
    assert numpy.mean(measurement.top5) == pytest.approx(100 * hits.any(-1).double().mean().item())
    kl = (expected.exp() * (expected - got)).sum(-1).mean().item()
    assert numpy.mean(measurement.kl) == pytest.approx(kl, rel=2e-3)
    assert kl > least_kl
    # A row's log-probabilities are its logits less a constant, so they correlate alike.
    pcc = numpy.mean([numpy.corrcoef(*rows)[0, 1] for rows in zip(expected, got, strict=True)])
    assert 1 - numpy.mean(measurement.pcc) == pytest.approx(1 - pcc, rel=5e-3)


def values_of(matrix):
    """[out, in], as the emulator multiplies by it now."""
    return matrix.products([torch.eye(matrix.inputs)])[0].T
