"""What guard top shows: the machine, the runs and the queue, with their last few minutes."""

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
from guard.daemon.queue import Queue, QueueEntry
from guard.daemon.status import MachineStatus, read_status
from guard.metrics.history import from_record
from guard.policy.limits import limits_from
from guard.policy.readings import Machine
from guard.runs.lookup import all_runs
from guard.runs.records import Gpu, Limits, Status, highest
from guard.runs.run import RunFolder
from guard.runs.settings import Settings
from guard.runs.tails import last_records
from guard.sensors.memory import SystemMemory
from guard.supervisor.samplers import GpuSampler
from guard.views.status import RunView, view_run
from guard.views.timeline import leading_metric

WINDOW_S = 300
_TAIL_BYTES = 256 * KIB  # five minutes of status.jsonl, with eight cards
_METRICS_TAIL_BYTES = 64 * KIB
_ENDED_RUNS = 5
_LISTING_EVERY_S = 2.0
_FIRST_GPU_READING_S = 2.0

Readings = dict[int, float]  # the highest in each second, by seconds since the epoch


@dataclass
class Scene:
    now_s: float
    machine: Machine
    limits: Limits  # of a run that started here now
    cards: list[Gpu]
    gpu_problem: str | None
    live: list[RunView]
    ended: list[RunView]  # the newest first
    queued: list[QueueEntry]
    daemon: MachineStatus | None
    history: dict[tuple[str, str], Readings]  # by a run's id, a UUID or "machine"; and quantity
    curves: dict[str, tuple[str, list[float]]]  # by run id: its leading metric's last values


class Observer:
    def __init__(self, runs_dir: Path) -> None:
        self._runs_dir, self._queue, self._memory = runs_dir, Queue(), SystemMemory()
        self._limits = limits_from(Settings({}, Path.cwd()), self._memory.read().total_bytes)
        self._cards = GpuSampler({})  # all of them, whatever this shell hides
        self._cards.answered.wait(_FIRST_GPU_READING_S)
        self._history: dict[tuple[str, str], Readings] = defaultdict(dict)
        self._recalled: set[Path] = set()
        self._listed: list[RunFolder] = []
        self._listed_at_s = float("-inf")

    def scene(self) -> Scene:
        now_s, machine = time.time(), Machine(*self._memory.read()[:2])
        entries = self._entries()
        waiting = {entry.run.path for entry in entries if entry.start is None}
        elsewhere = [entry.run for entry in entries if entry.start]
        runs = {
            r.path: r for r in (*self._candidates(waiting), *elsewhere) if r.path not in waiting
        }
        looks = [seen for seen in _looks(runs.values()) if seen.status.state != "queued"]
        live = [seen for seen in looks if seen.live]
        for seen in live:
            self._recall(seen)
        self._note("machine", "ram", now_s, machine.used_bytes / machine.total_bytes)
        self._note_cards(now_s, self._cards.latest)
        self._forget(now_s - WINDOW_S * 1.1)
        return Scene(
            now_s=now_s,
            machine=machine,
            limits=self._limits,
            cards=self._cards.latest,
            gpu_problem="the GPU driver does not answer"
            if self._cards.hung
            else self._cards.problem,
            live=live,
            ended=[seen for seen in reversed(looks) if not seen.live][:_ENDED_RUNS],
            queued=[entry for entry in entries if entry.start is None],
            daemon=read_status(),
            history=self._history,
            curves={seen.run.id: curve for seen in live if (curve := _curve(seen))},
        )

    def _entries(self) -> list[QueueEntry]:
        try:
            return self._queue.entries()
        except OSError:  # someone else's state folder
            return []

    def _candidates(self, waiting: set[Path]) -> list[RunFolder]:
        """The newest runs, and any other with a lock file, which spares reading every manifest."""
        if time.monotonic() - self._listed_at_s >= _LISTING_EVERY_S:
            runs = [run for run in all_runs(self._runs_dir) if run.path not in waiting]
            locked = [os.path.exists(run.lock_file) for run in runs]
            newest = set([n for n, is_locked in enumerate(locked) if not is_locked][-_ENDED_RUNS:])
            self._listed = [run for n, run in enumerate(runs) if locked[n] or n in newest]
            self._listed_at_s = time.monotonic()
        return self._listed

    def _recall(self, seen: RunView) -> None:
        """A run's history is read once, and from then on its status is enough."""
        is_new = seen.run.path not in self._recalled
        self._recalled.add(seen.run.path)
        earlier = last_records(seen.run.history_file, Status, _TAIL_BYTES) if is_new else []
        for status in (*earlier, seen.status):
            with suppress(ValueError):
                self._note_status(seen, status, clock.epoch_s(status.time))

    def _note_status(self, seen: RunView, status: Status, at_s: float) -> None:
        peaks, gpus = status.peaks, status.gpus
        heat = highest(peaks.temperature_c, *(gpu.temperature_c for gpu in gpus))
        vram = highest(peaks.vram_bytes, *(gpu.vram_bytes for gpu in gpus))
        self._note(seen.run.id, "ram", at_s, highest(status.ram_bytes, peaks.ram_bytes))
        self._note(seen.run.id, "vram", at_s, vram)
        self._note(seen.run.id, "heat", at_s, heat)
        if seen.other_host is None:
            self._note("machine", "ram", at_s, status.system_ram_fraction)
            self._note_cards(at_s, gpus)

    def _note_cards(self, at_s: float, gpus: list[Gpu]) -> None:
        for gpu in gpus:
            self._note(gpu.uuid, "heat", at_s, gpu.temperature_c)
            self._note(gpu.uuid, "vram", at_s, gpu.vram_used_bytes)

    def _note(self, subject: str, quantity: str, at_s: float, value: float | None) -> None:
        if value is not None:
            readings = self._history[subject, quantity]
            readings[int(at_s)] = highest(readings.get(int(at_s)), value)

    def _forget(self, before_s: float) -> None:
        for key, readings in list(self._history.items()):
            self._history[key] = {at_s: v for at_s, v in readings.items() if at_s >= before_s}
            if not self._history[key]:
                del self._history[key]


def _looks(runs: Iterable[RunFolder]) -> Iterator[RunView]:
    for run in runs:
        with suppress(GuardError, OSError):  # removed since, or damaged, which guard ls tells
            yield view_run(run)


def _curve(seen: RunView) -> tuple[str, list[float]] | None:
    if (name := leading_metric(seen.status.metrics)) is None:
        return None
    values = []
    for record in last_records(seen.run.metrics_file, dict[str, Any], _METRICS_TAIL_BYTES):
        with suppress(KeyError, TypeError, ValueError):
            if not (point := from_record(record)).superseded:
                values.append(point.values[name])
    return name, values
