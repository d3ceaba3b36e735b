import pytest

from mpconsole.tui.console.widgets.log_view import LogView
from support.console import showing


@pytest.fixture
def log(tmp_path):
    lines = [f"line {number}" for number in range(50_000)]
    lines[100], lines[30_000] = "RuntimeError: first", "a Needle, and a fatal second"
    path = tmp_path / "log"
    path.write_text("\n".join(lines) + "\n")
    return path


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


async def test_it_follows_and_pauses(log):
    view = LogView()
    async with showing(view) as console:
        view.open(log)
        append(log, b"fresh \xff\x1b[31mred\x1b]0;title\x07 [/b]\n")
        await console.shows("fresh \ufffdred [/b]")
        await console.press("space")
        append(log, b"unseen\n" * 100)
        assert "unseen" not in await console.shows("/50,101")
        await console.press("G")
        assert "following" in await console.shows("unseen")


async def test_it_searches_and_jumps_to_errors(log):
    view = LogView()
    async with showing(view) as console:
        view.open(log)
        await console.press("/", *"needle", "enter")
        await console.shows("a Needle")
        await console.press("[")
        await console.shows("RuntimeError: first")
        await console.press("[")
        await console.shows("fatal second")
        await console.press("/", *"nowhere", "enter")
        await console.shows("does not hold 'nowhere'")
