import math
from itertools import pairwise

import pytest

from mpconsole.tui.console.widgets.plot import Canvas, Chart, ChartAxis, Dot, Level, Series, compact


def drawn(chart, width=40, height=12):
    return [line.plain for line in Canvas(chart, width, height).lines(None)]


def test_points_lie_on_their_side_of_the_rule():
    above, below = Series("pass", [Dot(0, 92)]), Series("fail", [Dot(1, 70)], marker="×")
    lines = drawn(Chart([above, below], rules=[Level("threshold", 83)]))
    assert lines[0].split() == ["●", "pass", "×", "fail", "╌", "threshold"]
    rows = [next(y for y, line in enumerate(lines) if y and glyph in line) for glyph in "●╌×"]
    assert rows == sorted(set(rows))
    assert lines[rows[1]].startswith("83 ┤╌")


def test_a_log_axis_spaces_decades_evenly_and_leaves_out_zero():
    points = [Dot(10.0**power, 1) for power in range(4)]
    chart = Chart([Series("", [Dot(0, 1), *points])], x=ChartAxis(log=True))
    canvas = Canvas(chart, 64, 8)
    places = [canvas.place(point)[0] for point in points]
    gaps = [right - left for left, right in pairwise(places)]
    assert max(gaps) - min(gaps) <= 1
    assert "".join(drawn(chart, 64, 8)).count("●") == 4
    assert drawn(chart, 64, 8)[-1].split() == ["1", "10", "100", "1k"]


def test_a_line_leaves_no_gap():
    line = Series("", [Dot(0, 0), Dot(1, 1)], marker="", line=True)
    lines = drawn(Chart([line], x=ChartAxis(low=0, high=1)))[1:-1]
    columns = {x for text in lines for x, glyph in enumerate(text) if "⠁" <= glyph <= "⣿"}
    assert columns == set(range(min(columns), 40))


@pytest.mark.parametrize("size", [(1, 1), (5, 2), (200, 60)])
@pytest.mark.parametrize("values", [[0], [5, 5], [1e-300, 1e300], [3, math.nan, math.inf]])
@pytest.mark.parametrize("log", [False, True])
def test_any_data_fits_any_size(size, values, log):
    points = [Dot(value + log, value + log) for value in values]
    chart = Chart([Series("s", points, line=True)], ChartAxis(log=log), ChartAxis(log=log))
    assert "●" in "".join(drawn(chart, *size)[-max(2, size[1] - 1) :])


def test_compact_numbers():
    assert [compact(n) for n in (0, 0.25, 1500, 2e9)] == ["0", "0.25", "1.5k", "2G"]
