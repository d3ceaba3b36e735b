import pytest

from mpconsole.core.runs.kind import KIND_NAMES, kind_named
from mpconsole.core.runs.settings import grouped_settings, settings_of
from mpconsole.core.runs.spec import revised
from mpconsole.core.search.spec import SearchSpec
from mpconsole.tui.completion import commands, paths, pytest_ids
from support.console import console

TESTS = """
import a_device_library

def helper(): ...
def test_llama(): ...
class TestQwen:
    async def test_small(self): ...
"""


@pytest.mark.parametrize("kind", KIND_NAMES)
def test_every_setting_has_a_group_and_a_description(kind):
    spec_type = kind_named(kind).spec_type
    assert "Other" not in grouped_settings(spec_type)
    assert [name for name, each in settings_of(spec_type).items() if not each.about.help] == []


def listed(driven):
    return [field.name for field in driven.app.focused.rows]


async def test_settings_that_do_not_apply_are_hidden_unless_set(workdir):
    async with console(size=(80, 24)) as driven:
        driven.view.settings.change({"linger": 5})
        await driven.press("S")
        await driven.shows("A Hugging Face name, or a folder.")
        assert {"Goal", "products", "linger"} <= set(listed(driven))
        assert not {"figure", "checkpoint", "stats_config"} & set(listed(driven))
        await driven.press("/", *"command {config}", "enter", "enter", *"true", "enter")
        assert "figure" in listed(driven) and "products" not in listed(driven)
        await driven.press("a")
        assert set(settings_of(SearchSpec)) < set(listed(driven))


async def test_editing_env_replaces_it_and_set_still_adds(workdir):
    async with console() as driven:
        driven.view.settings.change({"env": {"A": "1", "B": "two words"}})
        await driven.press("S", "/", *"variable", "enter", "enter")
        await driven.shows("A=1 B='two words'")
        await driven.press(*"C=3 D", "enter")
        await driven.shows("env takes NAME=VALUE, not 'D'")
        await driven.press(*"=4", "enter")
        spec = driven.app.screen.spec
    assert spec.env == {"C": "3", "D": "4"}
    assert revised(spec, {"env": "E=5"}).env == {"C": "3", "D": "4", "E": "5"}


async def test_pickers_open_on_the_current_value(workdir):
    async with console() as driven:
        changes = {"model": "me/Mine", "target": "vllm", "fit": "1GB", "effort": "thorough"}
        driven.view.settings.change(changes | {"levels": "bf16,fp8"})
        before = driven.view.draft()
        await driven.press("M", "enter", "v", "enter", "t", "enter", "enter")
        for name in ("target", "effort"):
            driven.view.settings.go_to(name)
            await driven.press("enter", "enter")
        assert (driven.view.draft(), driven.app.screen) == (before, driven.app.main)


async def test_tab_completes_a_test(workdir):
    (workdir / "tests").mkdir()
    (workdir / "tests" / "test_llms.py").write_text(TESTS)
    async with console(size=(80, 24)) as driven:
        await driven.press("d", "down", "enter", "t", "tab", "tab", "tab")
        await driven.shows("test_llama  TestQwen::test_small")
        await driven.press("T", "tab", "enter")
        assert driven.view.draft().test == "tests/test_llms.py::TestQwen::test_small"


def test_completions(workdir, monkeypatch):
    monkeypatch.setenv("HOME", str(workdir))
    (workdir / "data").mkdir()
    for name in ("dates.txt", ".hidden", "broken.py"):
        (workdir / name).write_text("def (")
    assert paths("") == ["broken.py", "data/", "dates.txt"]
    assert paths("~/.h") == ["~/.hidden"]
    assert paths("gone/x") == paths("a\0/") == []
    assert commands("python br") == ["python broken.py"]
    assert pytest_ids("da") == ["data/"]
    assert pytest_ids("broken.py::") == []
