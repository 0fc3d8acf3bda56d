"""What guard costs and how fast it acts. Name sections to run only those."""

import hashlib
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil
from bench import (
    MIB,
    SILENT,
    guards_own,
    pss_mib,
    row,
    run_sections,
    scratch_project,
    steady_cost,
    total,
)

from guard.core.hashing import hash_file, hash_files
from guard.formats.inspect import inspect_file
from guard.policy.readings import Disk, MachineRam, Ram, Readings
from guard.runs.records import Gpu
from guard.runs.run import RunFolder, take_lock
from guard.supervisor.console import Console
from guard.supervisor.isolation import ErrorBoundary
from guard.supervisor.recorder import BackgroundWriter, LiveRecord

from support import trainers
from support.checkpoint_files import write_safetensors
from support.nvml import Cards
from support.policies import AllPolicies
from support.project import BIN, GUARD
from support.waiting import wait_for

SETTLE_S, WINDOW_S = 10, 30

SUPERVISORD = """
[supervisord]
nodaemon=true
[program:job]
command=sh job.sh
"""


def peers(project):
    project.write("supervisord.conf", SUPERVISORD)
    job = ["sh", "job.sh"]
    return {
        "psutil loop": [sys.executable, Path(__file__).with_name("psutil_loop.py"), *job],
        "supervisord": [BIN / "supervisord", "-c", "supervisord.conf"],
        "torchrun": [BIN / "torchrun", "--no-python", *job],
        "guard": [GUARD, "exec", *job],
    }


def idle_cost(tool, subprocesses=16, files=0):
    with scratch_project() as project:
        project.write("job.sh", "sleep 999 &\n" * subprocesses + "wait\n")
        for number in range(files):
            project.write(f"data/{number // 1000}/{number}.jpg")
        process = subprocess.Popen(
            peers(project)[tool], cwd=project.path, env=project.env, **SILENT
        )
        time.sleep(SETTLE_S)
        own = guards_own(process) if tool == "guard" else {tool: psutil.Process(process.pid)}
        return steady_cost(own, WINDOW_S)


def steady():
    """Steady CPU and PSS, with 16 idle subprocesses"""
    loop_percent = None
    for tool in ("psutil loop", "supervisord", "torchrun", "guard"):
        costs = idle_cost(tool)
        percent, pss = total(costs)
        loop_percent = loop_percent or percent
        row(tool, f"{percent:.3f}% of a core ({percent / loop_percent:.2f} ×), {pss:.1f} MiB")
    for name, (percent, pss) in costs.items():
        row(f"  of which {name}", f"{percent:.3f}% of a core, {pss:.1f} MiB")


def scale():
    """Steady cost at ten times the processes and files"""
    for label, tool, options in [
        ("psutil loop, 160 subprocesses", "psutil loop", {"subprocesses": 160}),
        ("guard, 160 subprocesses", "guard", {"subprocesses": 160}),
        ("guard, 10,000 files in its directory", "guard", {"files": 10_000}),
        ("guard, 100,000 files in its directory", "guard", {"files": 100_000}),
    ]:
        row(label, "{:.3f}% of a core, {:.1f} MiB".format(*total(idle_cost(tool, **options))))


def start_delay_s(tool):
    with scratch_project() as project:
        project.write("job.sh", "date +%s.%N > part; mv part started; sleep 999")
        command, began = peers(project)[tool], time.time()
        subprocess.Popen(command, cwd=project.path, env=project.env, **SILENT)
        time.sleep(0.3)
        return float(project.wait_file("started").read_text()) - began


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def start():
    """Delay before the child starts, median"""
    bare, guard = [], []
    for _ in range(21):
        guard.append(start_delay_s("guard"))
        bare.append(timed(lambda: subprocess.run([sys.executable, "-c", "pass"])))
    delays = {"python -c pass": bare, "guard": guard}
    for tool in ("psutil loop", "supervisord", "torchrun"):
        delays[tool] = [start_delay_s(tool) for _ in range(3)]
    for tool, times in delays.items():
        median = statistics.median(times)
        row(tool, f"{median * 1000:.0f} ms ({median / statistics.median(bare):.1f} ×)")


# Notes what it holds after every 4 MiB. It has no handler, so the first signal is the last.
HUNGRY = """
import mmap, threading
if sys.argv[2] == "hashing":
    os.rename(sys.argv[3], "big.safetensors")
    os.utime("big.safetensors")
    time.sleep(4)  # sooner after a save, a stop would wait for its next file
held = os.open("held", os.O_WRONLY | os.O_CREAT)
statm = os.open("/proc/self/statm", os.O_RDONLY)
def allocate():
    memory = mmap.mmap(-1, 3 << 30, flags=mmap.MAP_PRIVATE)
    memory.madvise(getattr(mmap, sys.argv[1]))
    for start in range(0, 3 << 30, 4 << 20):
        memory[start : start + (4 << 20) : 4096] = bytes(1024)
        os.pwrite(held, os.pread(statm, 99, 0), 0)
    time.sleep(60)
threading.Thread(target=allocate).start()
"""


def overshoot_mib(advice, load):
    with scratch_project() as project:
        waiting = project.path.parent / "waiting"
        if load == "hashing":
            sparse_safetensors(waiting, 8 << 30)
        arguments = [trainers.script(project, HUNGRY), advice, load, waiting]
        project.guard("exec", "--max-ram", "2G", "--keep", "none", *arguments, expect=124)
        _, resident, shared = map(int, (project.path / "held").read_text().split()[:3])
        return (resident - shared) * os.sysconf("SC_PAGE_SIZE") / MIB - 2048


def sparse_safetensors(path, size):
    header = f'{{"w":{{"dtype":"U8","shape":[{size}],"data_offsets":[0,{size}]}}}}'.encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, 8 + len(header) + size)


def overshoot():
    """Overshoot of --max-ram 2G at the first signal, worst of 5"""
    for label, *options in [
        ("small pages", "MADV_NOHUGEPAGE", "idle"),
        ("huge pages", "MADV_HUGEPAGE", "idle"),
        ("huge pages, while 8 GiB is hashed", "MADV_HUGEPAGE", "hashing"),
    ]:
        row(label, f"{max(overshoot_mib(*options) for _ in range(5)):.0f} MiB")


def until(condition):
    while not condition():
        time.sleep(0.001)


def reaction_s():
    with scratch_project() as project:
        cards = Cards(project, project.path.parent)
        guard = trainers.start(
            project, f"[spawn() for _ in range(16)]\n{trainers.STUBBORN}", **SILENT
        )
        tree = trainers.job(project)
        time.sleep(1 + random.random())
        cards.set(0, temperature=83)
        frozen_s = timed(lambda: until(lambda: all(p.status() == "stopped" for p in tree)))
        guard.kill()
        return frozen_s, timed(lambda: until((project.path / "asked").exists))


def reaction():
    """Reaction with 17 processes and the stand-in GPU, worst of 10"""
    frozen_s, asked_s = map(max, zip(*(reaction_s() for _ in range(10)), strict=True))
    row("from a hot reading to a frozen tree", f"{frozen_s:.2f} s")
    row("from SIGKILL of guard to the trainer's SIGTERM", f"{asked_s:.2f} s")


def hashing():
    """Hashing and checking 4 files of 256 MiB in the page cache, best of 3"""

    def bare():
        for path in paths:
            with path.open("rb") as file:
                hashlib.file_digest(file, "sha256")

    with scratch_project() as project:
        first = write_safetensors(project.path / "0.safetensors", size_bytes=255 * MIB)
        paths = [first, *(project.path / f"{number}.safetensors" for number in (1, 2, 3))]
        for path in paths[1:]:
            path.write_bytes(first.read_bytes())
        ways = {
            "hashlib": bare,
            "guard, one at a time": lambda: [(inspect_file(p), hash_file(p)) for p in paths],
            "guard, as a folder": lambda: ([*map(inspect_file, paths)], [*hash_files(paths)]),
        }
        times = {label: min(timed(way) for _ in range(3)) for label, way in ways.items()}
    for label, seconds in times.items():
        row(label, f"{4 * 255 * MIB / seconds / 1e6:.0f} MB/s ({times['hashlib'] / seconds:.2f} ×)")


def output():
    """4 GB of output through a pipe, start and exit included"""
    with scratch_project() as project:
        for label, prefix in (("alone", ""), ("through guard", "guard exec --quiet")):
            command = ["sh", "-c", f"{prefix} head -c 4000000000 /dev/zero | cat >/dev/null"]
            seconds = timed(lambda c=command: subprocess.run(c, cwd=project.path, env=project.env))
            row(label, f"{4000 / seconds:.0f} MB/s")
        kept = sum(path.stat().st_size for path in project.latest.glob("output.log*"))
        row("output.log and output.log.1", f"{kept / MIB:.0f} MiB")


SAVING = """
for batch, steps in enumerate([range(1000), range(1000, 10_000)]):
    for step in steps:
        save(f"out/step-{step}.pt", step=step)
        if sys.argv[1] == "pruned" and step >= 200:
            os.remove(f"out/step-{step - 200}.pt")
        time.sleep(0.005)
    until(f"go{batch}")
"""


def checkpoints():
    """guard's PSS as checkpoints come at 200 a second"""
    for fate in ("pruned", "kept"):
        with scratch_project() as project:
            guard = project.start("exec", trainers.script(project, SAVING), fate, **SILENT)
            for batch, count in enumerate([1000, 10_000]):
                last = f"step-{count - 1}.pt"
                wait_for(lambda last=last: last in str(project.status().get("checkpoint")), 600)
                time.sleep(SETTLE_S)
                percent, pss = total(steady_cost(guards_own(guard), SETTLE_S))
                row(f"after {count:,}, {fate}", f"{pss:.1f} MiB, then {percent:.3f}% of a core")
                project.write(f"go{batch}")
            row(f"exit after 10,000, {fate}", f"{timed(guard.wait):.1f} s")


def week():
    """A week of samples through the policies and the live record, without the waits"""
    with scratch_project() as project:
        project.guard("exec", "true")
        run = RunFolder(project.latest)
        manifest, writer = run.read_manifest(), BackgroundWriter(run, take_lock(run), print)
        policy = AllPolicies(manifest.limits)
        record = LiveRecord(manifest, 1, writer, Console(quiet=True), ErrorBoundary(print), print)
        for day in range(7):
            for second in range(day * 86400, (day + 1) * 86400):
                held = random.randrange(1 << 32)
                readings = Readings(
                    machine=MachineRam(1 << 36, (1 << 35) - held),
                    ram=Ram(held, held, held),
                    gpus=[Gpu(uuid="GPU-0", temperature_c=random.randrange(70, 84))],
                    disks=[Disk("/", 1 << 40, 1 << 41)],
                )
                policy.decide(readings, second)
                record.observe(readings)
                writer.put_status(record._status(), to_history=second % 5 == 0)
                if second % 600 == 0:
                    writer.flush(timeout_s=10)
            if day in (0, 6):
                history = f"status.jsonl {run.history_file.stat().st_size / MIB:.0f} MiB"
                row(f"after day {day + 1}", f"{pss_mib(psutil.Process()):.1f} MiB PSS, {history}")


SECTIONS = [steady, start, overshoot, reaction, hashing, output, scale, checkpoints, week]

if __name__ == "__main__":
    run_sections(SECTIONS)
