"""Collects what `guard top` shows: the overview of the machine, with its recent history."""

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from guard.core import clock
from guard.core.units import KIB
from guard.metrics.history import from_record
from guard.runs.records import Gpu, Status, highest
from guard.runs.tails import last_records
from guard.views.overview import Overview, OverviewReader
from guard.views.run_view import RunView
from guard.views.wording import leading_metric

WINDOW_S = 300
_TAIL_BYTES = 256 * KIB  # five minutes of status.jsonl, with eight cards
_METRICS_TAIL_BYTES = 64 * KIB

PeaksBySecond = dict[int, float]  # the highest in each second, by seconds since the epoch


@dataclass
class TopData:
    """Everything that one frame of `guard top` is drawn from."""

    now_s: float
    overview: Overview
    history: dict[tuple[str, str], PeaksBySecond]  # by (run id, GPU UUID or "machine"; quantity)
    curves: dict[str, tuple[str, list[float]]]  # by run id: its leading metric's last values


class TopSampler:
    """Reads the machine and the runs for each frame, and keeps the last `WINDOW_S` of readings."""

    def __init__(self, runs_dir: Path) -> None:
        self._runs_dir, self._reader = runs_dir, OverviewReader()
        self._history: dict[tuple[str, str], PeaksBySecond] = defaultdict(dict)
        self._runs_with_history: set[Path] = set()

    def sample(self) -> TopData:
        overview, now_s = self._reader.read([self._runs_dir]), time.time()
        for view in overview.live:
            self._record_run(view)
        self._record("machine", "ram", now_s, overview.ram.used_bytes / overview.ram.total_bytes)
        self._record_cards(now_s, [card.gpu for card in overview.cards])
        self._drop_history(now_s - WINDOW_S * 1.1)
        curves = {view.run.id: curve for view in overview.live if (curve := _metric_curve(view))}
        return TopData(now_s, overview, self._history, curves)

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
