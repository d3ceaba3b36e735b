"""Which of a user's own results are times, and what they say."""

import math

import pytest

from mpconsole.core.bench.metrics import reported_metrics, statistics
from mpconsole.core.bench.protocol import Reported
from mpconsole.core.bench.reported import figures_in, figures_to_compare


def columns(metrics, metadata=None, **parameters):
    return reported_metrics(parameters, Reported(metadata or {}, metrics)).columns(parameters)


def only(metrics, *chosen):
    (figure,) = figures_to_compare(columns(metrics), chosen)
    return figure


@pytest.mark.parametrize(
    "metrics",
    [
        {"time_s": 0.25},
        {"seconds": 0.25},
        {"latency_us": 250_000},
        {"latency_µs": 250_000},
        {"elapsed_ns": 250_000_000},
        {"elapsedMillis": 250},
        {"StepTime(median,ms)": 250},
        {"Wall time [sec]": 0.25},
        {"DURATION_MINUTES": 0.25 / 60},
        {"ms_per_token": 250, "tokens_per_s": 4},
        {"s/it": 0.25, "it/s": 4},
        {"time_per_step_s": 0.25},
        {"bw_time_ms": 250},
        {"first_token_s": 0.25},
        {"per_1k_tokens_s": 0.25},
        {"times_s": [0.2, 0.25, 0.9]},
        {"samples_s": [[0.2, 0.25], [0.25, 0.9]]},
        {"p50_ms": 250, "p99.9_ms": 900, "avg_ms": 300, "std_ms": 9},
        {"latencyP50Us": 250_000, "latencyP90Us": 300_000},
        {"latency_50th_percentile_ms": 250, "latency_99th_percentile_ms": 300},
        {"latency_ms": {"p99": 900, "p50": 250}},
        {"time": {"value": 0.25, "unit": "s"}},
        {"elapsed": "250 ms"},
        {"elapsed": "0:00:00.250000"},
        {"time_s": 0.25, "time_ms": 250},
        {"time_ms": 250, "start_time": 1.8e9, "timeout_s": 60, "timestamp": 1.8e9, "ok": True},
        {"time_ms": 250, "bandwidth_gb_s": 3, "tok_s": 9, "tflops_per_sec": 1, "GB/s": 2},
        {"time_ms": 250, "time_unit": "ms", "time_pct": 4, "runtime": "cuda"},
        statistics("step_time_ms", [200, 250, 400]),
    ],
    ids=str,
)
def test_a_time_in_any_unit_and_spelling(metrics):
    assert only(metrics).ms == pytest.approx(250)
    assert reported_metrics({}, Reported({}, metrics)).headline.ms == pytest.approx(250)


@pytest.mark.parametrize(
    "name",
    [
        "tokens_per_second",
        "tokens/s",
        "tok_s",
        "samples_sec",
        "ops_per_ms",
        "bw_gbyte_sec",
        "throughput",
        "fps",
        "imagesPerSec",
        "tflops",
    ],
)
def test_a_throughput_is_no_time(name):
    figure = only({name: 4.0})
    assert (figure.is_rate, figure.ms, figure.timing.value) == (True, None, 0.25)


def test_counts_and_echoes_of_parameters_are_neither():
    found = {"total_flops": 8, "total_tflops": 2, "peak_tflops": 9, "items": 3, "sleep_ms": 5}
    assert figures_in(columns(found | {"loss": 0.1, "params": 7}, sleep_ms=5)) == []


def test_metadata_counts_only_if_the_metrics_have_no_time():
    metadata = {"StepTime(median,ms)": 3}
    assert [f.ms for f in figures_in(columns({"time_ms": 2}, metadata))] == [2]
    assert [f.ms for f in figures_in(columns({"loss": 2}, metadata))] == [3]


@pytest.mark.parametrize("value", [0, -1, None, math.nan, math.inf, "nan", [], [1, None, 1]])
def test_a_time_that_is_no_positive_number_is_still_the_time(value):
    assert only({"time_ms": value, "tflops": 3}).timing is None
    assert len(figures_to_compare(columns({"compile_ms": 9, "step_ms": value}))) == 2


def test_several_times_are_chosen_among_by_name():
    found = {"compile_s": 9, "score": 7} | statistics("step_time_ms", [1, 2, 101])
    assert [f.name for f in figures_to_compare(found)] == ["compile_s", "step_time_ms_p50"]
    assert reported_metrics({}, Reported({}, found)).headline.ms is None
    assert reported_metrics({}, Reported({}, found), ["step_time"]).headline.ms == 2
    for name in ("step_time_ms", "STEP_TIME_MS_P50", "stepTime"):
        assert only(found, name).timing.low == 1
    assert only(found, "step_time_ms_max").ms == 101
    assert (only(found, "score").ms, only(found, "score").timing.value) == (None, 7)


@pytest.mark.parametrize(
    ("metrics", "bounds"),
    [
        ({"times_ms": [8, 9, 10, 11, 500]}, (8, 11)),
        ({"ms_p50": 10, "ms_min": 8, "ms_p90": 40, "ms_max": 500}, (8, 20)),
        ({"ms_p50": 10, "ms_p90": 40}, (5, 20)),
        ({"ms_p50": 10, "ms_p99": 40}, (6.69, 14.95)),
        ({"mean_ms": 10, "std_ms": 2.2}, (7.8, 12)),
        ({"fps_p50": 0.1, "fps_max": 0.125, "fps_min": 0.025}, (8, 20)),
    ],
)
def test_samples_bound_their_time(metrics, bounds):
    timing = only(metrics).timing
    assert (timing.value, timing.low, timing.high) == pytest.approx((10, *bounds), abs=0.01)


def test_the_statistics_of_one_run_are_one_reading():
    assert only(statistics("time_ms", [3.0])).timing == only({"time_ms": 3.0}).timing
