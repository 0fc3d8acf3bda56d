"""Plain loops on a real GPU, stopped and resumed."""

import pytest

from support.loops import check_two_stops, stop_at, take_ticks, write_script

pytestmark = pytest.mark.gpu

ON_CUDA = """
model = make().cuda()
optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)

def step(batch):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    optimizer.step()
"""

PINNED_WORKERS = """
loader = DataLoader(data, 6, shuffle=True, num_workers=2, pin_memory=True, persistent_workers=True)
for epoch in range(4):
    for batch, in loader:
        step(batch.cuda(non_blocking=True))
finish(model)
"""

# The scale starts so high that the first steps overflow, and are skipped.
MIXED_PRECISION = """
model = make().cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
scaler = torch.amp.GradScaler(init_scale=2.0**18, growth_interval=3)
for epoch in range(6):
    for batch, in DataLoader(data, 6, shuffle=True, pin_memory=True):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = loss_of(model, batch.cuda())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
finish(model, scaler.get_scale())
"""

DATA_ON_THE_CARD = """
torch.set_default_device("cuda")
rows, noise = torch.randn(1 << 22, 4), torch.Generator("cuda").manual_seed(1)
total = torch.zeros(())
for number in range(16):
    step(rows[torch.randint(len(rows), (6,))] + torch.randn(4, generator=noise))
    total += model[0].weight.detach().sum()
finish(model, total)
"""

STREAMS_AND_EVENTS = """
side = torch.cuda.Stream()
began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
def prefetched(loader):
    for batch, in loader:
        with torch.cuda.stream(side):
            batch = batch.cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        yield batch
for epoch in range(4):
    for batch in prefetched(DataLoader(data, 6, shuffle=True, pin_memory=True)):
        began.record()
        step(batch)
        ended.record()
        torch.cuda.synchronize()
        assert began.elapsed_time(ended) > 0
finish(model)
"""

EPOCHS = """
for epoch in range(4):
    for batch, in DataLoader(data, 6, shuffle=True):
        step(batch.cuda())
finish(model)
"""

COMPILED = 'model = torch.compile(model, mode="{}")' + EPOCHS

NCCL = f"""
torch.distributed.init_process_group("nccl")
model = nn.parallel.DistributedDataParallel(model, [0])
{EPOCHS}
torch.distributed.destroy_process_group()
"""

ONE_RANK = "torchrun", "--standalone", "--nproc-per-node", "1", "train.py"


@pytest.mark.parametrize(
    ("script", "command"),
    [
        pytest.param(ON_CUDA + PINNED_WORKERS, (), id="pinned workers"),
        pytest.param(MIXED_PRECISION, (), id="mixed precision"),
        pytest.param(ON_CUDA + DATA_ON_THE_CARD, (), id="data on the card"),
        pytest.param(ON_CUDA + STREAMS_AND_EVENTS, (), id="streams and events"),
        pytest.param(ON_CUDA + COMPILED.format("default"), (), id="torch.compile"),
        pytest.param(ON_CUDA + COMPILED.format("reduce-overhead"), (), id="CUDA graphs"),
        pytest.param(ON_CUDA + NCCL, ONE_RANK, id="NCCL"),
    ],
)
def test_a_run_that_is_stopped_twice_ends_bit_identical(project, script, command):
    check_two_stops(project, script, command, (6, 11))


def test_a_set_up_with_no_seed_draws_the_same_data_on_the_card_again(project):
    script = """
import torch
from ticks import tick
rows = torch.randn(1 << 22, 4, device="cuda")
tick("drew", rows.sum().item())
model = torch.nn.Linear(4, 4).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for number in range(6):
    model(rows[number]).sum().backward()
    optimizer.step()
    tick(number)
"""
    project.env["PYTHONPATH"] = str(write_script(project.path, script))
    stop_at(project, 3, "exec", "train.py")
    project.guard("resume", "--exact")
    project.guard("exec", "train.py")
    first, resumed, other = (t for t in take_ticks(project.path)[0] if t.startswith("drew"))
    assert first == resumed != other


def test_the_agent_never_waits_for_the_card(project):
    script = """
import torch
rows, model = torch.randn(1 << 22, 4, device="cuda"), torch.nn.Linear(4, 4).cuda()
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
torch.cuda.set_sync_debug_mode("error")
for number in range(3000):
    model(rows[number]).sum().backward()
    optimizer.step()
"""
    project.guard("exec", project.write("train.py", script))
    manifest = project.manifest()
    assert (manifest["attempts"][0]["last_step"], manifest["warnings"]) == (3000, [])
