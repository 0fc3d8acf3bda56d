import os
import signal

import psutil
import pytest
from hypothesis import HealthCheck, settings

from support.project import Project
from support.tracking import Run

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Under `nohup` or `&` these are ignored, and would be by every guard that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGQUIT, signal.SIG_DFL)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

# Twice the 4,000 MiB that the hungriest `system_ram` test takes if guard fails to stop it.
SYSTEM_RAM_TESTS_NEED_BYTES = 8 * 2**30


def pytest_runtest_setup(item):
    if item.get_closest_marker("system_ram"):
        if "PYTEST_XDIST_WORKER" in os.environ:
            pytest.skip("other tests would move the machine's memory; run `make test-ram`")
        if psutil.virtual_memory().available < SYSTEM_RAM_TESTS_NEED_BYTES:
            pytest.skip("needs 8 GiB of free RAM, so that a failure cannot exhaust the machine")


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    project.close()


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
