from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """Each test has its own runs, cache and device locks."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("MPCONSOLE_HOME", str(home))
    monkeypatch.setenv("MPCONSOLE_LOCKS", str(home / "locks"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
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
