"""What `guard serve` costs, and how soon Chromium shows it. Each server is new, so has no cache."""

import math
import statistics
import sys
import time
from contextlib import contextmanager
from random import Random
from subprocess import DEVNULL

import psutil
from bench import SILENT, cpu_s, row, run_sections, scratch_project
from records import SWEEP_MEMBER, copy_as_sweep, peak_mib

from guard.metrics import history
from guard.metrics.history import Point

from support import trainers
from support.browser import chromium, drawn
from support.pages import START_S, Server, started_run

IS_DRAWN = "() => [...charts.values()].some((chart) => chart.plot?.status === 1)"
ROUNDS = 5

# It prints the time as its loss, at moments that no poll is in step with, once after a silence.
CLOCK = """
import random
note("ready")
until("go")
for step in range(1, 21):
    print(f"step={step} loss={time.time() % 1000:.3f}", flush=True)
    time.sleep(20 if step == 19 else 2 + random.random())
"""


@contextmanager
def new_page():
    with chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(200_000)
        yield page


def first_views(project, page, rounds, **query):
    """For each new server: the seconds to its table and to its curves, and its peak RSS."""
    for _ in range(rounds):
        server = Server(project, stderr=DEVNULL)
        began_s = time.monotonic()
        page.goto(server.url(**query), wait_until="commit")
        page.wait_for_selector("#table")
        table_s = time.monotonic() - began_s
        page.wait_for_function(IS_DRAWN)
        yield table_s, time.monotonic() - began_s, peak_mib(server.process)
        server.stop()


def spread(times):
    return f"{statistics.median(times):.2f} s, {min(times):.2f} to {max(times):.2f}"


def core_percent(server, seconds):
    before_s = cpu_s(process := psutil.Process(server.process.pid))
    time.sleep(seconds)
    return 100 * (cpu_s(process) - before_s) / seconds


def many_runs(count=1000):
    """1,000 runs of 40 settings and 5 metrics. Targets: 1 s, 150 MB, and no CPU when idle"""
    with scratch_project() as project, new_page() as page:
        project.guard("exec", trainers.script(project, SWEEP_MEMBER), "--out", "{output_dir}")
        copy_as_sweep(project, count)
        began_s = time.monotonic()
        project.guard("ls")
        row("guard ls, for scale", f"{time.monotonic() - began_s:.2f} s")
        table_s, curves_s, peaks = zip(*first_views(project, page, ROUNDS), strict=True)
        row("the machine and the table", spread(table_s))
        row("with 6 runs' curves", f"{spread(curves_s)}; {max(peaks):.0f} MiB")
        server = Server(project, stderr=DEVNULL)
        page.goto(server.address)
        page.wait_for_function(IS_DRAWN)
        row("the server's CPU while a page is open", f"{core_percent(server, 20):.1f}% of a core")
        page.goto("about:blank")
        time.sleep(15)  # its threads and connections end
        row("and once none is", f"{core_percent(server, 20):.4f}% of a core")


def many_runs_x10():
    """The same for 10,000"""
    many_runs(10_000)


def noisy_history(run, count, random):
    for first in range(0, count, 10_000):
        steps = range(first, first + 10_000)
        losses = (math.exp(-step / count) + random.random() / 10 for step in steps)
        points = (
            Point(step=step, values={"loss": loss}, time_s=START_S + step / 5, source="logged")
            for step, loss in zip(steps, losses, strict=True)
        )
        history.append(run, points)
    history.append(run, [Point(step=count // 3, values={"loss": 9}, time_s=0, source="logged")])


def long_curves():
    """Ten curves, each with one spike. Targets: 2 s, and ten times the points in no more memory"""
    for count, rounds in ((100_000, ROUNDS), (1_000_000, 1)):
        with scratch_project() as project, new_page() as page:
            runs = [started_run(project, f"run{n}", metrics={"loss": 1}) for n in range(10)]
            for number, run in enumerate(runs):
                noisy_history(run, count, Random(number))
            views = first_views(project, page, rounds, pick=[run.id for run in runs])
            _, curves_s, peaks = zip(*views, strict=True)
            spikes = sum(max(high) == 9 for high in drawn(page, "loss")["high"])
            row(
                f"{count:,} points each",
                f"{spread(curves_s)}; {max(peaks):.0f} MiB; {spikes} spikes",
            )


def new_values():
    """From a script's print to its point on the chart, 20 times. Target: 2 s"""
    with scratch_project() as project, new_page() as page:
        trainers.start(project, CLOCK, **SILENT)
        page.goto(Server(project, stderr=DEVNULL).address)
        project.write("go")
        delays_s = []
        while len(delays_s) < 20:
            if values := (drawn(page, "loss") or {"values": [[]]})["values"][0][len(delays_s) :]:
                delays_s.append((time.time() - values[0]) % 1000)
            time.sleep(0.02)
        row("the first, which also makes the chart", f"{delays_s[0]:.2f} s")
        row("the others", spread(delays_s[1:]))


if __name__ == "__main__":
    larger = [many_runs_x10] if sys.argv[1:] else []
    run_sections([many_runs, long_curves, new_values, *larger])
