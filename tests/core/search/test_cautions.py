from types import SimpleNamespace

import pytest

from mpconsole.core.measure.protocol import Measurement, Summary
from mpconsole.core.measure.validation import AsDevice, validation
from mpconsole.core.search.cautions import cautions
from mpconsole.core.search.ladder import LadderPoint
from mpconsole.core.search.results import TrialRow
from mpconsole.core.search.spec import SearchSpec


def held_out(*windows):
    summary = Summary(min(windows), min(windows), 0, sum(windows) / len(windows), max(windows))
    return validation(Measurement(summary, summary, 0.02, windows), "top1_p5", None)


def said(accuracies, holdout=None, real=None, **settings):
    spec = SearchSpec(model="model", **settings)
    readings = [
        SimpleNamespace(accuracy=value, values={"top1_p5": value}, lowered_share=float(step > 0))
        for step, value in enumerate(accuracies)
    ]
    rows = [TrialRow(None, LadderPoint(0), reading, True) for reading in readings]
    threshold = spec.goal.threshold(readings[0])
    record = SimpleNamespace(
        spec=spec,
        goal=spec.goal,
        start=None,
        shown_threshold=threshold,
        rows=rows,
        best=rows[-1],
        baseline=accuracies[0],
        threshold=threshold,
        validation=holdout,
        as_device=real,
        ladder=None,
        state=SimpleNamespace(id=7),
    )
    return " ".join(cautions(record))


def test_a_hold_out_that_misses_the_threshold():
    assert "misses the threshold" in said([95, 86], held_out(84.0, 90.0), threshold=85)
    assert said([95, 86], held_out(85.0, 90.0), threshold=85) == ""


def test_a_threshold_finer_than_the_metric():
    assert "less than one token" in said([93.75, 92.19], command="x", relative=0.999)
    assert "90.1 acts as 90.62" in said([93.75, 92.19], command="x", threshold=90.1)
    assert said([93.75, 92.19], command="x", threshold=90) == ""
    assert said([93.71, 92.23], command="x", threshold=90.1) == ""


def test_a_threshold_that_looks_like_a_share():
    assert "use --relative 0.9" in said([93.75, 60.0], threshold=0.9)
    assert "--relative" not in said([0.95, 0.92], command="x", threshold=0.9)


def test_a_winner_that_misses_with_the_devices_products():
    def real(accuracy, baseline=None):
        return AsDevice("HiFi2", accuracy, accuracy, accuracy, 0.1, baseline)

    assert "rerun 7 --set products=device" in said([95, 86], real=real(84), threshold=85)
    assert "threshold of 85.50" in said([95, 86], real=real(84, baseline=95))
    assert said([95, 86], real=real(84, baseline=90)) == ""


def test_the_interval_is_that_of_the_mean_over_windows():
    estimate = held_out(*[80.0, 100.0] * 50).top1_mean  # its standard error is 1
    assert (estimate.value, estimate.low, estimate.high) == pytest.approx((90, 88, 92), abs=0.3)
