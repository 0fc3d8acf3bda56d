"""The machine, its live runs and the queue at one moment, for `guard top` and the live page."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from guard.core.errors import GuardError
from guard.daemon.admission import CardState
from guard.daemon.gpus import GpuScanner
from guard.daemon.queue import Queue, QueueEntry
from guard.daemon.status import MachineStatus, read_status
from guard.policy.gpu import temperatures
from guard.policy.limits import limits_from
from guard.policy.readings import MachineRam
from guard.runs.lookup import all_runs
from guard.runs.records import Gpu, Limits
from guard.runs.run import RunFolder
from guard.runs.settings import Settings
from guard.sensors.memory import SystemMemory
from guard.views.run_view import RunView, view_run

_ENDED_RUNS = 5
_LISTING_EVERY_S = 2.0


@dataclass
class CardView:
    """A card, who is on it, and the limits that hold for it."""

    gpu: Gpu
    runs: list[RunView]
    other_user: str | None  # a program that is of none of `runs`
    heat_limit_c: float | None
    power_limit_w: float | None


@dataclass
class Overview:
    ram: MachineRam
    limits: Limits  # those that a run started here now would get
    cards: list[CardView]
    gpu_problem: str | None
    live: list[RunView]
    ended: list[RunView]  # the last few, the newest first
    jobs: list[QueueEntry]  # the whole queue, with those that have started
    daemon: MachineStatus | None

    @property
    def queued(self) -> list[QueueEntry]:
        return [entry for entry in self.jobs if entry.start is None]


class OverviewReader:
    """It costs nothing between calls to `read`."""

    def __init__(self, view: Callable[[RunFolder], RunView] = view_run) -> None:
        self._view = view
        self._queue, self._memory, self._scanner = Queue(), SystemMemory(), GpuScanner()
        self._limits = self._read_limits()
        self._listed: list[RunFolder] = []
        self._listed_at_s = float("-inf")

    def read(self, runs_dirs: Iterable[Path]) -> Overview:
        """With the runs in these folders, and the queue's jobs wherever they are."""
        with suppress(GuardError, OSError):  # guard.toml is being edited
            self._limits = self._read_limits()
        jobs = self._entries()
        waiting = {entry.run for entry in jobs if entry.start is None}
        started = [entry.run for entry in jobs if entry.start]
        runs = dict.fromkeys([*self._runs_to_show(runs_dirs, waiting), *started])
        views = list(self._views(run for run in runs if run not in waiting))
        live, daemon = [view for view in views if view.live], read_status()
        here = [view for view in live if view.other_host is None]
        cards, gpu_problem = self._scanner.scan(_pids(here))
        return Overview(
            ram=MachineRam(*self._memory.read()[:2]),
            limits=self._limits,
            cards=[self._card_view(card, live, daemon) for card in cards],
            gpu_problem=gpu_problem,
            live=live,
            ended=[view for view in reversed(views) if not view.live][:_ENDED_RUNS],
            jobs=jobs,
            daemon=daemon,
        )

    def _read_limits(self) -> Limits:
        return limits_from(Settings({}, Path.cwd()), self._memory.read().total_bytes)

    def _card_view(
        self, card: CardState, live: list[RunView], daemon: MachineStatus | None
    ) -> CardView:
        gpu = card.gpu
        runs = [view for view in live if any(_uses(gpu, own) for own in view.status.gpus)]
        given_to = daemon.users.get(gpu.uuid) if daemon and not runs else None
        pause_c, _, abort_c = temperatures(runs[0].manifest.limits if runs else self._limits, gpu)
        limit_c = pause_c or abort_c or gpu.slowdown_temperature_c
        return CardView(gpu, runs, card.outside_user or given_to, limit_c, card.power_limit_w)

    def _entries(self) -> list[QueueEntry]:
        try:
            return self._queue.entries()
        except OSError:  # someone else's state folder
            return []

    def _runs_to_show(self, runs_dirs: Iterable[Path], waiting: set[RunFolder]) -> list[RunFolder]:
        """The newest ended runs, and all with a lock file. This avoids reading every manifest."""
        if time.monotonic() - self._listed_at_s >= _LISTING_EVERY_S:
            runs = []
            for folder in runs_dirs:
                with suppress(OSError):  # another user's
                    runs += [run for run in all_runs(folder) if run not in waiting]
            locked = [os.path.exists(run.lock_file) for run in runs]
            newest = set([n for n, is_locked in enumerate(locked) if not is_locked][-_ENDED_RUNS:])
            self._listed = [run for n, run in enumerate(runs) if locked[n] or n in newest]
            self._listed_at_s = time.monotonic()
        return self._listed

    def _views(self, runs: Iterable[RunFolder]) -> Iterator[RunView]:
        for run in runs:
            with suppress(GuardError, OSError):  # removed or damaged; guard ls reports the latter
                if (view := self._view(run)).status.state != "queued":
                    yield view


def _pids(live: list[RunView]) -> list[int]:
    """The runs' supervisors, and their children, which are not below them if attached."""
    supervisors = [a.supervisor for view in live for a in view.manifest.attempts[-1:]]
    pids = [supervisor.process.pid for supervisor in supervisors if supervisor]
    return pids + [view.status.pid for view in live if view.status.pid]


def _uses(card: Gpu, own: Gpu) -> bool:
    """Whether a run uses `card`. A run lists every visible card until it is seen on one."""
    return own.uuid == card.uuid and own.vram_bytes != 0
