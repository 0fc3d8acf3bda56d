"""guard queue."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from guard.core.errors import GuardError, UsageError
from guard.daemon.queue import Queue, QueueEntry
from guard.daemon.status import MachineStatus
from guard.daemon.waiting import (
    Dependencies,
    mark_ended,
    mark_unstarted,
    mark_waiting,
    waiting_reason,
)
from guard.runs.records import Reason
from guard.runs.run import RunFolder, this_supervisor

_CANCELLED = Reason("user", "cancelled before it started")
_THREADS = 16  # deleting a file can wait a millisecond for the disk, and a job has three


class NotQueuedError(GuardError):
    def __init__(self, reference: str) -> None:
        super().__init__(f"no job {reference!r} in the queue; see guard queue")


def cancel_jobs(queue: Queue, references: Sequence[str] | None) -> list[QueueEntry]:
    """Those named or, given None, all that wait."""
    with queue.locked():
        entries = queue.entries()
        doomed = [entry for entry in entries if _waits(entry)]
        if references is not None:
            doomed = list({(e := _find(entries, name)).run_id: e for name in references}.values())
        with ThreadPoolExecutor(_THREADS) as pool:
            shares = (doomed[start::_THREADS] for start in range(min(_THREADS, len(doomed))))
            list(pool.map(partial(_cancel, queue), shares))
    return doomed


def cancel_if_queued(run: RunFolder) -> bool:
    """Cancel the run if it waits in the queue, and tell whether it did."""
    queue = Queue()
    if not _is_waiting(queue.entry(run.id), run) and run.read_manifest().state != "queued":
        return False
    with queue.locked():
        entry = queue.entry(run.id)
        if entry and _is_waiting(entry, run):
            _cancel(queue, [entry])
            return True
        if (entry and entry.run.path == run.path) or run.read_manifest().state != "queued":
            return False
        mark_unstarted(run, "interrupted", _CANCELLED)  # another machine's, or its queue was lost
        return True


def move_job(queue: Queue, reference: str, *, to_front: bool) -> QueueEntry:
    def moved(entry: QueueEntry, entries: list[QueueEntry]) -> QueueEntry:
        positions = [other.position for other in entries]
        return replace(entry, position=min(positions) - 1 if to_front else max(positions) + 1)

    return _change(queue, reference, moved)


def set_priority(queue: Queue, reference: str, priority: int) -> QueueEntry:
    return _change(queue, reference, lambda entry, _: replace(entry, priority=priority))


def release_job(queue: Queue, reference: str) -> QueueEntry:
    def released(entry: QueueEntry, _: list[QueueEntry]) -> QueueEntry:
        mark_waiting(entry.run, waiting_reason(entry.run_id, None))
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
    # Leaving the queue is what keeps a job from starting, so only that is synced.
    queue.remove(entry.run_id for entry in entries)
    for entry in entries:
        if entry.resume_after is None:
            mark_unstarted(entry.run, "interrupted", _CANCELLED, sync=False)
        else:
            mark_ended(entry.run, "gave_up", "Not resumed: it was taken out of the queue.")


def _waits(entry: QueueEntry) -> bool:
    """A start that no process has signed can still be withdrawn."""
    return entry.start is None or entry.start.process is None


def _is_waiting(entry: QueueEntry | None, run: RunFolder) -> bool:
    return entry is not None and entry.run.path == run.path and _waits(entry)


def _find(entries: list[QueueEntry], reference: str) -> QueueEntry:
    """The waiting job with this id, name or id prefix."""
    found = (
        [entry for entry in entries if entry.run_id == reference]
        or [entry for entry in entries if entry.name == reference]
        or [entry for entry in entries if reference and entry.run_id.startswith(reference)]
    )
    waiting = [entry for entry in found if _waits(entry)]
    if len(waiting) > 1:
        ids = ", ".join(entry.run_id for entry in waiting[:5]) + " and more" * (len(waiting) > 5)
        raise UsageError(f"{reference!r} could be any of {ids}")
    if waiting:
        return waiting[0]
    if found:
        run_id = found[0].run_id
        raise GuardError(f"{run_id} has started; to end it: guard stop {found[0].run.path}")
    raise NotQueuedError(reference)


class ListedJob(Struct, kw_only=True):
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
