"""`guard attach`, on real processes that were started without guard."""

import os
import signal
import subprocess
import sys

import pexpect
import psutil
import pytest

from guard.core import procfs
from guard.daemon.gpus import find_live_runs
from guard.process.attached import AttachedTree

from support.trainers import IDLE, good_steps, script, start
from support.waiting import wait_for

WITH_WORKER = f"note('worker', spawn())\n{IDLE}"
SAVER = """
if "--from" in sys.argv:
    note("resumed", f"{sys.argv[-1]} {sys.prefix} {'GUARD_AGENT' in os.environ}")
    sys.exit()
note("ready", os.getpid())
until("save")
save("ckpt_7.pt", step=7)
until("end")
save("ckpt_9.pt", step=9)
"""


@pytest.fixture
def unguarded(project):
    """Starts a script without guard, and returns once it is ready."""
    started = []

    def unguarded(body, *arguments, **variables):
        command = ["python", script(project, body), *arguments]
        started.append(subprocess.Popen(command, cwd=project.path, env=project.env | variables))
        project.wait_file("ready")
        return started[-1]

    yield unguarded
    for process in started:
        process.kill()
        process.wait()


def attach(project, pid, *options):
    guard = project.start("attach", *options, pid)
    project.wait_state("running")
    return guard


def is_frozen(pid):
    return procfs.stat(pid).state == "T"


def paused_family(project, unguarded):
    process = unguarded(WITH_WORKER)
    guard, pids = (
        attach(project, process.pid),
        [process.pid, int(project.wait_file("worker").read_text())],
    )
    project.guard("pause")
    wait_for(lambda: all(map(is_frozen, pids)))
    return guard, pids


def ending(project):
    manifest = wait_for(lambda: (found := project.manifest())["ended_at"] and found)
    return manifest["state"], manifest["reason"]["kind"], manifest["exit_code"]


@pytest.mark.slow
def test_it_records_the_process_and_its_saves_and_can_resume_it(project, unguarded):
    secret = "correct-horse-battery-9"
    process = unguarded(SAVER, secret, MY_TOKEN=secret, OMP_NUM_THREADS="3")
    guard = attach(project, process.pid, "--on", "lost=touch lost", "--on", "ended=touch ended")
    wait_for(lambda: project.latest in [live.run.path for live in find_live_runs()])
    project.write("save")
    wait_for(lambda: good_steps(project) == [7])
    project.write("end")
    assert guard.wait() == 0
    assert ending(project) == ("lost", "exit_unknown", None)
    assert good_steps(project) == [7, 9]
    assert (project.path / "ended").exists() and not (project.path / "lost").exists()
    assert "ended after" in project.guard("status").stdout
    assert project.json("ls", "--where", "state=ended", "--columns", "state") == [
        {"state": "ended"}
    ]
    manifest = project.manifest()
    assert manifest["command"] == ["python", "train.py", "<redacted>"]
    assert manifest["cwd"] == str(project.path)
    assert manifest["env"]["python"] == f"{sys.prefix}/bin/python"
    assert manifest["env"]["variables"]["OMP_NUM_THREADS"] == "3"
    assert not manifest["limits"]["gpu_hold"]
    assert "background" in manifest["warnings"][0]
    assert "none of that process's output" in project.guard("logs").stderr

    told = "--resume-args", "--from {checkpoint}", "--secret", f"MY_TOKEN={secret}"
    assert project.guard("resume", "--detach", *told).stdout == f"{project.latest.name}\n"
    wait_for(lambda: project.manifest()["state"] == "completed")
    assert project.wait_file("resumed").read_text().endswith(f"ckpt_9.pt {sys.prefix} True")


@pytest.mark.parametrize(
    ("number", "state", "kind"),
    [
        (signal.SIGKILL, "lost", "guard_died"),
        (signal.SIGINT, "interrupted", "left"),
        pytest.param(signal.SIGTERM, "interrupted", "left", marks=pytest.mark.slow),
        pytest.param(signal.SIGHUP, "interrupted", "left", marks=pytest.mark.slow),
    ],
)
def test_a_paused_process_goes_on_when_guard_goes(project, unguarded, number, state, kind):
    guard, pids = paused_family(project, unguarded)
    guard.send_signal(number)
    guard.wait()
    assert ending(project) == (state, kind, None)
    assert all(procfs.running(pid) and not is_frozen(pid) for pid in pids)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_save_under_way_as_guard_leaves_is_not_called_torn(project, unguarded, number):
    half = 'file = open("ckpt_9.pt", "wb", 0)\nfile.write(Path("ckpt_7.pt").read_bytes()[:500])'
    body = SAVER.replace('until("end")', f'{half}\nnote("half")\nuntil("end")')
    guard = attach(project, unguarded(body).pid)
    project.write("save")
    project.wait_file("half")
    wait_for(lambda: good_steps(project) == [7])
    guard.send_signal(number)
    ending(project)
    assert [saved["state"] for saved in project.manifest()["checkpoints"]] == ["intact"]


@pytest.mark.slow
def test_recovery_wakes_the_process_and_resume_starts_no_second_one(project, unguarded):
    guard, pids = paused_family(project, unguarded)
    [its_keeper] = (p for p in psutil.Process(guard.pid).children() if "-S" in p.cmdline())
    its_keeper.suspend()
    guard.kill()
    its_keeper.kill()
    guard.wait()
    assert all(map(is_frozen, pids))
    wait_for(lambda: project.json("status")["state"] == "lost")
    assert all(procfs.running(pid) and not is_frozen(pid) for pid in pids)
    assert f"guard attach {pids[0]}" in project.guard("resume", expect=125).stderr


@pytest.mark.slow
def test_a_worker_is_woken_and_spared_when_its_paused_parent_dies(project, unguarded):
    guard, (parent, worker) = paused_family(project, unguarded)
    os.kill(parent, signal.SIGKILL)
    guard.wait()
    assert procfs.running(worker) and not is_frozen(worker)


@pytest.mark.slow
def test_a_limit_stops_the_process_and_the_worker_that_it_orphans(project, unguarded):
    process = unguarded(f"held = b'x' * 2**27\n{WITH_WORKER}")
    project.guard("attach", "--max-ram", "100M", process.pid, expect=124)
    assert ending(project) == ("stopped", "ram", 124)
    assert process.wait() == -signal.SIGTERM
    assert not project.processes()


@pytest.mark.slow
def test_guard_stop_lets_a_shells_foreground_job_save(project):
    body = f"signal.signal(15, lambda *_: (save('last.pt', step=3), os._exit(0)))\n{IDLE}"
    shell = pexpect.spawn("bash", ["--norc", "-i"], cwd=project.path, env=project.env)
    shell.sendline(f"python {script(project, body)}")
    pid = int(project.wait_file("ready").read_text())
    project.guard("attach", "--detach", pid)
    assert "step 3" in project.guard("stop").stderr
    assert ending(project) == ("interrupted", "user", None)
    assert not procfs.running(pid)
    shell.close(force=True)


def test_a_reused_pid_is_no_part_of_the_tree(unguarded):
    pid = unguarded(IDLE).pid
    start_ticks = procfs.stat(pid).start_ticks
    AttachedTree({pid: start_ticks - 1}).kill()
    assert AttachedTree({pid: start_ticks}).pids() == [pid]


def refusal(project, pid):
    [line] = project.guard("attach", pid, expect=125).stderr.splitlines()
    return line


def test_a_pid_that_cannot_be_taken_gets_one_line_and_creates_nothing(project, unguarded):
    body = f"import threading\nthreading.Thread(target=until, args=['end']).start()\n{IDLE}"
    pid = unguarded(body).pid
    [thread] = set(procfs.threads(pid)) - {str(pid)}
    assert f"a thread of process {pid}" in refusal(project, thread)
    assert "no process" in refusal(project, 2**22 + 1)
    assert "init" in refusal(project, 1)
    assert "guard itself" in refusal(project, os.getpid())
    assert not project.runs_dir.exists()


@pytest.mark.skipif(os.getuid() != 0, reason="only root can start another user's process")
def test_even_root_is_refused_another_users_process(project):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=65534, cwd="/") as other:
        assert "another user's" in refusal(project, other.pid)


@pytest.mark.slow
def test_a_process_gets_only_one_guard(project, unguarded):
    process = unguarded(WITH_WORKER)
    attach(project, process.pid)
    for pid in (process.pid, psutil.Process(process.pid).children()[0].pid):
        assert "already" in refusal(project, pid)
    (project.path / "ready").unlink()
    guard = start(project, IDLE)
    assert "already" in refusal(project, project.wait_file("ready").read_text())
    assert "part of a guard" in refusal(project, guard.pid)
    assert len(project.json("ls")) == 2
