"""A model of a card that cannot run flat out, for the heat policy and for a real guard.

Its die is 10 °C hotter than its heat sink while it works, and gets there with a time constant of
0.3 s; both were measured on an H200. The heat sink is a guess at an air-cooled card.
"""

import math
import random
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

from guard.core import procfs
from guard.policy.readings import Readings
from guard.runs.records import Gpu

from support.policies import AllPolicies
from support.trainers import wait_frozen, wait_thawed

LIMIT_C, FULL_POWER_W = 82, 350
CARDS = [(84, 20), (89, 20), (89, 8), (95, 40)]  # where each would settle; its sink's time constant

_ROOM_C, _DIE_C, _DIE_TAU_S, _IDLE_SHARE = 30, 10, 0.3, 0.2


@dataclass
class HotCard:
    settles_at_c: float
    sink_tau_s: float
    drain_s: float = 0  # for which queued kernels go on after their process is paused
    sink_c: float = 70
    die_c: float = 0  # above the sink
    paused_s: float = 0  # in this pause
    worked_s: float = 0
    peak_c: float = 0

    @property
    def temperature_c(self):
        return self.sink_c + self.die_c

    @property
    def power_w(self):
        return FULL_POWER_W * (1 if self.paused_s <= self.drain_s else _IDLE_SHARE)

    @property
    def best_share(self):
        """Of the time, for a perfect controller that keeps the die at the limit."""
        power = (LIMIT_C - _DIE_C - _ROOM_C) / (self.settles_at_c - _DIE_C - _ROOM_C)
        return (power - _IDLE_SHARE) / (1 - _IDLE_SHARE)

    def advance(self, seconds, is_paused):
        self.paused_s = self.paused_s + seconds if is_paused else 0
        power = self.power_w / FULL_POWER_W
        sink_c = _ROOM_C + power * (self.settles_at_c - _DIE_C - _ROOM_C)
        die_c = _DIE_C if power == 1 else 0
        self.sink_c = sink_c + (self.sink_c - sink_c) * math.exp(-seconds / self.sink_tau_s)
        self.die_c = die_c + (self.die_c - die_c) * math.exp(-seconds / _DIE_TAU_S)
        self.worked_s += seconds if power == 1 else 0
        self.peak_c = max(self.peak_c, self.temperature_c)


def simulate(card, limits, seconds, *, whole=round, policy=None, start_s=0):
    """Yield the policy's decisions on the card, which is read in `whole` degrees, as NVML does."""
    policy, jitter, tick_s = policy or AllPolicies(limits), random.Random(0), 0.01
    is_paused, read_at_s, wake_at_s = False, 0, None
    for tick in range(round(seconds / tick_s)):
        now_s = start_s + tick * tick_s
        card.advance(tick_s, is_paused)
        if is_read := now_s >= read_at_s:
            gpu = Gpu(uuid="a", index=0, temperature_c=whole(card.temperature_c))
            gpu.power_w, gpu.min_power_limit_w = card.power_w, 100
            read_at_s = now_s + jitter.uniform(0.24, 0.26)
        if is_read or (wake_at_s and now_s >= wake_at_s):
            decision = policy.decide(Readings(gpus=[gpu]), now_s)
            holding = decision.holding
            is_paused = bool(decision.pause_reasons or (holding and holding.is_pausing))
            wake_at_s = holding and holding.resume_at_s
            yield decision


def into_short_pause(project, cards):
    """The card stays hot, so that this lasts for 4 s."""
    cards.set(0, temperature=LIMIT_C)
    project.wait_state("paused")
    cards.set(0, temperature=70)
    project.wait_state("running")
    cards.set(0, temperature=LIMIT_C)
    wait_frozen(project)
    assert project.status()["state"] == "running"


def into_hold(project, cards):
    """Between two short pauses."""
    into_short_pause(project, cards)
    cards.set(0, temperature=70)
    wait_thawed(project)


@contextmanager
def heating(card, cards, process):
    """Have the first of the stand-in `cards` follow the model, as this psutil process works."""
    done = threading.Event()

    def follow():
        last_s = time.monotonic()
        while not done.wait(0.01) and process.is_running():
            now_s, is_paused = time.monotonic(), _is_stopped(process.pid)
            card.advance(now_s - last_s, is_paused)
            cards.set(0, temperature=round(card.temperature_c), power_w=card.power_w)
            last_s = now_s

    thread = threading.Thread(target=follow)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _is_stopped(pid):
    stat = procfs.stat(pid)
    return stat is not None and stat.state == "T"
