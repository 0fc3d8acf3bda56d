"""Random mistreatment of a real run, after which every promise must hold.

A failing seed replays with: pytest -m '' 'tests/test_chaos.py::test_the_promises_hold[SEED]'
"""

import hashlib
import random
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from support.checkpoint_files import torch_bytes
from support.nvml import Cards
from support.trainers import job, keeper, outcome, start, wait_frozen, wait_thawed
from support.waiting import wait_for

ROUNDS_IN_CI, ROUNDS = 10, 500

# Does each order in turn, on its main thread, and notes that it has.
TRAINER = """
from support.checkpoint_files import torch_bytes
signal.signal(signal.SIGUSR1, lambda *_: None)
signal.signal(signal.SIGINT, signal.SIG_DFL)

def write(path, step, whole):
    data = torch_bytes(step=step, optimizer=True, seed=step)
    Path(path).write_bytes(data if whole else data[: len(data) // 2])

def churn():
    os.setsid()
    while not os.path.exists("end"):
        os.waitpid(spawn(lambda: os._exit(0)), 0)
        time.sleep(0.01)

note("ready")
for number in range(1000):
    until(f"order{number}")
    exec(Path(f"order{number}").read_text())
    note(f"done{number}")
"""

FORKS = [
    "spawn()",
    "spawn(os.setsid)",
    "spawn(churn)",
    "spawn(lambda: (os.setsid(), spawn(), os._exit(0)))",
    "spawn(lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN))",
]


class Round:
    def __init__(self, project, cards, seed):
        self.project, self.cards, self.random = project, cards, random.Random(seed)
        self.guard = start(project, TRAINER, "--max-ram", "200M", "--grace", "0.5s")
        self.child, self.keeper = psutil.Process(project.status()["pid"]), keeper(project)
        self.holds, self.orders, self.keeper_alive = set(), 0, True
        self.whole_hashes, self.on_disk = set(), {}

    def order(self, code, wait=True):
        self.project.write("order", code).rename(self.project.path / f"order{self.orders}")
        if wait:
            self.project.wait_file(f"done{self.orders}")
        self.orders += 1

    def check_frozen_just_when_held(self):
        (wait_frozen if self.holds else wait_thawed)(self.project)
        self.project.wait_state("paused" if self.holds else "running")

    def heat_or_cool(self):
        self.holds ^= {"heat"}
        self.cards.set(0, temperature=83 if "heat" in self.holds else 50)
        wait_for(lambda: (self.reason() == "gpu_temp") == ("heat" in self.holds))

    def reason(self):
        return (self.project.status()["reason"] or {}).get("kind")

    def pause_or_resume(self):
        self.holds ^= {"hand"}
        refused = self.holds == {"heat"}
        self.project.guard("pause" if "hand" in self.holds else "resume", expect=int(refused))

    def fork(self):
        self.order(self.random.choice(FORKS))

    def save(self):
        step, whole = self.orders, self.random.random() < 0.7
        name = self.random.choice(["last.pt", f"step-{step}.pt"])
        sha256 = hashlib.sha256(torch_bytes(step=step, optimizer=True, seed=step)).hexdigest()
        self.whole_hashes.add(sha256)
        self.on_disk[str(self.project.path / name)] = "intact" if whole else "torn"
        self.order(f"write({name!r}, {step}, {whole})")

    def send_signal(self):
        self.guard.send_signal(self.random.choice([signal.SIGUSR1, signal.SIGWINCH]))

    def kill_a_worker(self):
        with suppress(IndexError, psutil.Error):
            self.random.choice([p for p in job(self.project) if p != self.child]).kill()

    def kill_the_keeper(self):
        self.keeper_alive = False
        with suppress(psutil.Error):
            self.keeper.kill()

    def kill_the_tracker(self):
        with suppress(psutil.Error):
            for process in psutil.Process(self.guard.pid).children():
                if process.cmdline()[-1:] == ["checkpoints"]:
                    process.kill()

    def mistreat(self):
        actions = [self.pause_or_resume, self.heat_or_cool, self.send_signal] * 2
        actions += [self.kill_a_worker, self.kill_the_keeper, self.kill_the_tracker]
        actions += [] if self.holds else [self.fork, self.save] * 6
        self.random.choice(actions)()
        self.check_frozen_just_when_held()

    def end(self):
        """End the run somehow, and return the exit status, state and reason to expect."""
        endings = [
            (self.guard.terminate, 143, "interrupted", "signal"),
            (lambda: self.project.guard("stop"), 143, "interrupted", "user"),
            (lambda: self.guard.send_signal(signal.SIGINT), -2, "interrupted", "user"),
            (lambda: self.cards.set(0, temperature=90), 124, "stopped", "gpu_temp"),
            (self.child.kill, 137, "failed", "signal"),
        ]
        if self.keeper_alive:
            endings += [(self.guard.kill, -9, "lost", "guard_died")] * 3
        if not self.holds:
            leak = "kept = b'x' * (260 << 20)"
            endings += [(lambda: self.order(leak, wait=False), 124, "stopped", "ram")]
            endings += [(lambda: self.order("os._exit(0)", wait=False), 0, "completed", None)] * 2
        act, *expected = self.random.choice(endings)
        act()
        return expected


@pytest.mark.parametrize(
    "seed",
    [n if n < ROUNDS_IN_CI else pytest.param(n, marks=pytest.mark.soak) for n in range(ROUNDS)],
)
def test_the_promises_hold(project, tmp_path, seed):
    run = Round(project, Cards(project, tmp_path), seed)
    for _ in range(run.random.randint(0, 8)):
        run.mistreat()
    expected = run.end()
    status = run.guard.wait()

    wait_for(lambda: not project.processes())
    assert [status, *outcome(project)] == expected
    checkpoints = project.manifest()["checkpoints"]
    assert {c["sha256"] for c in checkpoints if c["state"] == "intact"} <= run.whole_hashes
    assert {c["path"]: c["state"] for c in checkpoints if c["present"]} == run.on_disk
    if run.on_disk:
        subprocess.run(["sha256sum", "--check", "SHA256SUMS"], cwd=project.latest, check=True)
