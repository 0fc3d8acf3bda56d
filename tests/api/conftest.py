import os

import pytest


@pytest.fixture
def inside(project, monkeypatch):
    """This process as a notebook in the project's folder."""
    monkeypatch.chdir(project.path)
    for name in set(os.environ) - set(project.env):
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", project.env["XDG_CONFIG_HOME"])
    monkeypatch.setenv("XDG_CACHE_HOME", project.env["XDG_CACHE_HOME"])
    monkeypatch.setenv("XDG_STATE_HOME", project.env["XDG_STATE_HOME"])
    return project
