"""Whether intervals hold the truth as often as they say, on made-up windows."""

import numpy as np
import pytest

from mpconsole.core.measure.protocol import Measurement
from mpconsole.core.measure.reading import Windows
from mpconsole.core.measure.resampling import interval

TOKENS = 64


def drawn(generator, count):
    """Windows differ, and their tokens' KL has a long tail, as real ones do."""
    kl = generator.lognormal(0, 0.3, (count, 1)) * generator.lognormal(-2, 1, (count, TOKENS))
    return kl, generator.normal(3, 0.4, count)


def windows_of(kl, nll):
    same = (50.0,) * len(kl)
    by_token = tuple(map(tuple, kl.tolist()))
    measured = Measurement(
        same, same, tuple(kl.mean(1)), (), 160, nll=tuple(nll), token_kl=by_token
    )
    return Windows.joined([measured], TOKENS)


@pytest.mark.parametrize("count", [3, 8, 32])
@pytest.mark.parametrize("figure", ["kl", "kl_p99", "perplexity"])
def test_an_interval_holds_the_truth(figure, count):
    generator = np.random.default_rng(0)
    kl, nll = drawn(generator, 20_000)
    truth = {"kl": kl.mean(), "kl_p99": np.percentile(kl, 99), "perplexity": np.exp(nll.mean())}
    intervals = [interval(windows_of(*drawn(generator, count)), figure) for _ in range(100)]
    assert sum(low <= truth[figure] <= high for low, high in intervals) >= 86


def test_the_tail_of_an_unchanged_model_is_small_and_zero():
    windows = windows_of(np.zeros((32, TOKENS)), np.ones(32))
    assert sum(map(len, windows.kl_tails)) == 1
    assert (windows.figures()["kl_p99"], *interval(windows, "kl_p99")) == (0, 0, 0)
