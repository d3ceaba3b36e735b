import pytest

from support.engine import jobs_kind


@pytest.fixture(autouse=True)
def engine(private_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jobs_kind():
        yield
