import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support.project import GUARD
from support.small_disk import small_disk
from support.stepper import stepper, steps
from support.trainers import (
    IDLE,
    finish,
    good_steps,
    outcome,
    script,
    start,
    wait_frozen,
    wait_statuses,
    wait_thawed,
    wait_warning,
)
from support.waiting import wait_for


@pytest.fixture
def disk(project):
    with small_disk(project.path / "disk", "16m") as disk:
        yield disk


def start_on(disk, project, *arguments):
    command = [*disk.enter(project.path), GUARD, "exec", *arguments]
    guard = subprocess.Popen(command, env=project.env, stdin=subprocess.DEVNULL)
    project.wait_file("ready")
    return guard


def test_a_disk_that_fills_during_a_snapshot_leaves_the_one_before(project, disk):
    set_up = """
note("ready")
small_save = save
def save(path, **options):
    small_save(path, size_bytes=20 << 20 if os.path.exists("large") else 4096, **options)
"""
    options = ["--runs-dir", "disk/runs", "--min-disk", "none"]
    guard = start_on(disk, project, *options, stepper(project, set_up))
    wait_for(lambda: steps(project))

    def command(*words):
        line = [*disk.enter(project.path), GUARD, *words, *options[:2]]
        return subprocess.run(line, env=project.env, capture_output=True, text=True).stderr

    step = command("snapshot").split()[-1]
    project.write("large")
    assert "No space left" in command("snapshot")
    assert f"Snapshot at step {step};" in command("stop")
    guard.wait()
    project.write("end")
    assert f"resumed exactly, at step {step}" in command("resume")


def test_a_filling_checkpoint_disk_warns_then_pauses_until_there_is_room(project, disk):
    script(project, f"save('disk/out/a.pt', size_bytes=4 << 20)\n{IDLE}")
    guard = start_on(disk, project, "--min-disk", "2M", "train.py")
    wait_warning(project, "will not fit")
    disk.fill()
    wait_frozen(project)
    assert project.wait_state("paused")["reason"]["kind"] == "disk"
    (disk.path / "out/a.pt").unlink()
    (disk.path / "out").rmdir()
    disk.free()
    wait_thawed(project)
    finish(project, guard)


def test_a_run_on_a_full_disk_carries_on_and_ends_with_a_whole_manifest(project, disk):
    script(project, f"{IDLE}\nprint('x' * 100_000); save('last.pt', step=3)")
    guard = start_on(disk, project, "--min-disk", "none", "--runs-dir", "disk/runs", "train.py")
    run = wait_for(lambda: [*disk.path.glob("runs/2*/status.json")])[0].parent
    disk.fill()
    project.write("end")
    assert guard.wait() == 0
    manifest = project.manifest(run)
    assert manifest["state"] == "completed"
    assert [c["step"] for c in manifest["checkpoints"]] == [3]
    assert any("No space left" in warning for warning in manifest["warnings"])


@pytest.mark.slow
def test_a_full_dev_shm_is_named(project):
    project.write(
        "train.py",
        """
        import torch
        list(torch.utils.data.DataLoader([torch.zeros(1 << 20)] * 4, num_workers=1))
        """,
    )
    with small_disk(Path("/dev/shm"), "1m") as shm:
        command = [*shm.enter(project.path), GUARD, "exec", "train.py"]
        assert subprocess.run(command, env=project.env).returncode == 1
    assert outcome(project) == ("failed", "shm_full")


def test_a_deleted_runs_folder_comes_back_and_the_run_can_still_be_controlled(project):
    guard = start(project, f"{IDLE}\nprint('after'); save('last.pt', step=3)")
    os.rename(project.runs_dir, project.path / ".trash")
    shutil.rmtree(project.path / ".trash", ignore_errors=True)
    wait_warning(project, "folder was deleted")
    project.guard("pause")
    project.guard("resume")
    finish(project, guard)
    assert good_steps(project) == [3]
    assert (project.latest / "output.log").read_text() == "after\n"


def test_names_that_are_not_utf8_survive_the_record(project):
    name = os.fsdecode(b"caf\xe9")
    script(project, "save(sys.argv[1] + '/' + sys.argv[1] + '.pt')", f"{name}.py")
    project.guard("exec", "--runs-dir", f"{name}-runs", f"{name}.py", name)
    project.runs_dir = project.path / f"{name}-runs"
    assert project.manifest()["command"] == [f"{name}.py", name]
    assert list(project.manifest()["artifact_hashes"]) == [f"{project.path}/{name}/{name}.pt"]
    for command in ("verify", "show", "ls", "status"):
        project.guard(command, "--runs-dir", project.runs_dir)


CLOCK_SHIM = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
int clock_gettime(clockid_t id, struct timespec *now) {
    static int (*real)(clockid_t, struct timespec *);
    if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(id, now);
    long shift = 0;
    FILE *file;
    if ((id == CLOCK_REALTIME || id == CLOCK_BOOTTIME) && (file = fopen(getenv("SHIFT"), "r"))) {
        if (fscanf(file, "%ld", &shift) == 1 && (shift > 0 || id == CLOCK_REALTIME))
            now->tv_sec += shift;
        fclose(file);
    }
    return result;
}
"""


@pytest.mark.slow
def test_neither_a_suspend_nor_a_clock_set_back_counts_against_the_run(project, tmp_path):
    """A suspend moves the wall and boot clocks, and leaves the monotonic one."""
    source, library = project.write("shim.c", CLOCK_SHIM), tmp_path / "shim.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    project.env |= {"LD_PRELOAD": str(library), "SHIFT": str(project.path / "shift")}
    limits = ["--timeout", "1h", "--stall-timeout", "1h"]
    guard = start(project, f"{IDLE}\nsave('last.pt', step=3)", *limits)
    days = {project.status()["time"][:10]}
    for shift_s in (200_000, -200_000):
        project.write("shift", str(shift_s))
        wait_statuses(project)
        days.add(project.status()["time"][:10])
    finish(project, guard)
    assert len(days) == 3
    assert 0 < project.manifest()["duration_s"] < 3600
    assert good_steps(project) == [3]


NOTES_THE_TRACKERS_IMPORTS = """
import sys
class Finder:
    def find_spec(name, *_):
        with open(LOG, "a") as log:
            print(name, file=log)
if sys.orig_argv[-1] == "checkpoints":
    sys.meta_path.insert(0, Finder)
"""


def test_the_tracker_loads_no_large_module_that_it_can_do_without(project, tmp_path):
    log = tmp_path / "imports"
    project.write("site/sitecustomize.py", f"LOG = {str(log)!r}{NOTES_THE_TRACKERS_IMPORTS}")
    project.env["PYTHONPATH"] = str(project.path / "site")
    project.guard("exec", script(project, 'save("step-1.pt", step=1); print("loss=1")'))
    loaded = set(log.read_text().split())
    assert {"msgspec", "guard.formats.pickle"} <= loaded
    assert not loaded & {"typing_extensions", "dataclasses", "inspect", "numpy", "click"}
