import pytest
from folders import Reader


@pytest.fixture
def rows(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Reader(models, tmp_path)
