"""A chart in characters, which reads the same in an editor, a terminal and on GitHub."""

import math

from mpconsole.core.runs.report.drawing import BarDrawing, Drawing, PointDrawing

# With their labels, both fit 80 columns.
_BAR_WIDTH = 24
_PLOT_WIDTH = 60
_PLOT_HEIGHT = 12  # at least
_EIGHTHS = " ▏▎▍▌▋▊▉"
_MARKS = "*ox+#"


def text_chart(drawing: Drawing) -> str:
    lines = _bars(drawing) if isinstance(drawing, BarDrawing) else _points(drawing)
    return "\n".join(line.rstrip() for line in lines)


def _bars(drawing: BarDrawing) -> list[str]:
    label_width = max(len(bar.label) for bar in drawing.bars)
    value_width = max(len(bar.value) for bar in drawing.bars)
    lines = [drawing.title, ""]
    for bar in drawing.bars:
        whole, eighths = divmod(round(8 * _BAR_WIDTH * bar.length), 8)
        body = "█" * whole + _EIGHTHS[eighths]
        lines.append(f"{bar.label:<{label_width}}  {bar.value:>{value_width}}  {body}")
    return lines


def _points(drawing: PointDrawing) -> list[str]:
    # A whole number of rows between ticks, so that each label is exactly its row's value.
    steps = len(drawing.y.ticks) - 1
    top = steps * math.ceil(_PLOT_HEIGHT / steps)
    grid = [[" "] * (_PLOT_WIDTH + 1) for _ in range(top + 1)]
    if drawing.bound is not None:
        grid[round(top * drawing.bound)] = ["-"] * (_PLOT_WIDTH + 1)
    legend: list[str] = []
    for series in reversed(drawing.series):  # the first is drawn over the others
        mark = _MARKS[series.style % len(_MARKS)]
        for x, y in series.places:
            grid[round(top * y)][round(_PLOT_WIDTH * x)] = mark
        if series.name:
            legend.insert(0, f"{mark} {series.name}")
    if drawing.bound is not None:
        legend.append(f"--- {drawing.bound_name}")

    labels = {round(top * place): text for place, text in drawing.y.labels}
    margin = max(map(len, labels.values()))
    lines = [drawing.y.title, ""]
    for row in reversed(range(top + 1)):
        edge = "┤" if row in labels else "│"
        lines.append(f"{labels.get(row, ''):>{margin}} {edge}{''.join(grid[row])}")
    rule, numbers = ["─"] * (_PLOT_WIDTH + 1), ""
    for place, text in drawing.x.labels:
        column = round(_PLOT_WIDTH * place)
        rule[column] = "┬"
        start = max(0, margin + 2 + column - len(text) // 2)
        if start > len(numbers) or not numbers:
            numbers = numbers.ljust(start) + text
    lines += [f"{'':{margin}} └{''.join(rule)}", numbers]
    lines.append(" " * (margin + 2) + drawing.x.title.center(_PLOT_WIDTH))
    return [*lines, "", "   ".join(legend)] if legend else lines
