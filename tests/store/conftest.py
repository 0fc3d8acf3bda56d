import pytest

from guard.store import Store


@pytest.fixture
def home(project, monkeypatch):
    """The project's folder, as the working directory."""
    monkeypatch.chdir(project.path)
    return project.path


@pytest.fixture
def store(home):
    return Store(home / "guard-runs", threads=2)
