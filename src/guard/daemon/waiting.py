"""What the queue writes in a run's folder, while no supervisor does.

--after: whether the runs that a job waits for have completed.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from guard.core import clock
from guard.daemon.queue import QueueEntry
from guard.runs.records import LIVE_STATES, Attempt, Event, Reason, State
from guard.runs.run import RecordError, RunFolder, liveness, take_lock
from guard.runs.writer import RunWriter

_IN_LINE = "waits for its turn"


class Obstacle(NamedTuple):
    message: str
    held: bool  # it will not go away by itself


class _Outline(Struct):
    state: State
    attempts: list[Attempt] = []


class Dependencies:
    """One look at them: each run is read at most once."""

    def __init__(self, entries: Iterable[QueueEntry]) -> None:
        self._known: dict[str, Obstacle | None] = {
            f"{entry.runs_dir}/{entry.run_id}": _waiting_for(entry.run_id) for entry in entries
        }

    def obstacle(self, folders: Iterable[str]) -> Obstacle | None:
        for folder in folders:
            if folder not in self._known:
                self._known[folder] = _outside_the_queue(RunFolder(Path(folder)))
        found = filter(None, (self._known[folder] for folder in folders))
        return max(found, key=lambda obstacle: obstacle.held, default=None)


def _waiting_for(run_id: str) -> Obstacle:
    return Obstacle(f"waits for {run_id} to complete", held=False)


def _outside_the_queue(run: RunFolder) -> Obstacle | None:
    try:
        outline = run.read_manifest_as(_Outline)
    except RecordError:
        what = "cannot be read" if os.path.exists(run.path) else "is gone"
        return Obstacle(f"comes after {run.id}, which {what}", held=True)
    if outline.state == "completed":
        return None
    how = "failed" if outline.state == "failed" else f"was {outline.state}"
    if outline.state in LIVE_STATES:
        supervisor = outline.attempts[-1].supervisor if outline.attempts else None
        if supervisor and liveness(run, supervisor) != "dead":
            return _waiting_for(run.id)
        how = "was lost" if supervisor else "is not in this machine's queue"
    return Obstacle(f"comes after {run.id}, which {how}", held=True)


def waiting_reason(run_id: str, obstacle: Obstacle | None) -> Reason:
    if obstacle and obstacle.held:
        advice = f"Resume that run, or start without it: guard queue release {run_id}"
        return Reason("held", obstacle.message, advice)
    return Reason("waiting", obstacle.message if obstacle else _IN_LINE, "See guard queue.")


def mark_waiting(run: RunFolder, reason: Reason) -> bool:
    """With the queue locked. Tells whether that was news."""
    with suppress(RecordError, OSError):
        manifest = run.read_manifest()
        if manifest.state == "queued" and manifest.reason != reason:
            RunWriter(run).write_manifest(replace(manifest, reason=reason))
            return True
    return False


def mark_unstarted(run: RunFolder, state: State, reason: Reason, *, sync: bool = True) -> None:
    """With the queue locked, end a run that never had an attempt."""
    with suppress(RecordError):
        manifest = run.read_manifest()
        if manifest.state == "queued":
            ended = replace(manifest, state=state, reason=reason, ended_at=clock.stamp())
            RunWriter(run).write_manifest(ended, sync=sync)


def mark_ended(run: RunFolder, event: str, advice: str) -> None:
    """Say what becomes of a run that was cut short, where guard status shows it."""
    with suppress(RecordError, OSError):
        if (lock := take_lock(run)) is None:
            return
        try:
            manifest = run.read_manifest()
            if manifest.reason and manifest.state not in LIVE_STATES:
                reason, attempt = replace(manifest.reason, advice=advice), len(manifest.attempts)
                RunWriter(run).write_manifest(replace(manifest, reason=reason))
                line = Event(time=clock.stamp(), attempt=attempt, event=event, message=advice)
                RunWriter(run).append_event(line)
        finally:
            run.lock_file.unlink(missing_ok=True)
            os.close(lock)
