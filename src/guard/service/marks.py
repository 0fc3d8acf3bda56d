"""What the queue writes in a run's folder, while no supervisor does."""

import os
from contextlib import suppress

from msgspec.structs import replace

from guard.core import clock, jsonio
from guard.runs.folder import RecordError, RunFolder
from guard.runs.liveness import take_lock
from guard.runs.records import LIVE_STATES, Event, Reason, State
from guard.service.dependencies import Obstacle

_IN_LINE = "waits for its turn"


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
            run.write_manifest(replace(manifest, reason=reason))
            return True
    return False


def mark_unstarted(run: RunFolder, state: State, reason: Reason, *, sync: bool = True) -> None:
    """With the queue locked, end a run that never had an attempt."""
    with suppress(RecordError):
        manifest = run.read_manifest()
        if manifest.state == "queued":
            ended = replace(manifest, state=state, reason=reason, ended_at=clock.stamp())
            run.write_manifest(ended, sync=sync)


def mark_ended(run: RunFolder, event: str, advice: str) -> None:
    """Say what becomes of a run that was cut short, where guard status shows it."""
    with suppress(RecordError, OSError):
        if (lock := take_lock(run)) is None:
            return
        try:
            manifest = run.read_manifest()
            if manifest.reason and manifest.state not in LIVE_STATES:
                reason, attempt = replace(manifest.reason, advice=advice), len(manifest.attempts)
                run.write_manifest(replace(manifest, reason=reason))
                line = Event(time=clock.stamp(), attempt=attempt, event=event, message=advice)
                jsonio.append_line(run.events_file, line)
        finally:
            run.lock_file.unlink(missing_ok=True)
            os.close(lock)
