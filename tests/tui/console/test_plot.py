from mpconsole.tui.console.widgets.plot import Chart, Dot, Plot, Series
from support.console import showing


async def test_keys_and_mouse_pick_points():
    plot = Plot(empty="Press {app.help} for help.")
    async with showing(plot) as console:
        await console.shows("Press ? for help.")
        plot.show(Chart([Series("s", [Dot(x, x, f"point {x}", x) for x in (3, 1, 2)])]))
        await console.press("right", "right")
        await console.shows("point 2")
        await console.pilot.click(plot, (110, 3))
        assert plot.current.payload == 3
