"""Updating the record of a job's run while it has no supervisor, for `guard status` to show."""

from contextlib import suppress

from msgspec.structs import replace

from guard.core import clock
from guard.core.errors import GuardError
from guard.daemon.dependencies import Obstacle
from guard.daemon.queue import QueueEntry
from guard.runs.records import LIVE_STATES, Manifest, Reason, State
from guard.runs.run import RecordError, RunFolder
from guard.runs.writer import RunWriter, amending, new_event


def waiting_reason(run_id: str, obstacle: Obstacle | None) -> Reason:
    """The `reason` in the manifest of a job that has not started."""
    if obstacle and obstacle.held:
        advice = f"Resume that run, or start without it: guard queue release {run_id}"
        return Reason("held", obstacle.message, advice)
    message = obstacle.message if obstacle else "waits for its turn"
    return Reason("waiting", message, "See guard queue.")


def record_waiting(run: RunFolder, reason: Reason) -> bool:
    """Record why a queued run waits, and return whether that changed. Hold the queue's lock."""
    with suppress(RecordError, OSError):
        manifest = run.read_manifest()
        if manifest.state == "queued" and manifest.reason != reason:
            RunWriter(run).write_manifest(replace(manifest, reason=reason))
            return True
    return False


def record_unstarted(run: RunFolder, state: State, reason: Reason, *, sync: bool = True) -> None:
    """End a queued run that never had an attempt. Hold the queue's lock."""
    with suppress(RecordError):
        manifest = run.read_manifest()
        if manifest.state == "queued":
            ended = replace(manifest, state=state, reason=reason, ended_at=clock.stamp())
            RunWriter(run).write_manifest(ended, sync=sync)


def was_cancelled(manifest: Manifest) -> bool:
    """Whether the run was taken out of the queue before it ever started."""
    return manifest.state == "interrupted" and not manifest.attempts


def record_start_failure(entry: QueueEntry, why: str) -> None:
    """Record that the job's script could not be started. Hold the queue's lock."""
    if entry.resume_after is not None:
        record_not_resumed(entry.run, why)
    else:
        with suppress(OSError):
            record_unstarted(entry.run, "failed", Reason("not_started", why))


def record_requeued(run: RunFolder) -> None:
    """Record that an ended run is back in the queue."""
    _record_advice(run, "queued", "It is in the queue, to be resumed; see guard queue.")


def record_not_resumed(run: RunFolder, why: str) -> None:
    """Record why the queue will not resume an ended run."""
    _record_advice(run, "gave_up", f"Not resumed: {why.rstrip('.')}.")


def _record_advice(run: RunFolder, event: str, advice: str) -> None:
    """Replace the advice in the run's manifest and log it as an event, unless the run is live."""
    with suppress(GuardError, OSError), amending(run) as writer:
        manifest = run.read_manifest()
        is_news = manifest.reason and manifest.reason.advice != advice
        if manifest.reason and is_news and manifest.state not in LIVE_STATES:
            writer.write_manifest(replace(manifest, reason=replace(manifest.reason, advice=advice)))
            writer.append_event(new_event(len(manifest.attempts), event, advice))
