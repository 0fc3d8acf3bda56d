"""The top of the live page: gauges for the machine, and whatever needs a person."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from guard.core import clock
from guard.core.text import plural
from guard.core.units import format_size
from guard.daemon.queue_commands import ListedJob, list_jobs
from guard.metrics.names import is_loss
from guard.policy.disk import disk_short
from guard.policy.limits import least_free_bytes
from guard.policy.readings import Disk
from guard.runs.good import is_healthy
from guard.runs.records import Metrics, state_word
from guard.runs.run import RunFolder
from guard.sensors.disk import read_disks
from guard.views import wording
from guard.views.overview import CardView, Overview
from guard.views.run_view import RunView
from guard.views.table.summaries import RunSummary, Summary, folder_of
from guard.views.wording import amount, gpu_label, used_of

_NEAR_LIMIT = 0.9
_RECENT_S = 12 * 3600  # a night: for so long, a run that ended badly is news
_SILENT_S = 30.0  # a status is written each second
_COOL_C = 30  # a temperature's gauge starts here


class Gauge(NamedTuple):
    label: str
    text: str
    share: float | None = None  # of its limit; None if either is unknown
    warns: bool = True  # a card at its power limit, or with full VRAM, is only at work

    @property
    def style(self) -> str:
        if not self.warns or self.share is None or self.share < _NEAR_LIMIT:
            return "fine"
        return "red" if self.share >= 1 else "yellow"


class Problem(NamedTuple):
    text: str
    run: RunFolder | None = None  # the text follows this one's name
    name: str = ""


class Machine:
    def __init__(
        self, overview: Overview, runs_dirs: Sequence[Path], runs: Sequence[Summary]
    ) -> None:
        self.overview = overview
        self._disks = read_disks({_device(folder): str(folder) for folder in runs_dirs}.values())
        jobs = list_jobs(overview.jobs, overview.daemon)
        self.waiting = [job for job in jobs if job.state in ("queued", "held")]
        self.problems = [
            *self._machine_problems(),
            *(p for view in overview.live if (p := _live_problem(view))),
            *self._queue_problems(),
            *_recent_failures(runs, {job.run_id for job in jobs}),
        ]

    @property
    def activity(self) -> str:
        live, waiting = len(self.overview.live), len(self.waiting)
        text = f"{plural(live, 'run')} live" if live else "No run is live"
        return f"{text}, {waiting:,} queued" if waiting else text

    def gauges(self) -> Iterator[Gauge]:
        ram, limit = self.overview.ram, self.overview.limits.max_system_ram_fraction
        text = used_of(ram.used_bytes, ram.total_bytes) or ""
        share = ram.used_bytes / ram.total_bytes / (limit or 1)
        yield Gauge("RAM", f"{text}, limit {limit:.0%}" if limit else text, share)
        yield from map(self._disk_gauge, self._disks)

    def _disk_gauge(self, disk: Disk) -> Gauge:
        usable_bytes = disk.total_bytes - least_free_bytes(self.overview.limits, disk.total_bytes)
        label = "Disk" if len(self._disks) == 1 else f"Disk of {Path(disk.folder).parent.name}"
        share = (disk.total_bytes - disk.free_bytes) / max(1, usable_bytes)
        return Gauge(label, f"{format_size(disk.free_bytes)} free", share)

    @staticmethod
    def card_gauges(card: CardView) -> list[Gauge]:
        gpu = card.gpu
        heat_c, limit_c = gpu.temperature_c, card.heat_limit_c
        heat = _share(heat_c and heat_c - _COOL_C, limit_c and max(1, limit_c - _COOL_C))
        vram = used_of(gpu.vram_used_bytes, gpu.vram_total_bytes) or "unknown"
        power = _against(gpu.power_w, card.power_limit_w, "W")
        return [
            Gauge("Temperature", _against(heat_c, limit_c, "°C"), heat),
            Gauge("VRAM", vram, _share(gpu.vram_used_bytes, gpu.vram_total_bytes), warns=False),
            Gauge("Power", power, _share(gpu.power_w, card.power_limit_w), warns=False),
        ]

    def why_waiting(self, job: ListedJob) -> str:
        if job.reason:
            return job.reason
        if self.overview.daemon is None:
            return "waits for the daemon"
        return "is next" if job is self.waiting[0] else "waits its turn"

    def _machine_problems(self) -> Iterator[Problem]:
        now = self.overview
        if now.gpu_problem:
            yield Problem(f"No GPU readings: {now.gpu_problem}")
        for card in now.cards:
            label, heat_c = gpu_label(card.gpu.index), card.gpu.temperature_c
            is_held = any(view.status.duty_fraction is not None for view in card.runs)
            if card.gpu.lost:
                yield Problem(f"{label} is lost")
            elif heat_c and card.heat_limit_c and heat_c >= card.heat_limit_c and not is_held:
                yield Problem(f"{label} is at {heat_c:.0f} °C (limit {card.heat_limit_c:.0f})")
        used, limit = now.ram.used_bytes / now.ram.total_bytes, now.limits.max_system_ram_fraction
        if limit and used >= limit:
            yield Problem(f"The machine's RAM is {used:.0%} full (limit {limit:.0%})")
        shortages = (disk_short(now.limits, disk) for disk in self._disks)
        yield from (Problem(reason.message) for reason in shortages if reason)

    def _queue_problems(self) -> Iterator[Problem]:
        if self.waiting and self.overview.daemon is None:
            yield Problem("No daemon is running, so no job will start")
        if held := [job for job in self.waiting if job.state == "held"]:
            yield Problem(f"The queue holds {plural(len(held), 'job')}: one {held[0].reason}")


def _device(folder: Path) -> int | None:
    """That of its filesystem, though the folder may not exist yet."""
    for path in (folder, *folder.parents):
        with suppress(OSError):
            return path.stat().st_dev
    return None


def _live_problem(view: RunView) -> Problem | None:
    status, attempts = view.status, view.manifest.attempts
    has_loop = any(
        a.supervisor and a.supervisor.control for a in attempts[-1:]
    )  # a notebook has none
    if view.stale or (has_loop and not view.other_host and clock.age_s(status.time) > _SILENT_S):
        text = f"was last heard from {wording.ago(status.time)}"
    elif status.reason and status.reason.kind not in ("user", "preempted", "signal"):
        text = f"is {view.state}: {status.reason.message}"
    elif attempts and (hang := attempts[-1].hang):
        text = f"seems to hang: {hang.why}"
    elif status.checkpoint and not is_healthy(status.checkpoint):
        text = f"saved {wording.NAN_WEIGHTS}"
    elif _has_nan_loss(status.metrics):
        text = "has a loss of NaN"
    else:
        return None
    return Problem(text, view.run, view.manifest.name)


def _has_nan_loss(metrics: Metrics) -> bool:
    return any(value == "NaN" and is_loss(name) for name, value in metrics.items())


def _recent_failures(runs: Sequence[Summary], queued: set[str]) -> Iterator[Problem]:
    """Newest first. One is no longer news once a run of its name has been started after its end."""
    last_starts: dict[tuple[str | None, str], str] = {}
    for run in (run for run in reversed(runs) if isinstance(run, RunSummary)):
        last_start = last_starts.setdefault((run.runs_dir, run.name), run.started_at)
        if not (run.ended_at and (failure := _failure(run))) or run.run_id in queued:
            continue
        if clock.age_s(run.ended_at) < _RECENT_S and last_start <= run.ended_at:
            verb, why = failure
            yield Problem(f"{verb} {wording.ago(run.ended_at)}: {why}", folder_of(run), run.name)


def _failure(run: RunSummary) -> tuple[str, str] | None:
    """How it ended, and what is wrong."""
    state = state_word(run.state, run.reason)
    if run.reason and state in ("failed", "stopped", "lost"):
        return state if state == "failed" else f"was {state}", run.reason.message
    if state == "completed" and (run.nan_weights or _has_nan_loss(run.metrics)):
        return state, f"it saved {wording.NAN_WEIGHTS}" if run.nan_weights else "its loss is NaN"
    return None


def _against(value: float | None, limit: float | None, unit: str) -> str:
    return amount("{}" + (amount("/{}", limit) or "") + f" {unit}", value) or "unknown"


def _share(value: float | None, limit: float | None) -> float | None:
    return None if value is None or not limit else max(0, value / limit)
