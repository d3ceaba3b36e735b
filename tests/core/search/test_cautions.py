from types import SimpleNamespace

from mpconsole.core.search.ladder import Ladder, Rung
from mpconsole.core.search.report.cautions import cautions
from support.searching import search


def said(accuracies, **settings):
    ladder = Ladder((Rung("only", ("weight",), 1.0, 1.0),))
    run = search(ladder, lambda point: accuracies[point.step], **settings)
    results = SimpleNamespace(
        spec=run.spec,
        goal=run.spec.goal,
        study=run.study,
        best=run.strategy.winner,
        baseline=accuracies[0],
        ladder=ladder,
        misses=run.study.misses,
    )
    return " ".join(cautions(results))


def test_a_threshold_finer_than_the_metric():
    assert "less than one token" in said([93.75, 92.19], command="x", relative=0.999)
    assert "90.1 acts as 90.62" in said([93.75, 92.19], command="x", threshold=90.1)
    assert said([93.75, 92.19], command="x", threshold=90) == ""
    assert said([93.71, 92.23], command="x", threshold=90.1) == ""


def test_a_threshold_that_looks_like_a_share():
    assert "use --relative 0.9" in said([93.75, 60.0], threshold=0.9)
    assert "--relative" not in said([0.95, 0.92], command="x", threshold=0.9)
