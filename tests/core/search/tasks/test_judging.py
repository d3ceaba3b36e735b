"""From files like lm-eval's to verdicts."""

import itertools
import math

import numpy as np
import pytest

from mpconsole.core.errors import RunError
from mpconsole.core.search.tasks.judging import judge
from mpconsole.core.search.tasks.samples import Metric, Samples, Task, read_samples
from support.lm_eval_stand_in import accuracy, sample, write_output


@pytest.fixture
def judged(tmp_path):
    folders = (tmp_path / str(number) for number in itertools.count())

    def judged(original, checkpoint, tolerances=None, **summary):
        sides = []
        for tasks in (original, checkpoint):
            write_output(folder := next(folders), tasks, **summary)
            sides.append(read_samples(folder))
        return judge(*sides, tolerances or {})

    return judged


def flips(documents, lost, won, name="a"):
    both = (documents - lost - won) // 2
    rest = [1] * both + [0] * (documents - lost - won - both)
    before, after = [1] * lost + [0] * won + rest, [0] * lost + [1] * won + rest
    return {name: accuracy(before)}, {name: accuracy(after)}


def merged(*pairs):
    return [{k: v for tasks in side for k, v in tasks.items()} for side in zip(*pairs, strict=True)]


def text(log_likelihoods, words=10):
    samples = [
        sample(number, word_perplexity=[each, words], bits_per_byte=[each, 5 * words])
        for number, each in enumerate(log_likelihoods)
    ]
    mean = float(np.mean(log_likelihoods)) / words
    totals = {"word_perplexity,none": math.exp(-mean), "bits_per_byte,none": -mean / math.log(32)}
    return {"text": (samples, totals)}


LOWER = {"higher_is_better": {"word_perplexity": False, "bits_per_byte": False}}


def test_pairs_show_a_loss_that_the_totals_would_hide(judged):
    (score,) = judged(*flips(1000, 14, 1))
    assert (score.verdict, score.test, score.lost, score.won) == ("worse", "mcnemar", 14, 1)
    assert score.change == pytest.approx(-1.3)
    assert score.interval[0] < -1.3 < score.interval[1] < 0
    assert score.first_lost[:2] == (("a", 0), ("a", 1))
    assert score.scores_text == "50.6 → 49.3"
    assert score.miss == "a acc is worse by 1.3 points (14 documents lost, 1 won)"


@pytest.mark.parametrize(
    ("documents", "lost", "won", "tolerance", "verdict"),
    [
        (5000, 150, 100, None, "worse"),
        (5000, 150, 100, 2, "passes"),
        (5000, 150, 100, 1, "too_few"),
        (5000, 300, 100, 2, "worse"),
        (5000, 100, 300, None, "passes"),
        (1000, 0, 0, None, "passes"),
        (40, 0, 0, None, "too_few"),
        (40, 5, 0, None, "too_few"),
        (40, 6, 0, None, "worse"),
    ],
)
def test_the_verdict(judged, documents, lost, won, tolerance, verdict):
    (score,) = judged(*flips(documents, lost, won), {"a": tolerance})
    assert score.verdict == verdict


def test_a_glob_and_a_tag_pass_their_tolerance_on(judged):
    sides = merged(*(flips(40, 0, 0, name) for name in ("arc_easy", "piqa", "tagged")))
    scores = judged(*sides, {"arc_*": 1, "piqa": None, "a_tag": 3})
    assert [each.tolerance for each in scores] == [1, None, 3]


def test_a_group_pools_its_tasks_at_any_depth(judged):
    sides = merged(*(flips(40, 3, 0, name) for name in "abc"))
    assert {each.verdict for each in judged(*sides)} == {"too_few"}
    (pooled,) = judged(*sides, groups={"all": ["some", "c"], "some": ["a", "b"], "c": []})
    assert (pooled.task, pooled.subtasks, pooled.documents, pooled.lost) == ("all", 3, 120, 9)
    assert pooled.verdict == "worse"


def test_each_filter_is_judged_apart(judged):
    def side(strict):
        samples = [sample(number, "strict", acc=strict) for number in range(20)]
        samples += [sample(number, "loose", acc=1) for number in range(20)]
        return {"a": (samples, {"acc,strict": strict, "acc,loose": 1})}

    scores = judged(side(1), side(0))
    assert [(each.name, each.lost) for each in scores] == [
        ("a acc (strict)", 20),
        ("a acc (loose)", 0),
    ]


def test_a_repeated_document_is_no_further_evidence(judged):
    def side(right):
        samples = [sample(0, acc=right)] * 10 + [sample(n, acc=1) for n in range(1, 11)]
        return {"a": (samples, {"acc,none": (1 + right) / 2})}

    (score,) = judged(side(1), side(0))
    assert (score.documents, score.lost, score.checkpoint, score.p) == (11, 1, 0.5, 1)


def test_the_order_of_the_samples_does_not_matter(judged):
    samples, totals = accuracy([1] * 20 + [0] * 20)
    (score,) = judged({"a": (samples, totals)}, {"a": (samples[::-1], totals)})
    assert (score.lost, score.won) == (0, 0)


def test_perplexity_is_worse_when_it_rises_and_goes_by_percent(judged):
    before = np.linspace(-40, -20, 30)
    after = before - 0.3 + np.resize([0.02, -0.02], 30)
    words, bits = judged(text(before), text(after), **LOWER)
    assert (words.verdict, bits.verdict, words.unit, words.lost) == ("worse", "worse", "%", 30)
    assert words.original == pytest.approx(math.exp(3))
    assert (words.change, bits.change) == pytest.approx((100 * math.expm1(0.03), 1))
    assert words.interval[0] < words.change < words.interval[1]
    allowed = judged(text(before), text(after), {"text": 2}, **LOWER)
    assert [each.verdict for each in allowed] == ["worse", "passes"]
    assert {each.verdict for each in judged(text(after), text(before), **LOWER)} == {"passes"}


def test_an_error_rate_is_worse_when_it_rises(judged):
    lower = {"higher_is_better": {"acc": False}}
    assert judged(*flips(1000, 0, 20), **lower)[0].verdict == "worse"
    assert judged(*flips(1000, 20, 0), **lower)[0].verdict == "passes"


def test_a_checkpoint_that_gives_nan_is_worse(judged):
    words, _ = judged(text([-30.0] * 5), text([-30.0] * 4 + [math.nan]), **LOWER)
    assert (words.verdict, words.scores_text) == ("worse", "20.09 → NaN")
    assert "not a finite number" in words.miss


def test_a_list_of_tests_for_each_document_is_graded(judged):
    def side(last):
        samples = [sample(number, acc=[True, True, True, last]) for number in range(12)]
        return {"a": (samples, {"acc,none": (3 + last) / 4})}

    (score,) = judged(side(True), side(False))
    assert (score.verdict, score.test, score.change) == ("worse", "sign_flip", -25)


@pytest.mark.parametrize("value", [["the answer", "its answer"], [1, 0]])
def test_a_score_of_the_whole_corpus_is_shown_and_not_judged(judged, value):
    def side(total):
        return {"a": ([sample(n, bleu=value) for n in range(30)], {"bleu,none": total})}

    (score,) = judged(side(31.5), side(12.0), higher_is_better={"bleu": True})
    assert (score.verdict, score.scores_text, score.p) == ("not_judged", "31.5 → 12", None)


def test_both_sides_must_have_seen_the_same_prompts(judged):
    samples, totals = accuracy([1, 0, 1])
    other = [samples[0] | {"prompt_hash": "other"}, *samples[1:]]
    with pytest.raises(RunError, match="2 have the same prompt"):
        judged({"a": (samples, totals)}, {"a": (other, totals)})


def test_an_equal_checkpoint_is_called_worse_on_any_of_eight_tasks_less_than_once_in_twenty():
    chance = np.random.default_rng(0)

    def side(ease):
        tasks = {}
        for name, chances in ease.items():
            right = chance.random(len(chances)) < chances
            values = {str(number): (float(each), 1.0) for number, each in enumerate(right)}
            common = {"reported": right.mean(), "higher_is_better": True, "scales": ["mean"]}
            metric = Metric(name="acc", filter="none", values=values, **common)
            tasks[name] = Task(dict.fromkeys(values, 0), "", [metric])
        return Samples(tasks, {})

    ease = {str(task): chance.beta(0.5, 0.5, 150) for task in range(8)}
    runs = [judge(side(ease), side(ease), {}) for _ in range(300)]
    assert np.mean([any(each.verdict == "worse" for each in run) for run in runs]) <= 0.05
    # Judged one by one, they would raise an alarm far more often.
    assert np.mean([any(each.interval[1] < 0 for each in run) for run in runs]) > 0.08
