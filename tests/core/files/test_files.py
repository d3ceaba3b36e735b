import pytest

from mpconsole.core.errors import InputError
from mpconsole.core.files.documents import parse_json, parse_yaml, to_yaml
from mpconsole.core.files.reading import read_text, user_path
from mpconsole.core.files.tables import table_text
from mpconsole.core.files.writing import replacing, write_atomically
from mpconsole.core.quantities import fraction, percentage, whole_number

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_text_as_people_save_it(tmp_path, encoding):
    (tmp_path / "file").write_bytes("café: 1\r\nb: 2\r".encode(encoding))
    assert read_text(tmp_path / "file") == "café: 1\nb: 2\n"


def test_text_that_is_refused(tmp_path):
    (tmp_path / "file").write_bytes("a\ncafé".encode("latin-1"))
    with pytest.raises(InputError, match="line 2: not valid UTF-8"):
        read_text(tmp_path / "file")
    with pytest.raises(InputError, match="larger than"):
        read_text(tmp_path / "file", limit=3)


@pytest.mark.parametrize(
    ("parse", "text", "cause"),
    [
        (parse_json, '{"a": 1, "a": 2}', "'a' appears twice"),
        (parse_json, "[" * 100_000, "nested too deeply"),
        (parse_yaml, "a: 1\na: 2", "line 2, column 1: the key 'a' appears twice"),
        (parse_yaml, "[" * 100_000, "nested deeper"),
        (parse_yaml, BOMB, "expands to more than"),
        (parse_yaml, "a: &a [*a]", "its own parent"),
        (parse_yaml, "!!python/object/apply:os.getcwd []", "python/object"),
    ],
    ids=range(7),
)
def test_documents_that_are_refused(parse, text, cause):
    with pytest.raises(InputError, match=cause):
        parse(text, "file")


def test_numbers_as_people_type_them():
    assert parse_yaml("[1e6, 2_000]", "file") == [1_000_000, 2000]
    assert parse_yaml(to_yaml(["1e6"]), "file") == ["1e6"]
    assert (percentage(" 90 %", "x"), fraction("90%", "x")) == (90, 0.9)
    assert whole_number("1e6", "x") == 1_000_000


def test_a_path_from_the_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert user_path("~/a b/../é", "/elsewhere") == tmp_path / "é"


def test_cells_never_become_formulas():
    assert table_text([["=1+1", "@x", "-2.5", -3, "a=b"]]) == "'=1+1,'@x,-2.5,-3,a=b\n"


def test_a_write_goes_through_a_link_and_keeps_the_mode(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(mode=0o640)
    link.symlink_to(real)
    write_atomically(link, "new")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (
        True,
        "new",
        0o640,
    )


def test_a_failed_write_changes_nothing(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), replacing(tmp_path / "file") as temporary:
        temporary.write_text("half")
        raise OSError("full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
