"""The queue as a person wants to see it, with or without a daemon."""

from typing import Literal

from msgspec import Struct

from guard.runs.liveness import this_supervisor
from guard.service.dependencies import Dependencies
from guard.service.machine import MachineStatus
from guard.service.queue import Entry


class Listed(Struct, kw_only=True):
    run_id: str
    run_dir: str
    name: str
    state: Literal["started", "parked", "ended", "queued", "held"]
    reason: str | None  # why it waits, unless it is merely behind others
    priority: int
    gpus: int
    cards: list[str]
    preemptible: bool
    resuming: bool
    after: list[str]
    command: list[str]
    submitted_at: str


def listed(entries: list[Entry], daemon: MachineStatus | None) -> list[Listed]:
    dependencies = Dependencies(entries)
    return [_listed(entry, dependencies, daemon.waiting if daemon else {}) for entry in entries]


def _listed(entry: Entry, dependencies: Dependencies, waiting: dict[str, str]) -> Listed:
    job = Listed(
        run_id=entry.run_id,
        run_dir=f"{entry.runs_dir}/{entry.run_id}",
        name=entry.name,
        state="queued",
        reason=None,
        priority=entry.priority,
        gpus=entry.gpus,
        cards=entry.start.cards if entry.start else [],
        preemptible=entry.preemptible,
        resuming=entry.resume_after is not None,
        after=entry.after,
        command=entry.command,
        submitted_at=entry.submitted_at,
    )
    start = entry.start
    if start and start.process and not start.is_running(this_supervisor().boot_id):
        job.state, job.reason = "ended", "the daemon has yet to clear it up or resume it"
    elif start:
        job.state = "parked" if start.parked else "started"
    elif obstacle := dependencies.obstacle(entry.after):
        job.state, job.reason = "held" if obstacle.held else "queued", obstacle.message
    else:
        job.reason = waiting.get(entry.run_id)
    return job
