import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpconsole.core.streams.accuracy import Top1, Top5, Unusable
from mpconsole.core.streams.failures import FailureRecogniser, NotRun
from mpconsole.core.streams.figures import Matched, PatternRecogniser
from mpconsole.core.streams.lines import printable
from mpconsole.core.streams.overrides import Overrides
from mpconsole.core.streams.parser import StreamParser, parse_file
from support.commands import document

STREAMS = Path(__file__).parents[2] / "cases" / "streams"
EXPECTED = json.loads((STREAMS / "expected.json").read_text())
LOGS = [(STREAMS / name).read_bytes() + b"\n" for name in EXPECTED]
RESULT = b"TOP1 - min=1.00%  p5=2.00%  median=3.00%  mean=4.00%  max=5.00%"


def parsed(*chunks):
    parser = StreamParser()
    return [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish()


@pytest.mark.parametrize("name", EXPECTED)
def test_saved_logs(name):
    events = [e for e in document("parse", STREAMS / name) if e["kind"] in ("top1", "autotune")]
    assert len(events) == len(EXPECTED[name])
    for event, expected in zip(events, EXPECTED[name], strict=True):
        assert {field: event[field] for field in expected} == expected


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(LOGS) | st.binary(), max_size=6), st.data())
def test_any_cut_gives_the_same_events(parts, data):
    stream = b"".join(parts)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)), max_size=8)))
    chunks = [stream[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert parsed(*chunks) == parsed(stream)


def test_a_result_at_either_end_of_a_megabyte_line():
    dots = [b"." * 300_000] * 10
    assert parsed(*dots, RESULT) == parsed(RESULT + b" ", *dots) == [Top1(1, 2, 3, 4, 5)]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-8-sig"])
def test_a_log_saved_on_windows(tmp_path, encoding):
    (tmp_path / "log").write_bytes(f"{RESULT.decode()}\r\n".encode(encoding))
    assert list(parse_file(tmp_path / "log")) == [Top1(1, 2, 3, 4, 5)]


def test_no_escape_survives():
    assert printable("\x1b]52;c;ZXZpbA==\x07a\x1b[31mb\x9b\x08\x1b") == "ab"


@pytest.mark.parametrize("zeros", [100, 101, 102, 103, 5000])
def test_a_log_that_was_truncated_under_its_writer_is_still_utf8(tmp_path, zeros):
    (log := tmp_path / "rotated.log").write_bytes(bytes(zeros) + b"\nTop1 Accuracy: 91.5%\n")
    assert [event.mean for event in parse_file(log)] == [91.5]


@pytest.mark.parametrize(
    ("line", "events"),
    [
        (
            "Token accuracy: TOP1=81.25%, TOP5=96.88%",
            [Top1(mean=81.25, users=1), Top5(mean=96.88, users=1)],
        ),
        ("  TOP1 — min=nan%  p5=nan%  median=nan%", [Unusable("nan")]),
        ("Top1 Accuracy: nan%, Top5 Accuracy: 0.00%", [Unusable("nan")]),
        ("PCC: 0.98523417.", [Matched(0.98523417)]),
        ("PCC: 9.85e-01", [Matched(0.985)]),
        ("PCC: 250", [Unusable("250")]),
        ("INFO Applied 160 per-tensor weight dtype override(s)", [Overrides(160, None)]),
        ("""f"Weight dtype override pattern '{pattern}' did not match any \"""", []),
        ("==== 1 skipped in 0.01s ====", [NotRun("skipped")]),
        ("XFAIL t.py::test[a-b] - low PCC\n1 xfailed in 2.1s", [NotRun("xfailed", "low PCC")]),
    ],
)
def test_lines_of_a_users_test(line, events):
    parser = StreamParser([PatternRecogniser("PCC: ([0-9.]+)"), FailureRecogniser()])
    assert parser.feed(line.encode()) + parser.finish() == events
