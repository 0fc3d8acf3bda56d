"""The daemon's cost when idle, how soon a freed card is busy again, and a queue of 1,000 jobs."""

import os
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from itertools import pairwise

import psutil
from bench import MIB, SILENT, row, scratch_project, steady_cost

from support.job_queue import QueueHarness, UniqueCards
from support.waiting import wait_for

IDLE_S = 20
HANDOVERS = 7
JOBS = 1000
SETTLES_S = 3


@contextmanager
def harness_with(card_count):
    with scratch_project() as project:
        harness = QueueHarness(project)
        yield harness, UniqueCards(project, project.path.parent, card_count)


def cost(harness, seconds):
    daemon = psutil.Process(harness.daemon.pid)
    time.sleep(SETTLES_S)
    percent, _ = steady_cost({"daemon": daemon}, seconds)["daemon"]
    return f"{percent:.2f}% of a core, {daemon.memory_info().rss / MIB:.0f} MiB RSS"


def idle():
    print("The idle daemon, with 4 stand-in cards (target: under 0.2% and 40 MiB)")
    for options in ([], ["--metrics", "0"]):
        with harness_with(4) as (harness, _):
            harness.start_daemon(*options)
            row(" ".join(["guard daemon", *options]), cost(harness, IDLE_S))


def handovers(harness, names):
    """From the last act of each job's script to the first of the next one's."""
    wait_for(lambda: (harness.project.path / f"{names[-1]}.began").exists())

    def moment(name, suffix):
        return (harness.project.path / f"{name}.{suffix}").stat().st_mtime

    gaps = [moment(b, "began") - moment(a, "ended") for a, b in pairwise(names)]
    return f"median {statistics.median(gaps):.2f} s, worst {max(gaps):.2f} s"


def submit_relay(harness, *options):
    names = [f"leg-{number}" for number in range(HANDOVERS + 1)]
    for number, name in enumerate(names):
        line = f"touch {name}.began; sleep {1.5 + number / 29:.2f}; touch {name}.ended"
        harness.submit(name, *options, command=["sh", "-c", line])
    return names


def freed_card():
    print("From one job's end to the next one's start (target: under 2 s)")
    with harness_with(1) as (harness, _):
        names = submit_relay(harness)
        harness.start_daemon()
        row(f"{HANDOVERS} handovers of one card", handovers(harness, names))


def fill(harness):
    """Submit a sweep of JOBS runs, called job-0 and so on."""
    grid = "--grid=n=" + ",".join(map(str, range(JOBS)))
    sweep = "--sweep", "all", "--name", "job-{n}", grid, "--in-place"
    harness.project.guard("submit", *sweep, "sh", "-c", "sleep 600", "{n}")


def long_queue():
    print(f"With {JOBS:,} jobs queued and the daemon running (target: no command over 1 s)")
    with harness_with(1) as (harness, cards):
        row("submitting them as a sweep (target: 10 s)", f"{timed_s(fill, harness):.1f} s")
        cards.set(0, processes={os.getpid(): MIB})
        harness.start_daemon()
        row("the daemon, while they wait", cost(harness, IDLE_S / 2))
        bare_s = min(timed_s(subprocess.run, [sys.executable, "-c", "pass"]) for _ in range(5))
        for command in (
            *("submit true", "submit --after job-500 true", "queue", "queue --json"),
            *("queue front job-900", "queue cancel job-800", "status job-700", "ls"),
        ):
            took_s = timed_s(harness.project.guard, *command.split(), **SILENT)
            row(f"guard {command}", f"{took_s:.2f} s, {took_s / bare_s:.0f} × python -c pass")
        names = submit_relay(harness, "--priority", "1")
        cards.set(0, processes={})
        row(f"{HANDOVERS} handovers of one card", handovers(harness, names))
        took_s = timed_s(harness.project.guard, "queue", "cancel", "--all", **SILENT)
        row("guard queue cancel --all", f"{took_s:.2f} s, {took_s / bare_s:.0f} × python -c pass")


def timed_s(function, *arguments, **options):
    began_s = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began_s


if __name__ == "__main__":
    idle()
    freed_card()
    long_queue()
