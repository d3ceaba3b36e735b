"""Evals side by side."""

import re

from msgspec.structs import replace

from mpconsole.core.measure.blame import Blame, Part
from mpconsole.core.measure.breakdown import Slice
from mpconsole.core.measure.checkpoints import Described, StoredAs
from mpconsole.core.measure.validation import Interval
from mpconsole.core.runs import results
from mpconsole.core.search.comparison import eval_comparison
from mpconsole.core.search.gate import EvalResults
from mpconsole.core.search.spec import EvalSpec
from mpconsole.tui.cli.compare import print_comparison
from support.stored_evals import MODEL, TEXT, emulated
from support.stored_runs import stored_run


def checkpoint(path, method, size, bits, kl, status="done", broken=""):
    formats = {
        w.name: StoredAs(f"int{bits if w.role == 'down' else 4}", bits) for w in MODEL.weights
    }
    figures = {"perplexity": (20 + kl, 1.5), "kl_p99": (kl, 0.1), "greedy_tokens": (12 / kl, 2)}
    intervals = {name: Interval(v, v - margin, v + margin) for name, (v, margin) in figures.items()}
    names = [weight.name for weight in MODEL.weights]
    parts = Part(members={names[6]: 0.03}, broken=broken), Part(members={names[0]: 0.01})
    return emulated(
        kl,
        status=status,
        settings={"checkpoint": path, "require": ("kl<=0.1",), "against": None},
        given_checkpoint=Described(
            path=path, digest="", method=method, bytes=size, formats=formats
        ),
        breakdown=[Slice(by="corpus", name=TEXT.name, windows=32, figures=intervals)],
        blame=Blame(parts=parts),
    )


def compared(states):
    return results.compare(states, eval_comparison([EvalResults(state) for state in states]))


def test_checkpoints_go_side_by_side_in_80_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    states = [
        checkpoint("/c/gptq/out", "GPTQ", 120_000_000, 8, 1.0),
        checkpoint("/c/awq/out", "AWQ", 110_000_000, 8, 1.01),
        checkpoint("/c/a-very-long-name-of-it/out", "GGUF", 90_000_000, 4, 3.0, "unmet", "scales"),
    ]

    def printed(states):
        print_comparison(compared(states), [results.caption(state) for state in states])
        return capsys.readouterr().out

    text, comparison = printed(states), compared(states)

    for row in (
        r"checkpoint +gptq/out +awq/out +a-very-long-",
        r"method +GPTQ +AWQ +GGUF",
        r"verdict +passed +passed +FAILED",
        r"whole model +120 MB +110 MB",
        r"perplexity, emulated +21.00 ±1.50 +21.01 ±1.50",
        r"greedy tokens, emulated +12.0 ±2.0",
        r"KL +- +same \(\+1.0 %\) +worse \(\+200.0 %\)",
        r"worst part +layers.0.mlp.",
        r"its share of the KL +75.0 %",
        r"broken parts +0 +0 +1",
        r"mlp.down_proj, layers.* +int8 +int8 +int4",
        r"KL, emulated +● run 1",
    ):
        assert re.search(row, text), f"{row}\n{text}"
    assert "q_proj" not in text
    many = printed(states * 2)
    assert max(map(len, (text + many).splitlines())) <= 80 and many.count("method") == 2
    kl = comparison.parts["against the first"][0]
    assert [each and each["verdict"] for each in kl.values] == [None, "same", "worse"]
    assert [size for ((size, _),) in comparison.curves.points] == [120, 110, 90]


def test_runs_on_other_text_or_with_no_result_compare_without_a_verdict():
    empty = stored_run(EvalSpec(model="a/b"), "failed")
    states = [emulated(), emulated(intake=replace(TEXT, digest="b")), empty]
    (line,) = compared(states).parts["against the first"]
    assert line.texts == ["", "another model, text or test", "no result"]
    assert "against the first" not in compared(states[::-1]).parts
