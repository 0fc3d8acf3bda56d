"""One run on several nodes, each of which has a guard."""

import os
import signal
import socket
import subprocess

import psutil
import pytest

from support.nodes import (
    RUN_ID,
    WAITER,
    can_name_a_host,
    node_env,
    node_folder,
    on_host,
    start_node,
    start_nodes,
    states,
    wait_ready,
    write_trainer,
)
from support.project import GUARD
from support.trainers import (
    good_steps,
    outcome,
    wait_frozen,
    wait_statuses,
    wait_thawed,
    wait_warning,
)
from support.waiting import wait_for

HOST = os.uname().nodename


def exits(guards):
    return [guard.wait(60) for guard in guards]


def reason(project):
    return project.manifest()["reason"]


def test_two_nodes_are_one_run_which_completes_only_when_both_have(project):
    body = 'print("rank", rank)\nnote(f"ready{rank}")\nuntil(f"end{rank}")\nsave_part(5)'
    guards = start_nodes(project, body, "--on", "completed=echo >> told")
    project.write("end0")
    wait_for(lambda: states(project) == ["completed", "running"])
    status = project.json("status")
    assert status["state"] == "running"
    assert [(n["number"], n["host"], n["state"]) for n in status["nodes"]] == [
        (0, HOST, "completed"),
        (1, HOST, "running"),
    ]
    assert status["nodes"][1]["status"]["run_id"] == RUN_ID
    assert good_steps(project) == []

    project.write("end1")
    assert exits(guards) == [0, 0]
    manifest = project.manifest()
    assert (manifest["state"], manifest["world_size"]) == ("completed", 2)
    [checkpoint] = manifest["checkpoints"]
    assert (checkpoint["state"], len(checkpoint["files"])) == ("intact", 2)
    assert project.guard("logs", "--node", 1).stdout == "rank 1\n"
    assert "only 0, 1" in project.guard("logs", "--node", 2, expect=1).stderr
    assert [run["run_id"] for run in project.json("ls")] == [RUN_ID]
    assert (project.path / "told").read_text() == "\n"
    assert project.processes() == []


@pytest.mark.slow
def test_a_stop_on_one_node_lets_all_save_and_the_same_command_resumes_them(project):
    body = 'note(f"from{rank}", os.environ.get("GUARD_CHECKPOINT"))' + WAITER
    guards = start_nodes(project, body, "--self-resuming", count=3)
    guards[2].terminate()
    assert exits(guards) == [0, 0, 0]
    assert outcome(project) == ("interrupted", "signal")
    assert reason(project)["node"] == 2
    assert reason(project)["message"] == f"node 2 ({HOST}): guard received SIGTERM"
    assert good_steps(project) == [7]
    refusal = project.guard("resume", expect=125).stderr
    assert f"guard exec --run-id {RUN_ID} --self-resuming train.py" in refusal

    for number in range(3):
        project.write(f"end{number}")
    assert exits([start_node(project, n, "--self-resuming", count=3) for n in (1, 0, 2)]) == [0] * 3
    saved = str(project.latest / "output" / "checkpoint-7")
    assert [(project.path / f"from{n}").read_text() for n in range(3)] == [saved] * 3
    assert project.status(node_folder(project, 2))["attempt"] == 2
    assert outcome(project) == ("completed", None)
    assert start_node(project, 1, count=3).wait(60) == 125


@pytest.mark.slow
def test_no_rank_is_signalled_until_a_save_on_another_node_is_done(project):
    body = """
def on_term(*_):
    note(f"asked{rank}", os.path.exists("saved"))
    os._exit(0)
signal.signal(signal.SIGTERM, on_term)
if rank == 1:
    with open("big.pt", "wb", buffering=0) as file:
        note("ready1")
        while not os.path.exists("helped"):
            file.write(b"x" * 1000)
            time.sleep(0.02)
        note("saved")
else:
    note("ready0")
    until("go")
    note("helped")
until("end")
"""
    guards = start_nodes(project, body)
    guards[0].terminate()
    events = lambda: project.record("events.jsonl", node_folder(project, 1))  # noqa: E731
    wait_for(lambda: any(event["event"] == "waiting" for event in events()))
    project.write("go")
    exits(guards)
    assert [(project.path / f"asked{n}").read_text() for n in (0, 1)] == ["True", "True"]


def test_no_rank_sees_a_dead_peer_before_its_own_signal(project):
    body = """
note(f"ready{rank}", os.getpid())
until(f"ready{1 - rank}")
peer = Path(f"ready{1 - rank}").read_text()
while os.path.exists(f"/proc/{peer}"):
    time.sleep(0.002)
note("saw")
"""
    guards = start_nodes(project, body)
    guards[0].terminate()
    assert exits(guards) == [143, 143]
    assert not (project.path / "saw").exists()


@pytest.mark.slow
def test_a_stop_after_the_checkpoint_waits_for_every_ranks_part(project):
    body = (
        'note(f"ready{rank}")\nuntil(f"go{rank}")\nsave_part(3)\nnote(f"did{rank}")\nuntil("end")'
    )
    guards = start_nodes(project, body)
    project.guard("stop", "--after-checkpoint", "--no-wait")
    project.write("go0")
    project.wait_file("did0")
    wait_statuses(project, 3)  # longer than a folder takes to settle
    assert project.status()["state"] == "running"
    project.write("go1")
    assert exits(guards) == [143, 143]
    assert good_steps(project) == [3]


def test_a_failed_node_stops_the_rest_and_is_named(project):
    guards = start_nodes(project)
    project.write("end1", "3")
    assert exits(guards) == [3, 3]
    assert outcome(project) == ("failed", "exit")
    assert reason(project)["message"] == f"node 1 ({HOST}): exited with status 3"
    assert states(project) == ["interrupted", "failed"]
    [half] = project.manifest()["checkpoints"]
    assert (half["state"], half["problem"]) == ("torn", "it has rank*.pt from 1 of the 2 ranks")
    shown = project.guard("show").stdout
    assert "stopped along with node 1" in shown
    assert f"guard logs {RUN_ID} --node 1" in shown


def test_a_node_that_only_lost_its_peer_is_not_blamed_though_it_ended_first(project):
    body = """
note(f"ready{rank}")
until(f"end{rank}")
raise RuntimeError("bad shape" if rank else "Connection closed by peer")
"""
    guards = start_nodes(project, body)
    project.write("end0")
    wait_for(lambda: states(project) == ["failed", "running"])
    project.write("end1")
    assert exits(guards) == [1, 1]
    assert reason(project)["node"] == 1
    assert "bad shape" in reason(project)["message"]


@pytest.mark.slow
def test_a_limit_on_one_node_stops_the_run(project):
    write_trainer(
        project, WAITER.replace("until(", 'until("grow")\nheld = b"x" * (rank << 27)\nuntil(')
    )
    guards = [start_node(project, number, "--max-ram", "110M") for number in (0, 1)]
    wait_ready(project)
    project.write("grow")
    assert exits(guards) == [124, 124]
    assert (*outcome(project), reason(project)["node"]) == ("stopped", "ram", 1)
    assert (project.path / "asked0").exists()


@pytest.mark.slow
def test_a_quiet_node_has_not_stalled_while_another_prints(project):
    body = """
note(f"ready{rank}")
while rank == 0 and not os.path.exists("end"):
    print("step")
    time.sleep(0.1)
until("end")
"""
    guards = start_nodes(project, body, "--stall-timeout", "4")
    wait_for(lambda: project.status(node_folder(project, 1))["elapsed_s"] > 5)
    project.write("end")
    assert exits(guards) == [0, 0]


@pytest.mark.parametrize("killed", [0, 1])
@pytest.mark.slow
def test_when_a_guard_is_killed_every_node_still_saves(project, killed):
    guards = start_nodes(project)
    guards[killed].kill()
    assert guards[1 - killed].wait(60) == 1
    wait_for(lambda: project.processes() == [])
    assert (*outcome(project), reason(project)["node"]) == ("lost", "guard_died", killed)
    assert good_steps(project) == [7]
    assert states(project)[killed] == "lost"


@pytest.mark.slow
def test_a_restart_brings_every_node_back(project):
    body = """
start = os.environ.get("GUARD_CHECKPOINT")
if start:
    sys.exit(note(f"from{rank}", os.path.basename(start)))
save_part(4)
note(f"ready{rank}")
until(f"end{rank}")
sys.exit(1)
"""
    guards = start_nodes(project, body, "--restart", "1", "--self-resuming")
    project.write("end1")
    assert exits(guards) == [0, 0]
    assert [a["state"] for a in project.manifest()["attempts"]] == ["failed", "completed"]
    assert {(project.path / f"from{n}").read_text() for n in (0, 1)} == {"checkpoint-4"}


def test_nodes_without_numbers_take_them_as_they_come_and_one_too_many_is_refused(project):
    project.write("torchrun", "#!/bin/sh\nwhile [ ! -e end ]; do sleep 0.1; done\n").chmod(0o755)
    command = ["exec", "--run-id", RUN_ID, "./torchrun", "--nnodes=2", "train.py"]
    guards = [project.start(*command) for _ in range(2)]
    wait_for(lambda: states(project) == ["running"] * 2)
    assert "all of its 2 nodes" in project.guard(*command, expect=125).stderr
    project.write("end")
    assert exits(guards) == [0, 0]


@pytest.fixture
def two_hosts(project):
    if not can_name_a_host():
        pytest.skip("needs user namespaces")
    write_trainer(project, WAITER)
    command = [*on_host("other"), GUARD, "exec", "--run-id", RUN_ID, "train.py"]
    options = {"cwd": project.path, "env": node_env(project, 1), "stdin": subprocess.DEVNULL}
    with subprocess.Popen(command, start_new_session=True, **options) as other:
        try:
            guards = [start_node(project, 0, "--grace", "1"), other]
            wait_ready(project)
            yield guards
        finally:
            project.close()


@pytest.mark.slow
def test_the_whole_run_is_controlled_from_any_nodes_host(project, two_hosts):
    def run_on(host, action):
        command = [*on_host(host), GUARD, action]
        return subprocess.run(command, cwd=project.path, env=project.env, capture_output=True)

    assert f"runs on {HOST}, other".encode() in run_on("third", "pause").stderr
    assert run_on("other", "pause").returncode == 0
    wait_frozen(project)
    project.guard("resume")
    wait_thawed(project)
    assert b"node 1 (other): guard stop was run" in run_on("other", "stop").stderr
    assert exits(two_hosts) == [0, 0]
    assert good_steps(project) == [7]


@pytest.mark.slow
def test_a_node_that_goes_silent_is_stale_and_keeps_the_run_from_completing(project, two_hosts):
    processes = [psutil.Process(two_hosts[1].pid)]
    processes += processes[0].children(recursive=True)
    for number in (signal.SIGSTOP, signal.SIGKILL):  # as when a machine loses power
        for process in processes:
            process.send_signal(number)
    wait_warning(project, "node 1 (other) has been silent")
    assert [node["stale"] for node in project.json("show")["nodes"]] == [False, True]
    assert "stale" in project.guard("status").stdout.splitlines()[-1]
    assert project.status()["state"] == "running"
    project.write("end0")
    assert two_hosts[0].wait(60) == 1
    assert (*outcome(project), reason(project)["node"]) == ("failed", "node_lost", 1)


TORCH_TRAINER = """
import os, signal, time
from pathlib import Path
import torch, torch.distributed as dist

rank, asked = int(os.environ["RANK"]), []
dist.init_process_group("gloo")
signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
Path(f"ready{rank}").touch()
stop = torch.zeros(1)
while not stop:
    assert not (rank == 1 and os.path.exists("crash")), "bad batch"
    time.sleep(0.05)
    stop += len(asked)
    dist.all_reduce(stop)
if rank == 1:  # long after node 0's rank has gone, this one needs node 0's launcher
    time.sleep(3)
    dist.distributed_c10d._get_default_store().set("saving", "yes")
    dist.distributed_c10d._get_default_store().get("saving")
folder = Path(os.environ["GUARD_OUTPUT_DIR"], "checkpoint-9")
folder.mkdir(exist_ok=True)
torch.save({"step": 9, "optimizer": {}}, folder / f"rank{rank}.pt")
os._exit(0)
"""


def start_torchrun(project):
    with socket.create_server(("127.0.0.1", 0)) as free:
        master = ["--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
    project.write("train.py", TORCH_TRAINER)
    project.env["GLOO_SOCKET_IFNAME"] = "lo"
    command = [
        "exec",
        "--run-id",
        RUN_ID,
        "torchrun",
        "--nnodes",
        2,
        "--nproc-per-node",
        1,
        *master,
    ]
    guards = [project.start(*command, "--node-rank", number, "train.py") for number in (0, 1)]
    wait_ready(project)
    return guards


@pytest.mark.trainers
def test_two_torchrun_nodes_save_a_whole_checkpoint_when_one_is_stopped(project):
    guards = start_torchrun(project)
    guards[1].terminate()
    assert exits(guards) == [0, 0]
    assert (*outcome(project), reason(project)["node"]) == ("interrupted", "signal", 1)
    assert good_steps(project) == [9]
    assert project.processes() == []


@pytest.mark.trainers
def test_of_two_torchrun_nodes_that_both_fail_the_first_is_named(project):
    guards = start_torchrun(project)
    project.write("crash")
    assert exits(guards) == [1, 1]
    assert reason(project)["node"] == 1
    assert "bad batch" in reason(project)["message"]
    assert project.processes() == []
