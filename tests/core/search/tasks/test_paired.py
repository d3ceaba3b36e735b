"""The paired tests, against SciPy's and by simulation."""

import numpy as np
import pytest
from scipy import stats

from mpconsole.core.search.tasks.paired import flips_loss, graded_loss, holm


@pytest.mark.parametrize(("lost", "won"), [(6, 0), (12, 3), (120, 90), (1, 0)])
def test_flips_get_mcnemars_exact_p(lost, won):
    expected = stats.binomtest(lost, lost + won).pvalue
    assert flips_loss(lost, won, 1000, 0).p == pytest.approx(expected)


def test_a_gain_is_no_evidence_of_a_loss():
    assert flips_loss(0, 50, 100, 0).p == flips_loss(0, 0, 100, 0).p == 1


@pytest.mark.parametrize(("lost", "won"), [(0, 0), (1, 0), (0, 1), (40, 0), (0, 40), (20, 20)])
@pytest.mark.parametrize("margin", [0, 0.02, 1])
def test_an_interval_holds_the_change_at_every_extreme(lost, won, margin):
    loss = flips_loss(lost, won, 40, margin)
    assert -1 <= loss.low <= loss.mean <= loss.high <= 1
    assert loss.high - loss.low > 0.05
    assert 0 < loss.p <= 1


@pytest.mark.parametrize("documents", [30, 300, 3000])
@pytest.mark.parametrize(("margin", "won"), [(0, 0.05), (0.02, 0), (0.02, 0.05), (0.1, 0.01)])
def test_a_loss_of_just_the_margin_is_seldom_called_more(documents, margin, won):
    chances = [won + margin, won, 1 - 2 * won - margin]
    drawn = np.random.default_rng(0).multinomial(documents, chances, 1000)[:, :2]
    outcomes, counts = np.unique(drawn, axis=0, return_counts=True)
    losses = [flips_loss(int(lost), int(won), documents, margin) for lost, won in outcomes]
    assert np.average([loss.p <= 0.05 for loss in losses], weights=counts) <= 0.04
    assert np.average([loss.low <= margin <= loss.high for loss in losses], weights=counts) >= 0.94


def test_the_sign_flip_test_is_scipys_and_the_interval_students():
    losses = np.random.default_rng(1).normal(0.6, 1, 12)
    loss = graded_loss(losses, np.ones(12), 0, 10_000, is_share=False)
    exact = stats.permutation_test([losses], np.sum, permutation_type="samples")
    assert loss.p == pytest.approx(exact.pvalue)
    interval = stats.ttest_1samp(losses, 0).confidence_interval()
    assert (loss.low, loss.high) == pytest.approx(interval)


def test_on_right_and_wrong_answers_the_sign_flip_test_is_mcnemars():
    losses = np.repeat([1.0, -1.0, 0.0], [30, 15, 55])
    graded = graded_loss(losses, np.ones(100), 0, 100_000, is_share=True)
    assert graded.p == pytest.approx(flips_loss(30, 15, 100, 0).p, rel=0.1)


@pytest.mark.parametrize("margin", [0, 0.05])
def test_graded_scores_with_long_tails_seldom_raise_a_false_alarm(margin):
    chance = np.random.default_rng(2)
    alarms = []
    for _ in range(600):
        words = chance.integers(5, 500, 40).astype(float)
        losses = margin * words + np.sqrt(words) * chance.standard_t(3, 40)
        alarms.append(graded_loss(losses, words, margin, 999, is_share=False).p <= 0.05)
    assert np.mean(alarms) <= 0.05


def test_holms_adjustment():
    assert holm([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])
