"""A chart as SVG, to stand in a page. Its colours are in configs/report.html."""

from collections.abc import Iterator
from html import escape

from mpconsole.core.runs.report.drawing import BarDrawing, Drawing, PointDrawing

# In pixels.
_WIDTH = 760
_ROW = 22
_LETTER = 7.3  # the width of one, in the chart's type
_TOP = 40  # below the title
_PLOT_HEIGHT = 260
_GAP = 10

# Around the origin. They differ in shape too, for a print in black and white.
_MARKS = (
    "M0,-9 2.6,-3.2 9,-2.8 4.2,1.5 5.6,8 0,4.6 -5.6,8 -4.2,1.5 -9,-2.8 -2.6,-3.2Z",
    "M-4,0a4,4 0 1,0 8,0a4,4 0 1,0 -8,0Z",
    "M-4,-4 4,4M-4,4 4,-4",
    "M-5,0H5M0,-5V5",
    "M-4,-4H4V4H-4Z",
)


def svg_chart(drawing: Drawing) -> str:
    if isinstance(drawing, BarDrawing):
        title, shapes = drawing.title, _bars(drawing)
        height = _TOP + _ROW * len(drawing.bars)
    else:
        title, shapes = drawing.y.title, _points(drawing)
        height = _TOP + _PLOT_HEIGHT + 4 * _ROW
    opening = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(title)}">'
    return "\n".join([opening, _text(0, _GAP, title, "title"), *shapes, "</svg>"])


def _bars(drawing: BarDrawing) -> Iterator[str]:
    left = _LETTER * max(len(bar.label) for bar in drawing.bars) + _GAP
    room = _WIDTH - left - _LETTER * max(len(bar.value) for bar in drawing.bars) - 2 * _GAP
    for row, bar in enumerate(drawing.bars):
        y, length = _TOP + _ROW * row, room * bar.length
        yield _text(left - _GAP, y, bar.label, "end")
        yield f'<rect x="{left:.1f}" y="{y - 8}" width="{length:.1f}" height="16"/>'
        yield _text(left + length + _GAP / 2, y, bar.value)


def _points(drawing: PointDrawing) -> Iterator[str]:
    left = _LETTER * max(len(text) for _, text in drawing.y.labels) + 2 * _GAP
    right, bottom = _WIDTH - 4 * _GAP, _TOP + _PLOT_HEIGHT

    def across(place: float) -> float:
        return left + (right - left) * place

    def up(place: float) -> float:
        return bottom - _PLOT_HEIGHT * place

    for place, text in drawing.y.labels:
        yield _rule(left, up(place), right, up(place), "grid")
        yield _text(left - _GAP, up(place), text, "end")
    for place, text in drawing.x.labels:
        yield _rule(across(place), _TOP, across(place), bottom, "grid")
        yield _text(across(place), bottom + _ROW, text, "middle")
    yield _text(across(0.5), bottom + 2 * _ROW, drawing.x.title, "middle")
    if drawing.bound is not None:
        yield _rule(left, up(drawing.bound), right, up(drawing.bound), "bound")
    for series in reversed(drawing.series):  # the first is drawn over the others
        yield from (_mark(across(x), up(y), series.style) for x, y in series.places)
    yield from _legend(drawing, left, bottom + 3.3 * _ROW)


def _legend(drawing: PointDrawing, x: float, y: float) -> Iterator[str]:
    for series in drawing.series:
        if series.name:
            yield _mark(x, y, series.style)
            yield _text(x + 1.5 * _GAP, y, series.name)
            x += _LETTER * len(series.name) + 4 * _GAP
    if drawing.bound is not None:
        yield _rule(x - _GAP, y, x + _GAP, y, "bound")
        yield _text(x + 1.5 * _GAP, y, drawing.bound_name)


def _mark(x: float, y: float, style: int) -> str:
    style %= len(_MARKS)
    return f'<path class="mark{style}" transform="translate({x:.1f} {y:.1f})" d="{_MARKS[style]}"/>'


def _rule(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<path class="{style}" d="M{x1:.1f},{y1:.1f} {x2:.1f},{y2:.1f}"/>'


def _text(x: float, y: float, text: str, style: str = "start") -> str:
    return f'<text class="{style}" x="{x:.1f}" y="{y:.1f}">{escape(text)}</text>'
