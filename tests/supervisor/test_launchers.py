"""Real launchers, with two gloo ranks that each have loader workers."""

import socket

import pytest

from support.trainers import frozen, good_steps, outcome, wait_frozen, wait_thawed

TRAINER = """
import os, signal, time
from pathlib import Path
import torch, torch.distributed as dist

rank, asked = int(os.environ["RANK"]), []
dist.init_process_group("gloo")
batches = iter(torch.utils.data.DataLoader(range(10**6), num_workers=1))
signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
with open(f"ready{rank}", "a") as starts:
    starts.write("started\\n")
stop = torch.zeros(1)
while not stop:
    next(batches)
    time.sleep(0.05)
    stop += len(asked)
    dist.all_reduce(stop)
dist.barrier(dist.new_group())  # needs the launcher's store
time.sleep(2 * rank)  # rank 0 fails meanwhile, at which a launcher would kill this one
for _ in range(5):
    next(batches)  # needs the worker
assert len(asked) == 1
torch.save({"step": 1, "w": torch.ones(2), "optimizer": {}}, f"rank{rank}.pt")
os._exit(1)
"""

LAUNCHERS = {
    "torchrun": "torchrun --nproc-per-node 2 --max-restarts 3 --master-port {port}",
    "accelerate": "accelerate launch --multi_gpu --num_processes 2 --main_process_port {port}",
}


@pytest.mark.trainers
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_pause_reaches_every_rank_and_a_stop_lets_each_one_save(project, launcher):
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = LAUNCHERS[launcher].format(port=free.getsockname()[1]).split()
    project.write("train.py", TRAINER)
    project.env["GLOO_SOCKET_IFNAME"] = "lo"
    guard = project.start("exec", *command, "train.py")
    starts = [project.wait_file(f"ready{rank}") for rank in (0, 1)]

    assert "collectives time out" in project.guard("pause").stderr
    wait_frozen(project)
    assert len(frozen(project)) >= 5
    project.guard("resume")
    wait_thawed(project)

    project.guard("stop")
    assert guard.wait() == 1
    assert outcome(project) == ("interrupted", "user")
    assert good_steps(project) == [1]  # the two ranks' files are one checkpoint
    assert [file.read_text() for file in starts] == ["started\n"] * 2
    assert project.processes() == []
