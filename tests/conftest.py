import os
import shutil
from pathlib import Path

import pytest

from mpconsole.core.measure.llama_cpp import find_programs
from support.checkout import Checkout, inspected_model

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """Each test has its own runs, cache and device locks."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("MPCONSOLE_HOME", str(home))
    monkeypatch.setenv("MPCONSOLE_LOCKS", str(home / "locks"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # a stand-in's pytest starts sooner
    return home


@pytest.fixture(scope="session")
def cases():
    return ROOT / "tests" / "cases"


@pytest.fixture(scope="session")
def shared_data():
    """Other people's files, which are not part of this repository."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip(f"third-party sample files are not at {folder}")
    return folder


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder of llama.cpp's programs."""
    if not (folder := find_programs(str(ROOT / ".venv-llama-cpp")) or find_programs()):
        pytest.skip("llama.cpp's programs are not installed: `make llama-cpp` gets them")
    return folder


@pytest.fixture
def llama_cpp_on_path(llama_cpp, tmp_path_factory, monkeypatch):
    """Its programs alone, since their environment has many others."""
    links = tmp_path_factory.mktemp("llama-cpp")
    for program in llama_cpp.glob("llama-*"):
        (links / program.name).symlink_to(program)
    monkeypatch.setenv("PATH", f"{links}{os.pathsep}{os.environ['PATH']}")
    return links


@pytest.fixture(scope="session")
def _inspected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inspected")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MPCONSOLE_HOME", str(folder / "home"))
        return inspected_model(folder), folder / "home" / "cache"


@pytest.fixture
def checkout(_inspected, private_home, tmp_path):
    """Its model is inspected once for all tests, since that takes seconds."""
    inventory, cache = _inspected
    shutil.copytree(cache, private_home / "cache", dirs_exist_ok=True)
    return Checkout(tmp_path / "tt xla é", inventory)
