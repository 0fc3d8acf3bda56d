"""`guard queue`: listing, reordering and cancelling jobs. None of it needs a daemon."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from guard.core.errors import GuardError, UsageError
from guard.daemon.admission import wanted_vram
from guard.daemon.dependencies import Dependencies
from guard.daemon.queue import Queue, QueueEntry
from guard.daemon.records import (
    record_not_resumed,
    record_unstarted,
    record_waiting,
    waiting_reason,
)
from guard.daemon.status import MachineStatus
from guard.runs.command_line import line_for
from guard.runs.records import Reason
from guard.runs.run import RunFolder, this_supervisor

_CANCELLED = Reason("user", "cancelled before it started")
_THREADS = 16  # deleting a file can wait a millisecond for the disk, and a job has three


class NotQueuedError(GuardError):
    def __init__(self, reference: str) -> None:
        super().__init__(f"no job {reference!r} in the queue; see guard queue")


def cancel_jobs(queue: Queue, references: Sequence[str] | None) -> list[QueueEntry]:
    """Cancel the named jobs or, given None, all that have not started. Returns them."""
    with queue.locked():
        entries = queue.entries()
        cancelled = [entry for entry in entries if _has_not_started(entry)]
        if references is not None:
            cancelled = list(
                {(e := _find(entries, name)).run_id: e for name in references}.values()
            )
        _cancel_all(queue, cancelled)
    return cancelled


def cancel_runs(queue: Queue, runs: Iterable[RunFolder]) -> list[QueueEntry]:
    """Cancel those of these runs that wait in the queue, all at once. Returns their jobs."""
    wanted = set(runs)
    with queue.locked():
        cancelled = [e for e in queue.entries() if e.run in wanted and _has_not_started(e)]
        _cancel_all(queue, cancelled)
    return cancelled


def _cancel_all(queue: Queue, entries: list[QueueEntry]) -> None:
    with ThreadPoolExecutor(_THREADS) as pool:
        batches = (entries[start::_THREADS] for start in range(min(_THREADS, len(entries))))
        list(pool.map(partial(_cancel, queue), batches))


def cancel_if_queued(run: RunFolder) -> bool:
    """Cancel the run if it is waiting in the queue, and return whether it was."""
    queue = Queue()
    if not _is_queued_as(queue.entry(run.id), run) and run.read_manifest().state != "queued":
        return False
    with queue.locked():
        entry = queue.entry(run.id)
        if entry and _is_queued_as(entry, run):
            _cancel(queue, [entry])
            return True
        if (entry and entry.run.path == run.path) or run.read_manifest().state != "queued":
            return False
        # The run was queued on another machine, or its queue was lost.
        record_unstarted(run, "interrupted", _CANCELLED)
        return True


def move_job(queue: Queue, reference: str, *, to_front: bool) -> QueueEntry:
    def moved(entry: QueueEntry, entries: list[QueueEntry]) -> QueueEntry:
        positions = [other.position for other in entries]
        return replace(entry, position=min(positions) - 1 if to_front else max(positions) + 1)

    return _change(queue, reference, moved)


def set_priority(queue: Queue, reference: str, priority: int) -> QueueEntry:
    return _change(queue, reference, lambda entry, _: replace(entry, priority=priority))


def release_job(queue: Queue, reference: str) -> QueueEntry:
    """Drop the job's --after dependencies."""

    def released(entry: QueueEntry, _: list[QueueEntry]) -> QueueEntry:
        record_waiting(entry.run, waiting_reason(entry.run_id, None))
        return replace(entry, after=[])

    return _change(queue, reference, released)


def _change(
    queue: Queue, reference: str, change: Callable[[QueueEntry, list[QueueEntry]], QueueEntry]
) -> QueueEntry:
    with queue.locked():
        entries = queue.entries()
        changed = change(_find(entries, reference), entries)
        queue.save(changed)
    return changed


def _cancel(queue: Queue, entries: list[QueueEntry]) -> None:
    # Only the removal keeps a job from starting, so the manifests need not be synced.
    queue.remove(entry.run_id for entry in entries)
    for entry in entries:
        if entry.resume_after is None:
            record_unstarted(entry.run, "interrupted", _CANCELLED, sync=False)
        else:
            record_not_resumed(entry.run, "it was taken out of the queue")


def _has_not_started(entry: QueueEntry) -> bool:
    """A pending start does not count, since it can still be withdrawn."""
    return entry.start is None or entry.start.process is None


def _is_queued_as(entry: QueueEntry | None, run: RunFolder) -> bool:
    return entry is not None and entry.run.path == run.path and _has_not_started(entry)


def _find(entries: list[QueueEntry], reference: str) -> QueueEntry:
    """The waiting job with this id, name or id prefix."""
    found = (
        [entry for entry in entries if entry.run_id == reference]
        or [entry for entry in entries if entry.name == reference]
        or [entry for entry in entries if reference and entry.run_id.startswith(reference)]
    )
    waiting = [entry for entry in found if _has_not_started(entry)]
    if len(waiting) > 1:
        ids = ", ".join(entry.run_id for entry in waiting[:5])
        more = " and more" if len(waiting) > 5 else ""
        raise UsageError(f"{reference!r} could be any of {ids}{more}")
    if waiting:
        return waiting[0]
    if found:
        run = found[0].run
        raise GuardError(f"{run.id} has started; to end it: {line_for('stop', run)}")
    raise NotQueuedError(reference)


class ListedJob(Struct, kw_only=True):
    """One job, as `guard queue --json` prints it."""

    run_id: str
    run_dir: str
    name: str
    state: Literal["started", "parked", "ended", "queued", "held"]
    reason: str | None  # why it waits, unless it is merely behind others
    priority: int
    gpus: int
    cards: list[str]
    preemptible: bool
    shares_gpu: bool
    reserves: str | None  # in words, if it shares a card
    sweep: str | None
    params: dict[str, str]
    resuming: bool
    after: list[str]
    command: list[str]
    submitted_at: str


def list_jobs(entries: list[QueueEntry], daemon: MachineStatus | None) -> list[ListedJob]:
    dependencies = Dependencies(entries)
    return [_listed(entry, dependencies, daemon.waiting if daemon else {}) for entry in entries]


def _listed(entry: QueueEntry, dependencies: Dependencies, waiting: dict[str, str]) -> ListedJob:
    job = ListedJob(
        run_id=entry.run_id,
        run_dir=f"{entry.runs_dir}/{entry.run_id}",
        name=entry.name,
        state="queued",
        reason=None,
        priority=entry.priority,
        gpus=entry.gpus,
        cards=entry.start.cards if entry.start else [],
        preemptible=entry.preemptible,
        shares_gpu=entry.shares_gpu,
        reserves=wanted_vram(entry) if entry.shares_gpu else None,
        sweep=entry.sweep,
        params=entry.params,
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
