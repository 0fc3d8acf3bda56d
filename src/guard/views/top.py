"""Collects what `guard top` shows: the machine, the runs and the queue, with recent history."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from guard.core import clock
from guard.core.errors import GuardError
from guard.core.units import KIB
from guard.daemon.gpus import GpuScanner
from guard.daemon.queue import Queue, QueueEntry
from guard.daemon.status import MachineStatus, read_status
from guard.metrics.history import from_record
from guard.policy.limits import limits_from
from guard.policy.readings import MachineRam
from guard.runs.lookup import all_runs
from guard.runs.records import Gpu, Limits, Status, highest
from guard.runs.run import RunFolder
from guard.runs.settings import Settings
from guard.runs.tails import last_records
from guard.sensors.memory import SystemMemory
from guard.supervisor.samplers import GpuSampler
from guard.views.run_view import RunView, view_run
from guard.views.wording import leading_metric

WINDOW_S = 300
_TAIL_BYTES = 256 * KIB  # five minutes of status.jsonl, with eight cards
_METRICS_TAIL_BYTES = 64 * KIB
_ENDED_RUNS = 5
_LISTING_EVERY_S = 2.0

PeaksBySecond = dict[int, float]  # the highest in each second, by seconds since the epoch


@dataclass
class TopData:
    """Everything that one frame of `guard top` is drawn from."""

    now_s: float
    machine: MachineRam
    limits: Limits  # those that a run started here now would get
    cards: list[Gpu]
    gpu_problem: str | None
    other_users: dict[str, str]  # by card UUID: a program on it that is of none of the live runs
    live: list[RunView]
    ended: list[RunView]  # the newest first
    queued: list[QueueEntry]
    daemon: MachineStatus | None
    history: dict[tuple[str, str], PeaksBySecond]  # by (run id, GPU UUID or "machine"; quantity)
    curves: dict[str, tuple[str, list[float]]]  # by run id: its leading metric's last values


class TopSampler:
    """Reads the machine and the runs for each frame, and keeps the last `WINDOW_S` of readings."""

    def __init__(self, runs_dir: Path) -> None:
        self._runs_dir, self._queue, self._memory = runs_dir, Queue(), SystemMemory()
        self._limits = limits_from(Settings({}, Path.cwd()), self._memory.read().total_bytes)
        self._cards = GpuSampler({})  # every card, whatever CUDA_VISIBLE_DEVICES says
        self._cards.wait_for_first_reading()
        self._scanner = GpuScanner()
        self._history: dict[tuple[str, str], PeaksBySecond] = defaultdict(dict)
        self._runs_with_history: set[Path] = set()
        self._listed: list[RunFolder] = []
        self._listed_at_s = float("-inf")

    def sample(self) -> TopData:
        now_s, machine = time.time(), MachineRam(*self._memory.read()[:2])
        entries = self._entries()
        waiting = {entry.run.path for entry in entries if entry.start is None}
        started = [entry.run for entry in entries if entry.start]
        runs = {
            r.path: r for r in (*self._runs_to_show(waiting), *started) if r.path not in waiting
        }
        views = [view for view in _readable_views(runs.values()) if view.status.state != "queued"]
        live = [view for view in views if view.live]
        for view in live:
            self._record_run(view)
        self._record("machine", "ram", now_s, machine.used_bytes / machine.total_bytes)
        self._record_cards(now_s, self._cards.latest)
        self._drop_history(now_s - WINDOW_S * 1.1)
        return TopData(
            now_s=now_s,
            machine=machine,
            limits=self._limits,
            cards=self._cards.latest,
            gpu_problem="the GPU driver does not answer"
            if self._cards.reading.hung
            else self._cards.reading.problem,
            other_users=self._other_users(live),
            live=live,
            ended=[view for view in reversed(views) if not view.live][:_ENDED_RUNS],
            queued=[entry for entry in entries if entry.start is None],
            daemon=read_status(),
            history=self._history,
            curves={view.run.id: curve for view in live if (curve := _metric_curve(view))},
        )

    def _other_users(self, live: list[RunView]) -> dict[str, str]:
        if self._cards.reading.hung or not self._cards.latest:
            return {}
        here = [view for view in live if view.other_host is None]
        supervisors = [a.supervisor for view in here for a in view.manifest.attempts[-1:]]
        pids = [supervisor.process.pid for supervisor in supervisors if supervisor]
        pids += [view.status.pid for view in here if view.status.pid]  # it may be attached
        cards = self._scanner.scan(pids).cards
        return {card.gpu.uuid: card.outside_user for card in cards if card.outside_user}

    def _entries(self) -> list[QueueEntry]:
        try:
            return self._queue.entries()
        except OSError:  # someone else's state folder
            return []

    def _runs_to_show(self, waiting: set[Path]) -> list[RunFolder]:
        """The newest ended runs, and all with a lock file. This avoids reading every manifest."""
        if time.monotonic() - self._listed_at_s >= _LISTING_EVERY_S:
            runs = [run for run in all_runs(self._runs_dir) if run.path not in waiting]
            locked = [os.path.exists(run.lock_file) for run in runs]
            newest = set([n for n, is_locked in enumerate(locked) if not is_locked][-_ENDED_RUNS:])
            self._listed = [run for n, run in enumerate(runs) if locked[n] or n in newest]
            self._listed_at_s = time.monotonic()
        return self._listed

    def _record_run(self, view: RunView) -> None:
        """Add a run's status to the history, and its recent past too the first time it is seen."""
        is_new = view.run.path not in self._runs_with_history
        self._runs_with_history.add(view.run.path)
        earlier = last_records(view.run.history_file, Status, _TAIL_BYTES) if is_new else []
        for status in (*earlier, view.status):
            with suppress(ValueError):
                self._record_status(view, status, clock.epoch_s(status.time))

    def _record_status(self, view: RunView, status: Status, at_s: float) -> None:
        peaks, gpus = status.peaks, status.gpus
        heat = highest(peaks.temperature_c, *(gpu.temperature_c for gpu in gpus))
        vram = highest(peaks.vram_bytes, *(gpu.vram_bytes for gpu in gpus))
        self._record(view.run.id, "ram", at_s, highest(status.ram_bytes, peaks.ram_bytes))
        self._record(view.run.id, "vram", at_s, vram)
        self._record(view.run.id, "heat", at_s, heat)
        if view.other_host is None:
            self._record("machine", "ram", at_s, status.system_ram_fraction)
            self._record_cards(at_s, gpus)

    def _record_cards(self, at_s: float, gpus: list[Gpu]) -> None:
        for gpu in gpus:
            self._record(gpu.uuid, "heat", at_s, gpu.temperature_c)
            self._record(gpu.uuid, "vram", at_s, gpu.vram_used_bytes)

    def _record(self, source: str, quantity: str, at_s: float, value: float | None) -> None:
        if value is not None:
            readings = self._history[source, quantity]
            readings[int(at_s)] = highest(readings.get(int(at_s)), value)

    def _drop_history(self, before_s: float) -> None:
        for key, readings in list(self._history.items()):
            self._history[key] = {at_s: v for at_s, v in readings.items() if at_s >= before_s}
            if not self._history[key]:
                del self._history[key]


def _readable_views(runs: Iterable[RunFolder]) -> Iterator[RunView]:
    for run in runs:
        with suppress(GuardError, OSError):  # removed or damaged; guard ls reports the latter
            yield view_run(run)


def _metric_curve(view: RunView) -> tuple[str, list[float]] | None:
    """The name and the recent values of the run's leading metric."""
    if (name := leading_metric(view.status.metrics)) is None:
        return None
    values = []
    for record in last_records(view.run.metrics_file, dict[str, Any], _METRICS_TAIL_BYTES):
        with suppress(KeyError, TypeError, ValueError):
            if not (point := from_record(record)).superseded:
                values.append(point.values[name])
    return name, values
