import math

import pytest

from mpconsole.core.streams.failures import Asserted, FailureRecogniser
from mpconsole.core.streams.figures import FigureRecogniser, last_values
from mpconsole.core.streams.parser import StreamParser


def events(text, *extra):
    parser = StreamParser(extra)
    return parser.feed(text.encode()) + parser.finish()


def test_tt_xlas_lines_need_no_flag():
    log = (
        "| Avg. samples per second: 41.2345\n| CPU samples per second: 2.0\n| TTFT (ms): 1.2e+02\n"
        "Prefill PCC=0.991234, rel_l2=1.234567e-02, Required=0.94\n"
        "First decode PCC=0.987654, rel_l2=2.345678e-02, Required=0.94\n"
    )
    assert last_values(events(log)) == {
        "tokens_per_second": 41.2345,
        "ttft_ms": 120,
        "prefill_pcc": 0.991234,
        "decode_pcc": 0.987654,
        "pcc": 0.987654,
    }
    assert math.isnan(last_values(events(log.replace("0.987654", "nan")))["pcc"])


@pytest.mark.parametrize(
    "line",
    [
        "PCC verification passed with PCC=0.950000",
        "E   AssertionError: PCC comparison failed. PCC=0.950000, Required=0.99",
        "PCC comparison failed. Calculated: pcc=0.95. Required: pcc=0.99.",
    ],
)
def test_its_other_benchmarks_pcc(line):
    assert last_values(events(line)) == {"pcc": 0.95}


def test_an_own_figure_is_its_last_value_before_pytest_quotes_the_source():
    log = "pcc=0.1\n" * 5000 + "pcc=0.95, fps 12,345.5.\n=== FAILURES ===\n  check(min_pcc=0.99)\n"
    own = FigureRecogniser({"pcc": r"pcc=(\S+)", "fps": r"fps (\S+)", "absent": "(never)"})
    assert last_values(events(log, own)) == {"pcc": 0.95, "fps": 12345.5}


@pytest.mark.parametrize(
    ("line", "failed"),
    [
        ("AssertionError", True),
        ("E       assert 0.95 >= 0.99", True),
        ("E   Failed: too low", True),
        ("FAILED test_a.py::test_a - assert 0.9 > 0.99", True),
        ("test_a.py:7: AssertionError", True),
        ("    assert pcc >= 0.99", False),
        ("    except AssertionError:", False),
        ("E   Failed: Timeout >300.0s", False),
    ],
)
def test_a_failed_assertion(line, failed):
    assert any(isinstance(e, Asserted) for e in events(line, FailureRecogniser())) == failed
