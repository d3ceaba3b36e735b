import math

import pytest

from mpconsole.core.errors import InputError
from mpconsole.core.streams.stats_log import MAX_POINTS, Statistic, StatsLog, read_stats
from support.stats_logs import stats_line

TEXT = "".join(
    [
        stats_line(1, "activation_scale_inv_min", 0, -0.5),
        stats_line(1, "activation_underflows%", 0, 50),
        "a line of something else\n",
        stats_line(1, "activation_underflows%", 10, 1),
        stats_line(2, "wgrad_l1_norm", 10, math.inf),
        stats_line(3, "gradient_mxfp8_underflows%", 10, 12.25),
        stats_line(4, "weight_underflows%", 10, math.nan),
    ]
)


def seen(log):
    return [
        (row.layer.removeprefix(log.shared_prefix())[0], row.tensor, name, str(series.points))
        for row in log.rows()
        for name, series in row.series.items()
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_worst_underflow_comes_first(tmp_path, encoding, newline):
    (tmp_path / "log").write_text(TEXT.rstrip(), encoding, newline=newline)
    log = read_stats(tmp_path / "log")
    assert seen(log) == [
        ("4", "weight", "underflows%", "[(10, nan)]"),
        ("3", "gradient", "mxfp8_underflows%", "[(10, 12.25)]"),
        ("1", "activation", "scale_inv_min", "[(0, -0.5)]"),
        ("1", "activation", "underflows%", "[(0, 50.0), (10, 1.0)]"),
        ("2", "wgrad", "l1_norm", "[(10, inf)]"),
    ]
    assert log.statistics() == ["underflows%", "mxfp8_underflows%", "scale_inv_min", "l1_norm"]


def test_a_log_that_grows_by_single_bytes_reads_the_same(tmp_path):
    log = StatsLog(tmp_path / "log")
    with log.path.open("wb", buffering=0) as file:
        for byte in TEXT.encode():
            file.write(bytes([byte]))
            assert log.read_more()
    assert not log.read_more()
    assert seen(log) == seen(read_stats(log.path))


def test_a_restarted_log_is_read_afresh(tmp_path):
    (tmp_path / "log").write_text(TEXT)
    log = read_stats(tmp_path / "log")
    log.path.write_text(stats_line(9, "dgrad_max", 0, 1))
    assert log.read_more()
    assert seen(log) == [("9", "dgrad", "max", "[(0, 1.0)]")]


def test_long_series_are_thinned_evenly_and_keep_their_extremes():
    series = Statistic()
    for iteration in range(10_000):
        series.add(iteration, 99 if iteration == 777 else 1)
        assert series.points[-1][0] == iteration
    kept = [iteration for iteration, _ in series.points]
    assert len(kept) <= MAX_POINTS
    assert kept[:-1] == list(range(0, 9999, kept[1]))
    assert (series.count, series.high) == (10_000, 99)


@pytest.mark.parametrize(
    ("name", "message"), [("a", "no lines of"), ("b", "cannot read"), (".", "holds no")]
)
def test_other_files_are_refused(tmp_path, name, message):
    (tmp_path / "a").write_bytes(b"\xfe\x00 not a log")
    with pytest.raises(InputError, match=message):
        read_stats(tmp_path / name)


def test_a_real_log_is_read_whole(shared_data):
    log = read_stats(shared_data / "quant-stats")
    counts = [series.count for row in log.rows() for series in row.series.values()]
    assert sum(counts) == len(log.path.read_text().splitlines())
    assert log.statistics() == ["underflows%", "scale_inv_min", "scale_inv_max", "mse"]
    assert log.shared_prefix() == "model.esm.encoder.layers."
