"""What the agent costs a script. Name sections to run only those."""

import json
import os
import statistics
import subprocess
import sys
import time
from subprocess import PIPE

from bench import SILENT, cpu_s, guards_own, row, run_sections, scratch_project

from support.waiting import wait_for

STARTS = """
import json, os, statistics, subprocess, sys, time
bare = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "GUARD_AGENT")}
def start_s(environment):
    began_s = time.perf_counter()
    subprocess.run([sys.executable, "-c", sys.argv[1]], env=environment, check=True)
    return time.perf_counter() - began_s
pairs = [(start_s(bare), start_s(os.environ)) for _ in range(201)]
print(json.dumps([statistics.median(times) for times in zip(*pairs)]))
"""


def start():
    """A Python's start with the agent and without, median of 201 alternating pairs"""
    for code in ("pass", "import argparse, random; argparse.ArgumentParser().parse_args()"):
        with scratch_project() as project:
            printed = project.guard("exec", project.write("starts.py", STARTS), code).stdout
        bare_s, agent_s = json.loads(printed)
        added = f"{(agent_s - bare_s) * 1000:+.1f} ms to {bare_s * 1000:.1f}"
        row(code.partition(";")[0], f"{added} ({agent_s / bare_s:.2f} ×)")


EMPTY_STEPS = """
import time, torch
class Idle(torch.optim.Optimizer):
    def step(self):
        pass
def train(optimizer, loader):
    for _ in range(40):
        began_s = time.perf_counter()
        for _ in loader:
            optimizer.step()
        times_s.append((time.perf_counter() - began_s) / len(loader))
times_s = []
train(Idle([torch.zeros(1)], {}), torch.utils.data.DataLoader(range(1000), None))
print(min(times_s))
"""


def step():
    """A plain loop's step that does no work, best of 40,000 in each of 5 alternating pairs"""
    with scratch_project() as project:
        script = project.write("train.py", EMPTY_STEPS)
        pairs = [
            [float(project.guard("exec", *flag, script).stdout) for flag in (["--no-agent"], [])]
            for _ in range(5)
        ]
    bare_s, agent_s = map(min, zip(*pairs, strict=True))
    added = f"{(agent_s - bare_s) * 1e6:+.1f} µs to {bare_s * 1e6:.1f}"
    row("a batch and an optimizer's step", f"{added} ({agent_s / bare_s:.2f} ×)")


# It answers each line of its input. Its steps take no time, so the longest gap is a snapshot.
LARGE_STATE = """
import json, os, select, sys, time, torch
def memory_kib(name):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if name in line)
def save():
    time.sleep(4)  # a virtual machine writes twice as fast to memory that has just been freed
    began_s = time.perf_counter()
    torch.save([model.state_dict(), optimizer.state_dict()], "plain.bin")
    took_s, size = time.perf_counter() - began_s, os.path.getsize("plain.bin")
    os.replace("plain.bin", "last.bin")  # as with snapshots, the last stays until there is another
    return took_s, size
data = torch.randn(1 << 27)
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(96)))
optimizer = torch.optim.AdamW(model.parameters())
model(data[:1024]).sum().backward()
gap_s, last_s = 0, time.perf_counter()
while True:
    optimizer.step()
    optimizer.zero_grad()
    gap_s = max(gap_s, time.perf_counter() - last_s)
    if select.select([sys.stdin], [], [], 0.001)[0]:
        sys.stdin.readline()
        print(json.dumps([gap_s, memory_kib("VmHWM") / memory_kib("VmRSS"), *save()]), flush=True)
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
        gap_s = 0
    last_s = time.perf_counter()
"""


def snapshot():
    """A snapshot of 1.2 GB of weights and AdamW state, beside 0.5 GB of data; median of 7"""
    with scratch_project() as project:
        script = project.write("train.py", LARGE_STATE)
        guard = project.start("exec", script, **SILENT | {"stdin": PIPE, "stdout": PIPE})

        def measure():
            guard.stdin.write(b"\n")
            guard.stdin.flush()
            return json.loads(guard.stdout.readline())

        def one_round():
            time.sleep(4)  # as the script does before its own save
            project.guard("snapshot")
            return measure()

        measure()
        rounds = [one_round() for _ in range(7)]
        size = project.manifest()["snapshot"]["size_bytes"]
    gaps_s, peaks, saves_s, sizes = zip(*rounds, strict=True)
    gap_s, save_s = statistics.median(gaps_s), statistics.median(saves_s)
    row("training waits", f"{gap_s:.2f} s ({gap_s / save_s:.2f} × torch.save)")
    row("peak RAM, worst", f"{max(peaks):.3f} × the usual")
    row("size", f"{size / sizes[0]:.3f} × torch.save's")


SLOW_DATA = """
import os, time, torch
class Slow:
    def __len__(self):
        return 1000
    def __getitem__(self, row):
        time.sleep(0.01)
        return torch.ones(1)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
loader = torch.utils.data.DataLoader(Slow(), shuffle=True, num_workers={workers})
os.environ["SET_UP_AT"] = str(time.time())
for batch in loader:
    model(batch).sum().backward()
    optimizer.step()
    print(time.time() - float(os.environ["SET_UP_AT"]), flush=True)
"""


def position():
    """From the end of the set-up to the next step, on a resume at batch 500 of a slow loader"""
    for workers in (0, 2):
        with scratch_project() as project:
            script = project.write("train.py", SLOW_DATA.format(workers=workers))
            guard = project.start("exec", script, **SILENT | {"stdout": PIPE})
            loading_s = [float(guard.stdout.readline()) for _ in range(500)][-1]
            project.guard("stop")
            guard.communicate()
            resuming_s = float(project.guard("resume", "--exact").stdout.split()[0])
        row(
            f"{workers} workers",
            f"{resuming_s:.2f} s ({resuming_s / loading_s:.2f} × loading them)",
        )


# For each line of its input it takes a burst of steps, and prints a loss and a step's time.
IN_BURSTS = """
import itertools, sys, time, torch
torch.manual_seed(0)
passes, steps, device = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
layers = [layer for _ in range(4) for layer in (torch.nn.Linear(256, 256), torch.nn.ReLU())]
model = torch.nn.Sequential(*layers).to(device)
optimizer = torch.optim.AdamW(model.parameters())
loader = torch.utils.data.DataLoader(torch.randn(128 * steps, 256), 128, shuffle=True)
for burst, _ in enumerate(sys.stdin):
    began_s = time.perf_counter()
    for batch in loader:
        batch = batch.to(device)
        optimizer.zero_grad()
        for _ in range(passes):
            loss = (model(batch) - batch).square().mean()
            loss.backward()
        optimizer.step()
    step_s = (time.perf_counter() - began_s) / steps
    print(f"step={steps * burst} loss={loss.item():.4f}", step_s, flush=True)
"""
WARM_UP_BURSTS, BURSTS, PROCESS_PAIRS = 20, 150, 16


def burst_s(process):
    process.stdin.write(b"\n")
    process.stdin.flush()
    return float(process.stdout.readline().split()[-1])


def interleaved(*arguments):
    """A bare trainer and a guarded one take turns on one core.

    Returns the mean step of each, and the share of a core that guard's own processes took.
    """
    core = {min(os.sched_getaffinity(0))}
    pipes = SILENT | {"stdin": PIPE, "stdout": PIPE}
    with scratch_project() as project:
        script = project.write("train.py", IN_BURSTS)
        bare = subprocess.Popen([sys.executable, script, *arguments], env=project.env, **pipes)
        guarded = project.start("exec", script, *arguments, **pipes)
        for process in (bare, guarded):
            burst_s(process)
        for pid in (bare.pid, wait_for(project.status)["pid"]):
            os.sched_setaffinity(pid, core)
        for _ in range(WARM_UP_BURSTS):
            burst_s(bare), burst_s(guarded)
        own = guards_own(guarded).values()
        before_s, began_s = sum(map(cpu_s, own)), time.monotonic()
        pairs = [(burst_s(bare), burst_s(guarded)) for _ in range(BURSTS)]
        share = (sum(map(cpu_s, own)) - before_s) / (time.monotonic() - began_s)
        bare.communicate()
    return *(statistics.mean(times) for times in zip(*pairs, strict=True)), share


def slowdown(passes=1, steps=10, device="cpu"):
    """Training under guard with its agent, in bursts that alternate with a bare trainer's"""
    pairs = [interleaved(str(passes), str(steps), device) for _ in range(PROCESS_PAIRS)]
    bare_s, _, shares = zip(*pairs, strict=True)
    changes = [guarded / bare - 1 for bare, guarded, _ in pairs]
    error = 2 * statistics.stdev(changes) / len(changes) ** 0.5
    row("a step, alone", f"{statistics.mean(bare_s) * 1000:.1f} ms")
    row("under guard, ± two standard errors", f"{statistics.mean(changes):+.2%} ± {error:.2%}")
    row("guard's own processes meanwhile", f"{statistics.mean(shares):.2%} of a core")


def slowdown_x10():
    """The same, with steps that take about ten times as long"""
    slowdown(passes=14, steps=1)  # larger tensors would make each process 2% faster or slower


SECTIONS = [start, step, snapshot, position, slowdown, slowdown_x10]

if __name__ == "__main__":
    run_sections(SECTIONS)
