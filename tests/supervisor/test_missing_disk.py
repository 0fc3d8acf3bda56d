"""Recording a run's last saves, when its checkpoints are not where it left them."""

import os
import signal
import subprocess
import time

import pytest

from guard.runs.run import RunFolder

from support.project import GUARD
from support.settling import kill_all_at_once
from support.small_disk import small_disk
from support.trainers import helper, script
from support.waiting import wait_for

BODY = """
if sys.argv[1:]:
    sys.exit(note("given", sys.argv[1]))
save("out/first/model.pt", step=1)
until("go")
save("out/final/model.pt", step=2)
import shutil
os.path.exists("tidy") and shutil.rmtree("out/first")
note("saved")
until("end")
sys.exit(3)
"""


@pytest.fixture
def mounted(project):
    """The start of a guard command that sees a disk at out/. Others see an empty folder."""
    with small_disk(project.path / "out", "8m") as disk:
        if os.statvfs(disk.path).f_fsid == os.statvfs(project.path).f_fsid:
            pytest.skip("this kernel gives these filesystems no ids")
        yield [*disk.enter(project.path), GUARD]


def miss_the_second_save(project, guard, ending):
    options = "--watch=out", "--resume-args={checkpoint}"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*guard, "exec", *options, script(project, BODY)]
    with subprocess.Popen(command, cwd=project.path, env=project.env, **pipes) as process:
        wait_for(lambda: (project.runs_dir / "latest/status.json").exists())
        wait_for(lambda: project.status()["protected_checkpoint"])
        helper(project, "checkpoints").suspend()
        if ending == "lost":
            process.send_signal(signal.SIGSTOP)
            time.sleep(0.3)  # so that the save is well after the last status
        project.write("go")
        project.wait_file("saved")
        if ending == "lost":
            RunFolder(project.latest).lock_file.touch()  # as the tracker does when it sees a save
            kill_all_at_once(process.pid)
        else:
            project.write("end")
            next(line for line in process.stderr if "has ended" in line)
            process.terminate()
        process.communicate()
    wait_for(lambda: not project.processes())


def present(project):
    return [(c["step"], c["owner"]) for c in project.manifest()["checkpoints"] if c["present"]]


@pytest.mark.parametrize("ending", ["cut short", "lost"])
def test_the_last_saves_are_recorded_only_once_their_disk_is_back(project, mounted, ending):
    miss_the_second_save(project, mounted, ending)
    shown = project.guard("show")
    assert "cannot be recorded now: the disk with out/first cannot be seen" in shown.stderr
    assert ("Not listed" in shown.stdout, "Record them" in shown.stdout) == (True, False)
    assert b"Not listed" not in subprocess.check_output([*mounted, "show"], env=project.env)
    assert present(project) == [(1, "run"), (2, "run")]


def test_a_resume_without_the_disk_warns_and_takes_the_stored_copy(project, mounted):
    miss_the_second_save(project, mounted, "cut short")
    assert "It may hold later saves" in project.guard("resume").stderr
    assert (project.path / "given").read_text().endswith("first/model.pt")


@pytest.mark.parametrize("ending", ["cut short", "lost"])
def test_a_folder_that_the_script_deleted_is_not_waited_for(project, ending):
    project.write("tidy")
    miss_the_second_save(project, [GUARD], ending)
    assert "Not listed" not in project.guard("show").stdout
    assert present(project) == [(2, "run")]
