"""The roof, on a simulated device with a cache."""

import pytest
import torch

from mpconsole.backends.bench import peaks
from mpconsole.core.bench.work import Work

CPU = torch.device("cpu")


def true_bandwidth(size):
    """Each launch takes 2 µs, and 16 MB of cache is ten times as fast as the memory."""
    return size / (2e-6 + size / (200e9 if size <= 16e6 else 20e9))


def share_of_roof(roofs, size):
    rate = true_bandwidth(size)
    found = roofs.above(Work(dtype="float32", memory=size, moved=size), 1e3 * size / rate)
    return rate / found.bytes_per_second


def test_each_size_has_the_roof_of_the_cache_that_holds_it(monkeypatch):
    monkeypatch.setattr(peaks, "bytes_per_second", lambda size, _: true_bandwidth(size))
    roofs = peaks.Roofs(CPU)
    shares = {size: share_of_roof(roofs, size) for size in (100, 5e5, 8e6, 15e6, 1e8, 1e10)}
    assert max(shares.values()) < 1.05
    assert min(shares[8e6], shares[1e8], shares[1e10]) > 0.95


def test_a_peak_that_was_measured_in_a_burst_is_measured_again_but_not_for_ever(monkeypatch):
    rates, asked = iter([1e9, 1e12]), []
    monkeypatch.setattr(peaks, "flops_per_second", lambda *_: asked.append(1) or next(rates, 1e9))
    monkeypatch.setattr(peaks, "bytes_per_second", lambda *_: 1e9)
    roofs, product = peaks.Roofs(CPU), Work(dtype="float32", memory=1, moved=1, flops=10**9)

    assert roofs.above(product, 2).flops_per_second == 1e12
    assert {roofs.above(product, 0.1).flops_per_second for _ in range(20)} == {1e12}
    assert len(asked) < 10


def test_an_emulated_format_has_the_roof_of_the_one_that_is_multiplied(monkeypatch):
    timed = []
    monkeypatch.setattr(peaks, "_best_ms", lambda workload, _: timed.append(workload) or 100)
    assert peaks.flops_per_second("float8", CPU) == pytest.approx(2 * 256**3 / 0.1)
    assert [workload.implementation for workload in timed] == ["torch.mm"]
