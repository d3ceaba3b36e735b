import itertools
import json
import tracemalloc

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from mpconsole.core.bench.grid import axis
from mpconsole.core.bench.spec import SweepFile, shipped_sweeps
from mpconsole.core.bench.sweep import sweep_of
from mpconsole.core.errors import InputError
from mpconsole.core.quantities import Ranges


def parse(text, **functions):
    return sweep_of(SweepFile("sweep.yaml", text, tuple(functions.items())))


def one_item(item, name="own.function"):
    return parse(f"benchmarks: [{{benchmark_name: {name}, benchmark_sweep_params: [{item}]}}]")


def cases(sweep):
    return [sweep.case(number).parameters for number in range(sweep.count)]


def test_the_counts_of_real_files(shared_data):
    folder = shared_data / "sweeps"
    expected = json.loads((folder / "expected.json").read_text())
    for name, counts in expected.items():
        entries = parse((folder / name).read_text()).entries
        assert [[entry.name, entry.count] for entry in entries] == counts, name


def test_shipped_sweeps_name_only_built_ins():
    for path in shipped_sweeps().values():
        assert all(entry.builtin for entry in parse(path.read_text()).entries)


def test_literals_come_first_and_the_last_key_is_fastest():
    sweep = parse("""
        benchmarks:
        - benchmark_name: own.function
          num_runs: "5"
          benchmark_sweep_params:
          - {a_list: [1, 2], b_range: {start: 2, end: 5, increase_by: 3}}
          - {a_list_range: [1], b: 2, num_runs: 7}
          benchmark_params:
          - {a_list: [8, 9], c: SAME_AS_num_runs}
    """)
    assert cases(sweep) == [
        {"a_list": [8, 9], "c": 5, "num_runs": 5},
        *({"a": a, "b": b, "num_runs": 5} for a in (1, 2) for b in (2, 5)),
        {"a": 1, "b": 2, "num_runs": 7},
    ]


@pytest.mark.parametrize(
    ("written", "values"),
    [
        ("{start: 3, end: 24, multiplier: 2, increase_by: 1}", [3, 6, 12, 24]),
        ("{start: 3, end: 5, multiplier: null, increase_by: 1}", [3, 4, 5]),
        ("{start: 1e3, end: 1e6, multiplier: 10}", [1000, 10_000, 100_000, 1_000_000]),
        ("{start: '1', end: 999, multiplier: 10}", [1, 10, 100]),
        ("{start: 0.1, end: 0.3, increase_by: 0.1}", [0.1, 0.2, 0.3]),
        ("{start: 4, end: 14, multiplier: 1.5}", [4, 6, 9, 13.5]),
        ("{start: 0, end: 0, increase_by: 1}", [0]),
        ("[1e6, 1.0, [1, 2], x]", [1_000_000, 1.0, [1, 2], "x"]),
    ],
)
def test_values(written, values):
    found = [case["a"] for case in cases(one_item(f"{{a: {written}}}"))]
    assert [(value, type(value)) for value in found] == [(value, type(value)) for value in values]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.integers(1, 1000), st.integers(0, 18), st.integers(-1, 1), st.integers(2, 10))
def test_a_range_ends_where_a_loop_would(start, power, off, multiplier):
    end = min(2**62, max(start, start * multiplier**power + off))
    steps = (start * multiplier**n for n in itertools.count())
    counted = axis({"start": start, "end": end, "multiplier": multiplier}, "a")
    listed = [counted.at(index) for index in range(counted.count)]
    assert listed == list(itertools.takewhile(lambda value: value <= end, steps))


def test_links_follow_chains_after_expansion():
    sweep = one_item("{n: SAME_AS_k, k: [SAME_AS_m, 9], m: [1, 2]}")
    assert [tuple(case.values()) for case in cases(sweep)] == [
        (1, 1, 1),
        (2, 2, 2),
        (9, 9, 1),
        (9, 9, 2),
    ]


def test_an_alias_is_not_changed_by_the_entries_that_use_it():
    sweep = parse("""
        benchmarks:
        - {benchmark_name: add, num_runs: 2, benchmark_params: &same [{m: 1, n: SAME_AS_m}],
           benchmark_sweep_params: [{m: 5, n: 5}]}
        - {benchmark_name: add, num_runs: 3, benchmark_params: *same}
    """)
    assert [tuple(case.values()) for case in cases(sweep)] == [(1, 1, 2), (5, 5, 2), (1, 1, 3)]


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ("{m: {start: 1, end: 8, multiplier: 1}, n: 1}", "m never ends"),
        ("{m: {start: 0, end: 8, multiplier: 2}, n: 1}", "start must be above 0"),
        ("{m: {start: 1, end: 8, increase_by: -1}, n: 1}", "never ends"),
        ("{m: {start: 1, end: 8}, n: 1}", "give multiplier"),
        ("{m: {start: 1, end: .inf, multiplier: 2}, n: 1}", "m.end must be a number"),
        ("{m: {start: 9, end: 8, multiplier: 2}, n: 1}", "start is above end"),
        ("{m: {start: 1, end: 8, multipler: 2}, n: 1}", "did you mean 'multiplier'"),
        ("{m: {start: 1, end: 1e15, increase_by: 1}, n: 1}", "limit of 1,000,000 cases"),
        ("{m: {start: 1, end: 9, multiplier: 1.000000000001}, n: 1}", "limit of 1,000,000"),
        ("{m: {start: 4, end: 99, multiplier: 1.5}, n: 1}", "m must be a whole number"),
        ("{m: [], n: 1}", "empty list"),
        ("{m: 1, m_list: [2], n: 1}", "m and m_list both set m"),
        ("{m: SAME_AS_n, n: SAME_AS_m}", "cycle"),
        ("{m: SAME_AS_m, n: 1}", "cycle"),
        ("{m: SAME_AS_q, n: 1}", "unknown parameter 'q'"),
        ("{m: [1, 0], n: 1}", "m must be from 1"),
        ("{m: true, n: 1}", "m must be a number"),
        ("{m: 1}", "give a value for n"),
        ("{m: 1, n: 1, num_run: 2}", "did you mean 'num_runs'"),
        ("{m: 1, n: 1, quant_dtype: [fp8, bfloat16]}", "unknown quant_dtype 'bfloat16'"),
        ("{m: 1, n: SAME_AS_quant_dtype, quant_dtype: fp8}", "n must be a number"),
    ],
)
def test_refusals_name_the_place_and_the_cause(item, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        one_item(item, "quantization")
    assert "benchmarks[0] (quantization), benchmark_sweep_params[0]" in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "needs a `benchmarks:` list"),
        ("benchmarks: [{benchmark_name: add}]", "no cases"),
        ("benchmarks: [{benchmark_params: [{}]}]", "benchmark_name"),
        ("{benchmarks: [{benchmark_name: ../up}], benchmark_map: {../up: a.b}}", "may hold only"),
        ("benchmarks: [{benchmark_name: a.b, num_runs: 0}]", "num_runs must be from 1"),
        (
            "benchmarks: [{benchmark_name: psum, benchmark_params:"
            " [{matrix_dim: 2, mesh_shape: 2x2, sharding_strategy: 2}]}]",
            "same number of axes",
        ),
    ],
)
def test_refusals_of_whole_entries(text, cause):
    with pytest.raises(InputError, match=cause):
        parse(text)


def test_a_million_cases_are_counted_without_being_made():
    tracemalloc.start()
    sweep = one_item("{m: {start: 1, end: 1e6, increase_by: 1}, n: SAME_AS_m}", "add")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sweep.count == 1_000_000
    assert sweep.case(999_999).parameters == {"m": 1_000_000, "n": 1_000_000}
    assert peak < 5_000_000


def test_the_limit_is_of_the_whole_file():
    item = {"a": {"start": 1, "end": 600_000, "increase_by": 1}}
    entry = {"benchmark_name": "own.function", "benchmark_sweep_params": [item]}
    with pytest.raises(InputError, match=r"benchmarks\[1\].*past the limit"):
        parse(yaml.safe_dump({"benchmarks": [entry, entry]}))


def test_names():
    sweep = parse(
        """
        benchmark_map: {add: here.add}
        benchmarks:
        - {benchmark_name: add, benchmark_params: [{}]}
        - {benchmark_name: psum, benchmark_params: [{}]}
        - {benchmark_name: gemm_simpel, benchmark_params: [{}], csv_pth: out}
        """,
        add="elsewhere.add",
        psum="elsewhere.psum",
    )
    assert [entry.function for entry in sweep.entries] == ["here.add", "elsewhere.psum", ""]
    assert "did you mean 'gemm_simple'" in sweep.entries[2].error
    assert "did you mean 'csv_path'" in sweep.warnings[0]


def test_selections():
    sweep = parse(
        "benchmarks: [{benchmark_name: a.b, benchmark_sweep_params: "
        "[{n: {start: 1, end: 10, increase_by: 1}}]}]"
    )
    assert list(sweep.select("7-9, 3,8")) == [3, 7, 8, 9]
    assert str(Ranges.of([9, 3, 7, 8, 0])) == "0,3,7-9"
    for text in ("10", "3-1", "x", ""):
        with pytest.raises(InputError):
            sweep.select(text)
