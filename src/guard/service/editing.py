"""Changing the jobs that wait: their order, what they come after, and cancelling them."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from msgspec.structs import replace

from guard.core.errors import GuardError, UsageError
from guard.runs.folder import RunFolder
from guard.runs.records import Reason
from guard.service.marks import mark_ended, mark_unstarted, mark_waiting, waiting_reason
from guard.service.queue import Entry, Queue

_CANCELLED = Reason("user", "cancelled before it started")
_THREADS = 16  # deleting a file can wait a millisecond for the disk, and a job has three


class NotQueuedError(GuardError):
    def __init__(self, reference: str) -> None:
        super().__init__(f"no job {reference!r} in the queue; see guard queue")


def cancel(queue: Queue, references: Sequence[str] | None) -> list[Entry]:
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


def withdraw(run: RunFolder) -> bool:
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


def move(queue: Queue, reference: str, *, to_front: bool) -> Entry:
    def moved(entry: Entry, entries: list[Entry]) -> Entry:
        positions = [other.position for other in entries]
        return replace(entry, position=min(positions) - 1 if to_front else max(positions) + 1)

    return _change(queue, reference, moved)


def prioritise(queue: Queue, reference: str, priority: int) -> Entry:
    return _change(queue, reference, lambda entry, _: replace(entry, priority=priority))


def release(queue: Queue, reference: str) -> Entry:
    def released(entry: Entry, _: list[Entry]) -> Entry:
        mark_waiting(entry.run, waiting_reason(entry.run_id, None))
        return replace(entry, after=[])

    return _change(queue, reference, released)


def _change(queue: Queue, reference: str, change: Callable[[Entry, list[Entry]], Entry]) -> Entry:
    with queue.locked():
        entries = queue.entries()
        changed = change(_find(entries, reference), entries)
        queue.save(changed)
    return changed


def _cancel(queue: Queue, entries: list[Entry]) -> None:
    # Leaving the queue is what keeps a job from starting, so only that is synced.
    queue.remove(entry.run_id for entry in entries)
    for entry in entries:
        if entry.resume_after is None:
            mark_unstarted(entry.run, "interrupted", _CANCELLED, sync=False)
        else:
            mark_ended(entry.run, "gave_up", "Not resumed: it was taken out of the queue.")


def _waits(entry: Entry) -> bool:
    """A start that no process has signed can still be withdrawn."""
    return entry.start is None or entry.start.process is None


def _is_waiting(entry: Entry | None, run: RunFolder) -> bool:
    return entry is not None and entry.run.path == run.path and _waits(entry)


def _find(entries: list[Entry], reference: str) -> Entry:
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
