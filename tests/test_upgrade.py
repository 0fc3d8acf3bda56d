"""guard's files are replaced while a daemon or a run of the previous release is live."""

import io
import os
import shutil
import signal
import subprocess
import tarfile
from pathlib import Path

import pytest

import guard

from support import trainers
from support.job_queue import QueueHarness
from support.project import ROOT
from support.waiting import wait_for

RELEASE = "17130bc"

SAVES_TWICE = """
signal.signal(signal.SIGTERM, lambda *_: (save("last.pt", step=9), os._exit(0)))
print("step=1 loss=2.0", flush=True)
note("ready", os.getpid())
until("go")
save("last.pt", step=7)
until("end")
"""


@pytest.fixture
def upgrade(project, tmp_path):
    """Puts the previous release on the project's path. Calling the result replaces it."""
    archive = subprocess.run(["git", "archive", f"{RELEASE}:src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {RELEASE}")
    site = tmp_path / "site"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(tmp_path / "old", filter="data")
    site.symlink_to("old")
    project.env["PYTHONPATH"] = str(site)

    def replace_files():
        assert list((site / "guard/cli/__pycache__").iterdir()), "the old release did not run"
        shutil.copytree(Path(guard.__file__).parent, tmp_path / "new/guard")
        (tmp_path / "link").symlink_to("new")
        (tmp_path / "link").replace(site)

    return replace_files


def start_and_upgrade(project, upgrade, *options, **popen):
    supervisor = trainers.start(project, SAVES_TWICE, *options, **popen)
    wait_for(lambda: project.manifest()["env"]["python_version"])  # its workers have started
    wait_for(lambda: project.status()["metrics"])
    upgrade()
    project.write("go")
    return supervisor


def steps(project):
    return [checkpoint["step"] for checkpoint in project.manifest()["checkpoints"]]


@pytest.mark.slow
def test_a_live_run_goes_on_storing_checkpoints_and_can_be_stopped(project, upgrade):
    supervisor = start_and_upgrade(project, upgrade, "--keep", "all", stderr=subprocess.PIPE)
    wait_for(lambda: project.status()["protected_checkpoint"])
    project.guard("stop")
    assert b"Traceback" not in supervisor.communicate()[1]
    assert project.manifest()["state"] == "interrupted"
    assert steps(project) == [7, 9]
    assert all(checkpoint["stored"] for checkpoint in project.manifest()["checkpoints"])
    assert project.manifest()["warnings"] == []


def test_a_live_keeper_still_stops_the_run_when_its_supervisor_dies(project, upgrade):
    supervisor = start_and_upgrade(project, upgrade)
    wait_for(lambda: project.status()["checkpoint"])
    os.kill(supervisor.pid, signal.SIGKILL)
    wait_for(lambda: project.manifest()["state"] == "lost")
    assert steps(project) == [7, 9]


def test_a_live_run_outlives_its_keeper(project, upgrade):
    supervisor = start_and_upgrade(project, upgrade)
    trainers.keeper(project).kill()
    trainers.wait_warning(project, "keeper process was killed")
    trainers.finish(project, supervisor)


@pytest.mark.slow
def test_a_live_daemon_starts_queued_jobs_and_records_a_killed_one(project, upgrade):
    harness = QueueHarness(project)
    for name in ("first", "second"):
        harness.submit(name)
    harness.start_daemon("--cpu-jobs", "1")
    harness.wait_start("first")
    upgrade()
    attempt = harness.wait_state("first", "running")["attempts"][-1]
    os.kill(attempt["supervisor"]["process"]["pid"], signal.SIGKILL)
    harness.wait_start("second")
    harness.end("second")
    harness.wait_empty()
    assert harness.manifest("first")["state"] == "lost"
    assert harness.manifest("second")["state"] == "completed"
    assert "Not resumed" in str(harness.manifest("first")["reason"])


@pytest.mark.slow
def test_a_live_run_is_still_diagnosed_and_restarted(project, upgrade):
    body = """
    if "--resume" not in sys.argv:
        save("last.pt", step=1)
        note("ready")
        until("go")
        raise KeyError("pad_token: missing")  # looks like a secret, so it is scanned for one
    """
    options = "--restart=1", "--resume-args=--resume {checkpoint}"
    supervisor = trainers.start(project, body, *options)
    wait_for(lambda: project.status()["protected_checkpoint"])
    wait_for(lambda: project.manifest()["env"]["python_version"])
    upgrade()
    project.write("go")
    assert supervisor.wait() == 0
    first, second = project.manifest()["attempts"]
    assert (first["state"], second["state"]) == ("failed", "completed")
    assert "KeyError" in first["reason"]["message"]


@pytest.mark.parametrize("first_call", ["guard.should_stop()", "guard.log(step=1, loss=2.0)"])
def test_a_live_script_can_call_functions_that_it_has_not_called_before(
    project, upgrade, first_call
):
    body = f"""
    import guard
    {first_call}
    note("ready")
    until("go")
    guard.log(step=2, loss=1.0)
    assert not guard.should_stop()
    assert guard.checkpoint() is None and guard.output_dir().is_dir()
    """
    supervisor = trainers.start(project, body)
    wait_for(lambda: project.manifest()["env"]["python_version"])
    upgrade()
    project.write("go")
    assert supervisor.wait() == 0
    assert project.manifest()["metrics"]["loss"] == 1.0
