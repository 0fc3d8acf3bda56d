"""`guard exec`, `guard stop` and `guard resume`, with no flags, on loops under each launcher."""

import os
import signal

import pytest

from support.loop_shapes import SHAPES
from support.loops import ONE_MODEL, TWO_RANKS, bare, check_two_stops, take_ticks
from support.waiting import wait_for

pytestmark = pytest.mark.trainers

DDP = """
torch.distributed.init_process_group("gloo")
torch.manual_seed(torch.distributed.get_rank())
model = nn.parallel.DistributedDataParallel(make())
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
sampler = torch.utils.data.DistributedSampler(data)
loader = DataLoader(data, 3, sampler=sampler)
for epoch in range(5):
    sampler.set_epoch(epoch)
    for batch, in loader:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
finish(model)
torch.distributed.destroy_process_group()
import time
time.sleep(0.5)  # Python aborts if it exits while a thread of gloo's still needs the GIL
"""

ACCELERATE = """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
model = make()
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
model, optimizer, loader, scheduler = accelerator.prepare(
    model, optimizer, DataLoader(data, 5, shuffle=True), scheduler
)
for epoch in range(4):
    for batch, in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
finish(model)
"""

COMPILED = """
graphs = []
def backend(graph, inputs):
    print("compiled a graph", flush=True)
    return graph.forward
model = torch.compile(model, backend=backend, fullgraph=True)
for epoch in range(4):
    for batch, in DataLoader(data, 6, shuffle=True):
        step(batch)
finish(model)
"""

# It writes Python modules outside the project, and puts them among torch's own.
INDUCTOR = COMPILED.replace("backend=backend", "backend='inductor'")

SPAWNED_WORKERS = """
class Noisy(Dataset):
    def __len__(self):
        return len(x)
    def __getitem__(self, row):
        return x[row] + torch.randn(4)

if __name__ == "__main__":
    settings = {"num_workers": 1, "multiprocessing_context": "spawn", "persistent_workers": True}
    loader = DataLoader(Noisy(), 6, shuffle=True, **settings)
    for epoch in range(4):
        for batch in loader:
            step(batch)
    finish(model)
"""


@pytest.mark.parametrize(
    ("script", "command"),
    [
        pytest.param(SHAPES["persistent workers"], (), id="forked workers"),
        pytest.param(DDP, TWO_RANKS, id="DDP"),
        pytest.param(ACCELERATE, (), id="accelerate"),
        pytest.param(ONE_MODEL + COMPILED, (), id="torch.compile"),
        pytest.param(ONE_MODEL + INDUCTOR, (), id="inductor", marks=pytest.mark.soak),
        pytest.param(ONE_MODEL + SPAWNED_WORKERS, (), id="spawned workers"),
        pytest.param(ACCELERATE, TWO_RANKS, id="accelerate on ranks", marks=pytest.mark.soak),
    ],
)
def test_a_run_that_is_stopped_twice_ends_bit_identical(project, script, command):
    check_two_stops(project, script, command, (4, 9))


def test_a_kill_of_everything_loses_only_the_steps_since_the_snapshot(project):
    script = """
import os, time
for number in range(9):
    step(x[torch.randperm(24)])
    while number == 6 and os.path.exists("hold"):
        time.sleep(0.01)
finish(model)
"""
    (expected,) = bare(project, ONE_MODEL + script)
    project.write("hold")
    project.write("stop-at", "3")
    project.start("exec", "train.py")
    wait_for((project.path / "waiting").exists, 200)
    project.guard("snapshot")
    wait_for(lambda: len((project.path / "ticks0.txt").read_text().splitlines()) == 7)
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in project.processes():
            os.kill(process.pid, number)
    (project.path / "hold").unlink()
    project.guard("resume", "--exact")
    assert take_ticks(project.path) == [expected[:7] + expected[3:]]
