import pytest

from mpconsole.core.errors import InputError
from mpconsole.tui.console.keymap import check_ids, keymap_path, read_keymap
from support.console import console


def saved(content):
    keymap_path().parent.mkdir(parents=True, exist_ok=True)
    keymap_path().write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_keymap()


def test_keys_as_people_write_them():
    text = (
        "Run.Cancel: X\r\nmove.down: [Down, n]\r\ntab.runs: 0\r\napp.help: Ctrl+H\r\napp.zoom:\r\n"
    )
    assert saved(text.encode("utf-16")) == {
        "run.cancel": ("X",),
        "move.down": ("down", "n"),
        "tab.runs": ("0",),
        "app.help": ("ctrl+h",),
        "app.zoom": (),
    }


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- x", "expected lines such as"),
        ("run.cancel: kontrol+x", "'kontrol+x' is not a key"),
        ("run.cancel: {a: b}", "is not a key"),
        ("run.cancel: x\nRUN.cancel: y", "appears twice"),
    ],
)
def test_a_bad_file_names_its_fault(text, cause):
    with pytest.raises(InputError) as caught:
        saved(text)
    assert cause in str(caught.value)


def test_a_misspelt_action_gets_the_nearest():
    check_ids({"export.write": ("W",)})
    with pytest.raises(InputError, match=r"did you mean 'run\.cancel'"):
        check_ids({"run.cancle": ("X",)})


async def test_a_remapped_key_wins_everywhere_and_the_old_one_is_free():
    async with console("runs", keymap={"app.help": ("o",), "tab.search": ("F",)}) as driven:
        text = await driven.shows("o help")
        assert "o sort" not in text
        assert "F Search" in text
        assert "Press F to set up" in text
        await driven.press("?")
        assert driven.app.screen is driven.app.main
        await driven.press("o")
        await driven.shows("name in keys.yaml")
