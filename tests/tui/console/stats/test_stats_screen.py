import math

from mpconsole.core.streams.stats_log import Statistic
from mpconsole.tui.console.stats import StatsScreen, sparkline
from support.console import console
from support.stats_logs import stats_line


def test_a_trend_keeps_spikes_and_marks_what_is_not_finite():
    series = Statistic()
    for iteration, value in enumerate([0, 0, 7, 0, 3, 1, math.nan, 2]):
        series.add(iteration, value)
    assert sparkline(series, 4) == "▁█▄!"
    assert sparkline(series, 9) == " ▁▁█▁▄▂!▃"


async def test_a_growing_log_keeps_the_worst_on_top(tmp_path):
    log = tmp_path / "log"
    log.touch()
    async with console("runs", size=(80, 24), over=lambda: StatsScreen(log)) as c:
        await c.shows("No statistics in")
        with log.open("a", buffering=1) as file:
            file.write(
                stats_line(1, "weight_underflows%", 0, 9) + stats_line(1, "weight_mse", 0, 1)
            )
            file.write(stats_line(2, "weight_underflows%", 0, 3))
            await c.shows("1.self_attention.layernorm_qkv · weight · underflows%")
            await c.press("s")
            await c.shows("· weight · mse")
            file.write(stats_line(2, "weight_underflows%", 10, 40))
            text = await c.shows("iteration 10")
        assert text.index("2…layernorm_qkv") < text.index("1…layernorm_qkv")


async def test_the_console_asks_for_a_path_until_one_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ab").write_text(stats_line(1, "weight_[/bold]", 5, 1))
    async with console("runs") as c:
        await c.press("L")
        await c.shows("stats log")
        await c.press("a", "enter")
        await c.shows("cannot read")
        await c.press("b", "enter")
        assert "[/bold]" in await c.shows("iteration 5")
