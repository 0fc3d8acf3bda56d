import json
import os
import subprocess

import psutil
import pytest

from support.trainers import (
    IDLE,
    SAVER,
    STUBBORN,
    finish,
    good_steps,
    helper,
    job,
    keeper,
    outcome,
    start,
    wait_frozen,
    wait_warning,
)
from support.waiting import wait_for


def kill_at_once(processes):
    for process in processes:
        process.suspend()
    for process in processes:
        process.kill()


def lose_power(project, guard):
    kill_at_once([psutil.Process(guard.pid), keeper(project), *job(project)])
    guard.wait()
    wait_for(lambda: not project.processes())


def edit_supervisor(project, **fields):
    manifest = project.manifest()
    manifest["attempts"][-1]["supervisor"].update(fields)
    (project.latest / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("paused", [False, True])
def test_when_guard_is_killed_the_trainer_saves_and_the_run_is_lost(project, paused):
    guard = start(project, SAVER, stdout=subprocess.PIPE)
    if paused:
        project.guard("pause")
    guard.stdout.close()
    os.killpg(guard.pid, 9)
    wait_for(lambda: not project.processes())
    assert outcome(project) == ("lost", "guard_died")
    assert project.status()["state"] == "lost"
    assert good_steps(project) == [7]
    assert (project.latest / "output.log").read_text() == "saving\n"


def test_a_stop_goes_on_to_the_kill_when_guard_dies_in_the_middle(project):
    guard = start(project, STUBBORN, "--grace", "2s")
    guard.terminate()
    project.wait_file("asked")
    guard.kill()
    wait_for(lambda: not project.processes())
    assert outcome(project) == ("lost", "guard_died")


def test_when_the_keeper_is_killed_guard_carries_on(project):
    guard = start(project, SAVER, stdout=subprocess.PIPE)
    project.guard("pause")
    keeper(project).kill()
    wait_warning(project, "keeper")
    wait_frozen(project)
    project.guard("stop")
    assert guard.communicate()[0] == b"saving\n"
    assert guard.returncode == 0
    assert good_steps(project) == [7]
    assert project.processes() == []


def test_a_killed_helper_is_replaced(project):
    guard = start(project, f"{IDLE}\nsave('last.pt', step=2)")
    helper(project, "checkpoints").kill()
    wait_warning(project, "started again")
    finish(project, guard)
    assert good_steps(project) == [2]


def test_after_a_power_loss_the_next_command_finishes_the_record(project):
    guard = start(project, f"save('last.pt', step=4); print('step=4 loss=0.5')\n{IDLE}")
    log = project.latest / "output.log"  # the script may start before it is made
    wait_for(lambda: log.exists() and log.read_text())
    lose_power(project, guard)
    with open("/proc/self/stat") as stat:  # its pid and start time recur after the reboot
        start_ticks = int(stat.read().rpartition(") ")[2].split()[19])
    edit_supervisor(
        project, boot_id="old", process={"pid": os.getpid(), "start_ticks": start_ticks}
    )
    (project.latest / "status.json").write_text("")
    assert project.manifest()["state"] == "running"
    project.guard("ls")
    assert outcome(project) == ("lost", "guard_died")
    assert "machine went down" in project.manifest()["reason"]["message"]
    assert good_steps(project) == [4]
    assert project.manifest()["metrics"] == {"step": 4, "loss": 0.5}


def test_a_reused_pid_does_not_pass_for_guard_even_to_the_next_exec(project):
    lose_power(project, start(project, IDLE))
    edit_supervisor(project, process={"pid": os.getpid(), "start_ticks": 1})
    run = project.latest
    project.guard("exec", "true")
    assert project.manifest(run)["state"] == "lost"


def test_a_run_on_another_host_is_never_called_lost(project):
    lose_power(project, start(project, IDLE))
    edit_supervisor(project, host="other-host")
    project.guard("ls")
    assert "runs on other-host" in project.guard("stop", expect=1).stderr
    assert project.manifest()["state"] == "running"


def test_a_frozen_tree_that_outlived_guard_and_keeper_is_stopped_by_the_next_command(project):
    guard = start(
        project, f"signal.signal(signal.SIGHUP, signal.SIG_IGN)\nspawn(os.setsid)\n{IDLE}"
    )
    project.guard("pause")
    kill_at_once([psutil.Process(guard.pid), keeper(project)])
    guard.wait()
    assert len(job(project)) == 2
    wait_for(lambda: project.json("status")["state"] == "lost")
    assert job(project) == []


@pytest.mark.parametrize("end", ["terminate", "kill"])
@pytest.mark.slow
def test_guard_ended_while_it_hashes_a_dataset_still_records_how_the_script_ended(project, end):
    os.truncate(project.write("dataset"), 1 << 40)
    guard = project.start("exec", "--input", "dataset", "sh", "-c", "exit 3")
    wait_for(lambda: project.manifest().get("attempts", [{}])[0].get("ended_at"))
    getattr(guard, end)()
    wait_for(lambda: not project.processes())
    assert (*outcome(project), project.manifest()["exit_code"]) == ("failed", "exit", 3)
