from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from mpconsole.tui.console.widgets.columns import Column, cut_apart, share_width, sorted_rows
from mpconsole.tui.console.widgets.table import Table
from support.console import showing

COLUMNS = [
    Column("number", lambda row: row[0], right=True),
    Column("ms", lambda row: row[1], "{:.4f}".format),
    Column("note", lambda row: row[2], flexible=True),
]


def table_of(count, **options):
    table = Table("T", COLUMNS, key=lambda row: row[0], **options)
    table.set_rows([(n, (n * 7 % 10) / 1000, "odd" if n % 2 else "even") for n in range(count)])
    return table


async def test_only_rows_in_view_are_formatted():
    formatted = set()
    table = Table("T", [Column("n", int, lambda n: formatted.add(n) or str(n))], key=int)
    table.set_rows(range(10_000))
    async with showing(table) as console:
        await console.press("G")
        await console.shows("10,000/10,000")
    assert len(formatted) < 100


async def test_filter_sort_and_mark():
    table = table_of(30)
    async with showing(table) as console:
        await console.press("/", *"odd !3", "enter", "o", "o", "O")
        assert [row[0] for row in table.visible_rows[:4]] == [7, 17, 27, 1]
        await console.shows("0.0090")
        await console.press("space", "space")
        assert [row[0] for row in table.chosen] == [7, 17]
        await console.press("escape")
        assert (len(table.visible_rows), table.marked) == (30, set())


async def test_the_cursor_stays_with_its_row_unless_it_follows_the_end():
    table = table_of(3, follow=True)
    async with showing(table) as console:
        table.set_rows([*table.rows, (3, 0.0, "")])
        assert table.current[0] == 3
        await console.press("k")
        table.set_rows([(9, 0.0, ""), *table.rows])
        assert table.current[0] == 2


async def test_the_mouse_picks_a_row_and_sorts():
    table = table_of(5)
    async with showing(table) as console:
        await console.pilot.click(table, (4, 4))
        assert table.current[0] == 2
        await console.pilot.click(table, (11, 1))
        assert [row[0] for row in table.visible_rows] == [0, 3, 2, 1, 4]


async def test_cells_titles_and_messages_are_never_markup_or_escapes():
    hostile = "[/dev/tenstorrent/0] [@click=app.quit]x \x1b]52;c;aGk=\x07\x1b[2J\x9b."
    table = Table(hostile, COLUMNS, key=lambda row: row[0])
    table.set_rows([(1, None, hostile)])
    async with showing(table) as console:
        console.app.notify(hostile, severity="error")
        text = await console.shows("✗ [/dev/tenstorrent/0]")
        assert text.count("[/dev/tenstorrent/0] [@click=app.quit]x") == 3
        assert text.replace("\n", "").isprintable()


def test_blanks_sort_last_both_ways():
    column = Column("", lambda value: value)
    values = [None, "b", 10, 9.5, "a"]
    assert sorted_rows(values, column, descending=False) == [9.5, 10, "a", "b", None]
    assert sorted_rows(values, column, descending=True) == [10, 9.5, "b", "a", None]


def test_a_narrow_pane_cuts_flexible_columns_then_drops_optional_ones():
    columns = [Column("", str), Column("", str, optional=True), Column("", str, flexible=True)]
    wanted = {0: (10, 10), 1: (10, 10), 2: (40, 12)}
    assert share_width(columns, wanted, 64) == ({0: 10, 1: 10, 2: 40}, 2)
    assert share_width(columns, wanted, 44) == ({0: 10, 1: 10, 2: 20}, 2)
    assert share_width(columns, wanted, 30) == ({0: 10, 2: 18}, 2)
    assert share_width(columns, wanted, 23) == ({0: 10, 2: 12}, 1)
    assert share_width(columns, wanted, 20) == ({0: 10}, 1)


def test_a_cut_keeps_the_word_that_differs():
    sizes = ["copy num_elements=1048576", "copy num_elements=1048577", "something else entirely"]
    assert cut_apart(sizes, 16) == ["copy num…1048576", "copy num…1048577", "something else …"]


@given(st.lists(st.text("ab =模", max_size=30), max_size=5), st.integers(1, 30))
def test_a_cut_always_fits(texts, width):
    for text, cut in zip(texts, cut_apart(texts, width), strict=True):
        assert cell_len(cut) <= width
        assert (cut == text) == (cell_len(text) <= width)
