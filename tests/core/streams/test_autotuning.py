import json
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpconsole.core.streams.autotuning import NoWinner, Winner
from mpconsole.core.streams.parser import StreamParser, parse_file

CASES = ["3.1", "3.2", "3.3", "3.6", "3.6-amd", "3.9", "all-failed"]
INDUCTOR = """\
AUTOTUNE mm(50x1024, 1024x32)
strides: [1024, 1], [32, 1]
dtypes: torch.float16, torch.float16
  triton_mm_4 0.0102 ms 100.0% ACC_TYPE='tl.float32', BLOCK_K=128, EVEN_K=True, num_warps=4
a warning in between
  mm 0.0123 ms 82.9%
  triton_mm_9 inf ms 0.0% BLOCK_K=256, num_warps=8
SingleProcess AUTOTUNE benchmarking takes 0.5100 seconds and 1.2 seconds precompiling for 3 choices
AUTOTUNE addmm(8x16, 8x4, 4x16)
  bias_addmm 0.0051 ms 100.0%
  triton_mm_11 0.0000 ms <DIVIDED BY ZERO ERROR>
"""


def events(*chunks):
    parser = StreamParser()
    fed = [parser.feed(chunk.encode() if isinstance(chunk, str) else chunk) for chunk in chunks]
    return [event for some in [*fed, parser.finish()] for event in some]


def report(kernel, key, block):
    return [
        f"Autotuning kernel {kernel} with config BLOCK: {block}, num_warps: 4",
        f"Triton autotuning for function {kernel},",
        f"with key as ({key}, 'torch.float16'),",
        "finished after 0.50s,",
        f"best config selected: BLOCK: {block}, num_warps: 4;",
    ]


@pytest.mark.parametrize("version", CASES)
def test_each_version_parses_as_expected(cases, version):
    name = f"triton-{version}.log"
    expected = json.loads((cases / "streams" / "expected.json").read_text())[name]
    found = [msgspec.to_builtins(event) for event in parse_file(cases / "streams" / name)]
    winners = [event for event in found if event["kind"] == "autotune"]
    assert [
        {key: winner[key] for key in ("kind", "kernel", "config")} for winner in winners
    ] == expected


def test_a_best_config_that_failed_is_no_winner(cases):
    (event,) = parse_file(cases / "streams" / "triton-all-failed.log")
    assert isinstance(event, NoWinner)
    assert event.config is None
    assert [tried.failure[:30] for tried in event.candidates] == [
        "out of resource: shared memory"
    ] * 2


def test_values_keep_their_types_and_their_commas():
    (event,) = events(
        "Triton autotuning for function k finished after 1.00s; best config selected: "
        "TILE: (16, 32), ACT: relu, EVEN: True, SCALE: 0.5, MAP: {a: 1, b: 2}, maxnreg: None;\n"
    )
    assert event.config == {
        "TILE": (16, 32),
        "ACT": "relu",
        "EVEN": True,
        "SCALE": 0.5,
        "MAP": "{a: 1, b: 2}",
        "maxnreg": None,
    }


def test_several_kernels_and_keys_among_other_lines():
    lines = [*report("a", 1, 16), *report("b", 1, 32), *report("a", 2, 64)]
    found = events("\nepoch finished after 9.99s or so\n".join(lines))
    assert [(e.kernel, e.key[:2], e.config["BLOCK"], len(e.candidates)) for e in found] == [
        ("a", "(1", 16, 1),
        ("b", "(1", 32, 1),
        ("a", "(2", 64, 1),
    ]
    assert {event.seconds for event in found} == {0.5}


@pytest.mark.parametrize(
    "prefix",
    ["[rank{}]: ", "[default{}]:", "{}: ", "[1,{}]<stdout>:", "\x1b[36m(Worker pid={})\x1b[0m "],
)
def test_ranks_that_print_at_once_are_kept_apart(prefix):
    ranks = [[prefix.format(n) + line for line in report(f"k{n}", n, 16 << n)] for n in range(2)]
    found = events("\n".join(line for pair in zip(*ranks, strict=True) for line in pair))
    assert [(e.rank, e.kernel, e.key[:2], e.config["BLOCK"]) for e in found] == [
        ("0", "k0", "(0", 16),
        ("1", "k1", "(1", 32),
    ]


def test_a_report_that_is_cut_short_names_no_winner():
    whole = "\n".join(report("k", 1, 128))
    assert events(whole[: whole.rindex("8, num_warps")]) == []


@pytest.mark.parametrize("prefix", ["", "[rank3]:"])
def test_inductor_tables_give_timings(prefix):
    mm, addmm = events("".join(prefix + line for line in INDUCTOR.splitlines(keepends=True)))
    assert isinstance(mm, Winner)
    assert (mm.kernel, mm.key, mm.ms, mm.seconds) == ("mm", "(50x1024, 1024x32)", 0.0102, 0.51)
    assert mm.config == {
        "choice": "triton_mm_4",
        "ACC_TYPE": "tl.float32",
        "BLOCK_K": 128,
        "EVEN_K": True,
        "num_warps": 4,
    }
    assert [tried.ms for tried in mm.candidates] == [0.0102, 0.0123, None]
    assert (addmm.config, addmm.ms) == ({"choice": "bias_addmm"}, 0.0051)


STREAM = ("\r\n".join([*report("é", 1, 16), INDUCTOR, *report("b", 2, 32)])).encode()


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.integers(0, len(STREAM)), max_size=8))
def test_a_stream_may_be_cut_at_any_byte(cuts):
    edges = [0, *sorted(cuts), len(STREAM)]
    whole = events(STREAM)
    assert len(whole) == 4
    assert events(*(STREAM[a:b] for a, b in pairwise(edges))) == whole
