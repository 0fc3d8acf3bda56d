import pytest

from support.loops import PRELUDE, ForkedRun, write_script


@pytest.fixture
def forked(tmp_path):
    """Writes train.py from these parts, after the prelude, and gives a run of it."""

    def make(*parts, prelude=PRELUDE):
        folder = tmp_path / "project"
        folder.mkdir(exist_ok=True)
        write_script(folder, prelude, *parts)
        return ForkedRun(folder)

    return make
