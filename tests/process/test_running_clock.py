import os
import subprocess
import time
from contextlib import ExitStack

from guard.process.running_clock import RunningClock, cpu_share
from guard.process.tree import Tree


def test_it_falls_behind_for_a_tree_that_waits_for_a_core_and_not_for_one_that_sleeps():
    core = str(min(os.sched_getaffinity(0)))
    spin = ["taskset", "-c", core, "sh", "-c", "while :; do :; done"]
    with ExitStack() as stack:
        commands = spin, ["nice", "-n19", *spin], ["sh", "-c", "echo; read line"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        _, starved, asleep = processes = [
            stack.enter_context(subprocess.Popen(command, **pipes)) for command in commands
        ]
        for process in processes:
            stack.callback(process.kill)
        asleep.stdout.readline()
        clocks = [(starved, RunningClock(99)), (starved, RunningClock(0.1))]
        clocks.append((asleep, RunningClock(99)))
        for _ in range(20):
            time.sleep(0.05)
            for process, clock in clocks:
                clock.tick(Tree(lambda pid=process.pid: [pid]).members(), is_writing=False)
        free, capped, wall = (clock.now_s for _, clock in clocks)
        assert free < capped - 0.5 < wall
        assert cpu_share(Tree(lambda: [starved.pid]).members()) < 0.5
