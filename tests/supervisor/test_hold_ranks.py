"""Two ranks of a real torch loop, on a card that is held at its limit."""

import subprocess

import pytest

from support.hot_card import into_short_pause
from support.loops import PRELUDE, TWO_RANKS, take_ticks, write_script
from support.nvml import Cards
from support.trainers import frozen
from support.waiting import wait_for

pytestmark = pytest.mark.trainers

DDP = """
import time
torch.distributed.init_process_group("gloo")
torch.manual_seed(torch.distributed.get_rank())
model = nn.parallel.DistributedDataParallel(make())
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
for number in range(12):
    optimizer.zero_grad()
    loss_of(model, torch.randn(6, 4)).backward()
    optimizer.step()
finish(model)
torch.distributed.destroy_process_group()
time.sleep(0.5)  # Python aborts if it exits while a thread of gloo's still needs the GIL
"""


def test_ranks_are_held_together_and_a_stop_in_a_short_pause_resumes_exactly(project, tmp_path):
    cards = Cards(project, tmp_path)
    project.env["PYTHONPATH"] = str(write_script(project.path, PRELUDE, DDP))
    subprocess.run(TWO_RANKS, cwd=project.path, env=project.env, check=True)
    expected = take_ticks(project.path)

    project.write("stop-at", "4")  # where rank 1 waits for rank 0 in a collective
    guard = project.start("exec", *TWO_RANKS)
    wait_for((project.path / "waiting").exists, 200)
    into_short_pause(project, cards)
    assert frozen(project) == [True] * 3
    project.guard("stop")
    guard.wait()
    cards.set(0, temperature=70)
    project.guard("resume", "--exact")
    assert take_ticks(project.path) == expected
