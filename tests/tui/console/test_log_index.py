import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpconsole.tui.console.widgets import log_view
from mpconsole.tui.console.widgets.log_view import LONGEST_LINE, LogIndex

ALL = 1 << 30


def indexed(path, content):
    path.write_bytes(content)
    index = LogIndex(path)
    index.grow(ALL)
    return index


def find(index, text, line, backward=False):
    return index.find(re.compile(text), line, backward, lambda: False)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.text("ab\n", max_size=30), max_size=8), st.integers(1, 40))
def test_a_file_cut_at_any_byte_gives_the_same_lines(tmp_path_factory, pieces, step):
    path = tmp_path_factory.mktemp("log") / "log"
    with pytest.MonkeyPatch.context() as patch, path.open("wb", buffering=0) as file:
        patch.setattr(log_view, "BLOCK", 8)
        patch.setattr(log_view, "_SEARCH_BYTES", 5)
        index = LogIndex(path)
        for piece in pieces:
            file.write(piece.encode())
            while index.grow(step):
                pass
        expected = "".join(pieces).encode().splitlines()
        assert len(index) == len(expected)
        for first in range(len(expected) + 1):
            assert index.lines(first, 3) == expected[first : first + 3]
            holders = [n for n, line in enumerate(expected) if b"ab" in line]
            assert find(index, b"ab", first) == min(
                (n for n in holders if n >= first), default=None
            )
            assert find(index, b"ab", first, True) == max(
                (n for n in holders if n < first), default=None
            )


def test_a_progress_bar_shows_its_last_state(tmp_path):
    bar = b"".join(b"\r%d %%" % percent for percent in range(5000))
    index = indexed(tmp_path / "log", b"one\r\n" + bar + b"\r\ntwo")
    assert index.lines(0, 9) == [b"one", b"4999 %", b"two"]


def test_a_megabyte_line_shows_its_start(tmp_path):
    index = indexed(tmp_path / "log", b"start" + b"x" * (1 << 20) + b"\nnext\n")
    long, short = index.lines(0, 2)
    assert (long[:5], len(long), short) == (b"start", LONGEST_LINE, b"next")


def test_a_file_that_shrinks_or_goes_is_read_afresh(tmp_path):
    path = tmp_path / "log"
    index = indexed(path, b"a\nb\nc\n")
    path.write_bytes(b"d\n")
    assert index.grow(ALL)
    assert index.lines(0, 9) == [b"d"]
    path.unlink()
    assert index.grow(ALL)
    assert index.lines(0, 9) == []
