"""Checking that the machine is fit for a run, and waiting until it is before a resume."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from guard.core import clock, jsonio
from guard.core.units import MIB, format_size
from guard.policy.decide import reason_to_refuse
from guard.policy.disk import disk_short
from guard.policy.gpu import gpu_label, temperatures
from guard.policy.limits import least_free_bytes, vram_limit_bytes
from guard.policy.readings import Disk, MachineRam, Readings
from guard.process import sd_notify
from guard.runs.checkpoints import named_path
from guard.runs.records import Gpu, Limits, Reason, Status
from guard.runs.run import RunFolder
from guard.sensors.disk import read_disks
from guard.sensors.memory import SystemMemory
from guard.supervisor.job import Job
from guard.supervisor.notify import Alerts
from guard.supervisor.samplers import GpuSampler
from guard.supervisor.session import Session

DRAIN_S = 60.0  # memory that is still in use after this long is another job's
_SLACK_BYTES = 256 * MIB  # a desktop's own use of a card varies
_POLL_S = 0.25


class Footprint(NamedTuple):
    """The VRAM in use on one card, at the moment when an attempt held the most of it."""

    own_bytes: int | None  # unknown in a container, or on WSL2
    others_bytes: int


def footprints(statuses: Iterable[Status]) -> dict[str, Footprint]:
    """An attempt's footprint on each card that its statuses last listed, by UUID."""
    found: dict[str, Footprint] = {}
    for status in statuses:
        cards = [gpu for gpu in status.gpus if gpu.vram_used_bytes is not None]
        found = {g.uuid: _larger_footprint(found.get(g.uuid), g) for g in cards} if cards else found
    return found


def undrained(
    gpus: list[Gpu], held: dict[str, Footprint], limits: Limits, ended_s_ago: float
) -> str | None:
    """Which card still holds the ended attempt's VRAM, in words. A driver frees it late.

    On a shared card the other jobs come, go and grow, so all that counts is whether there is room.
    """
    if ended_s_ago >= DRAIN_S:
        return None
    for gpu in gpus:
        if gpu.uuid not in held or gpu.vram_used_bytes is None or held[gpu.uuid].own_bytes == 0:
            continue
        if limits.shares_gpu:
            reserved_bytes = vram_limit_bytes(limits, gpu.vram_total_bytes)
            return _too_full(gpu, held[gpu.uuid].own_bytes or reserved_bytes)
        extra_bytes = gpu.vram_used_bytes - held[gpu.uuid].others_bytes
        if extra_bytes > _SLACK_BYTES:
            return f"{format_size(extra_bytes)} of VRAM on {gpu_label(gpu)} has yet to drain"
    return None


def unfit(gpus: list[Gpu], held: dict[str, Footprint], limits: Limits) -> str | None:
    """Which card is too full for the run, or so hot that it would pause at once, in words."""
    for gpu in (gpu for gpu in gpus if gpu.uuid in held):
        own_bytes = held[gpu.uuid].own_bytes
        if gpu.lost:
            return f"{gpu_label(gpu)} does not answer"
        if full := _too_full(gpu, own_bytes):
            return full
        temperature_c, (pause_c, resume_c, _) = gpu.temperature_c, temperatures(limits, gpu)
        start_c = pause_c - 1 if limits.shares_gpu and pause_c else resume_c  # others keep it warm
        if own_bytes != 0 and temperature_c and start_c and temperature_c > start_c:
            return f"{gpu_label(gpu)} is at {temperature_c:g} °C, and must cool to {start_c:g}"
    return None


def _too_full(gpu: Gpu, needed_bytes: int | None) -> str | None:
    if needed_bytes and gpu.vram_total_bytes and gpu.vram_used_bytes is not None:
        free_bytes = gpu.vram_total_bytes - gpu.vram_used_bytes
        if free_bytes + _SLACK_BYTES < needed_bytes:
            free, needed = format_size(free_bytes), format_size(needed_bytes)
            return f"{gpu_label(gpu)} has {free} of VRAM free, and the run needs {needed}"
    return None


def _full_disk(disks: list[Disk], limits: Limits, save_bytes: int) -> str | None:
    """Which disk lacks room for a save of this size above --min-disk, in words."""
    for disk in disks:
        if disk.free_bytes < (needed := least_free_bytes(limits, disk.total_bytes) + save_bytes):
            free = format_size(disk.free_bytes)
            return f"{disk.folder} has {free} free, and the run needs {format_size(needed)}"
    return None


def wait_until_clear(session: Session, run: RunFolder, job: Job, *, only_drain: bool) -> None:
    """Wait until what ended the run's last attempt would not end the next one too.

    With `only_drain`, wait only for its VRAM to be freed, for at most `DRAIN_S`.
    """
    manifest = run.read_manifest()
    attempt, limits = manifest.attempts[-1], manifest.limits
    ended_at = attempt.ended_at or attempt.started_at
    if only_drain and clock.age_s(ended_at) > DRAIN_S:
        return
    statuses = jsonio.read_lines(run.history_file, Status)
    held = footprints(status for status in statuses if status.attempt == attempt.number)
    saves = [c for c in manifest.checkpoints if c.state != "missed"][-2:]
    folders = {str(run.path), *(os.path.dirname(run.resolve(named_path(c))) for c in saves)}
    ran_out = manifest.reason is not None and manifest.reason.kind == "disk"
    save_bytes = max((c.size_bytes or 0 for c in saves if ran_out), default=0)
    cards, memory = GpuSampler(job.environment), SystemMemory()

    def reason_to_wait() -> str | None:
        draining = undrained(cards.latest, held, limits, clock.age_s(ended_at))
        if draining or only_drain:
            return draining
        readings = Readings(machine=MachineRam(*memory.read()[:2]), gpus=cards.latest)
        short = reason_to_refuse(limits, readings)
        return (
            (short.message if short else None)
            or unfit(cards.latest, held, limits)
            or _full_disk(read_disks(folders), limits, save_bytes)
        )

    alerts = Alerts(job.notify_urls, run, session.console.warn, is_queued=job.is_queued)
    try:
        cards.wait_for_first_reading()
        warned_of = None
        while waiting_for := reason_to_wait():
            # Warn again only when more than the numbers has changed.
            if warned_of != (kind := re.sub(r"[\d.]+ ?\S*", "", waiting_for)):
                session.console.warn(f"waiting to resume: {waiting_for}.")
                warned_of = kind
                alerts.close()
                alerts.begin("restart", f"it waits to restart, as {waiting_for}.")
            sleep_with_status(session, _POLL_S, f"waiting to resume: {waiting_for}")
    finally:
        alerts.close()
        cards.close()


def sleep_with_status(session: Session, seconds: float, status: str) -> None:
    """Sleep, without letting systemd's watchdog take guard for hung."""
    manager = sd_notify.Notifier(sd_notify.own_variables())
    while seconds > 0:
        manager.ready(status)
        session.wait(min(seconds, 1.0))
        seconds -= 1.0


def _larger_footprint(before: Footprint | None, gpu: Gpu) -> Footprint:
    used_bytes, own_bytes = gpu.vram_used_bytes or 0, gpu.vram_bytes
    if own_bytes is None and not (before and before.own_bytes):
        return Footprint(None, min(used_bytes, before.others_bytes if before else used_bytes))
    if before and (before.own_bytes or 0) >= (own_bytes or 0):
        return before
    return Footprint(own_bytes, max(0, used_bytes - (own_bytes or 0)))


def cards_now(environment: Mapping[str, str]) -> list[Gpu]:
    """Read the cards that a process with this environment can see. A hung driver gives none."""
    sampler = GpuSampler(environment)
    sampler.wait_for_first_reading()
    sampler.close()
    return sampler.latest


def reason_not_to_start(limits: Limits, environment: Mapping[str, str], cwd: Path) -> Reason | None:
    """Why guard would refuse a run in `cwd` now, or pause it for lack of disk space."""
    machine = MachineRam(*SystemMemory().read()[:2])
    full = (disk_short(limits, disk) for disk in read_disks([str(cwd)]))
    readings = Readings(machine=machine, gpus=cards_now(environment))
    return reason_to_refuse(limits, readings) or next(full, None)
