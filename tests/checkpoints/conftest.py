import pytest

from support.tracking import Run


@pytest.fixture
def cwd(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def begin(cwd):
    """Begins a run in `cwd` with these arguments and search options. Its tracker is not started."""
    runs = []

    def begin(*args, **search):
        runs.append(Run(cwd, f"run{len(runs)}", args, search))
        return runs[-1]

    yield begin
    for run in runs:
        run.close()
