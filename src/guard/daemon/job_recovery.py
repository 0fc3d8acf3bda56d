"""Deciding whether to resume a job that was killed, or stopped by a shutdown.

This is a worker process, because finishing a lost run's record hashes its checkpoints, which takes
time and memory that the daemon does not have.
"""

from pathlib import Path

from msgspec.structs import replace

from guard.core import jsonio
from guard.core.errors import GuardError
from guard.daemon import systemd
from guard.daemon.job_main import build_job
from guard.daemon.log import log
from guard.daemon.queue import JobStart, Queue, QueueEntry
from guard.daemon.records import (
    record_not_resumed,
    record_requeued,
)
from guard.launch.resume_point import resume_points
from guard.launch.resume_snapshot import can_pass_checkpoint, snapshot_to_resume
from guard.provenance.redaction import redact_text
from guard.runs.checkpoints import MAX_IDLE_ATTEMPTS, idle_attempts
from guard.runs.records import LIVE_STATES, Event, Manifest
from guard.supervisor.recovery import STOPPED_BY_KEEPER, read_or_recover


def main(state: str, run_id: str, token: str, seen_alive: str) -> None:
    """Requeue or drop the job. `seen_alive` is "yes" if the daemon saw it run: no reboot since."""
    queue = Queue(Path(state))
    entry = queue.entry(run_id)
    if entry is None or entry.start is None or entry.start.token != token:
        return
    manifest = read_or_recover(entry.run)
    if manifest.state in LIVE_STATES:
        return  # another guard is finishing its record, or has resumed it
    why_not = None
    try:
        _check_cause(entry, entry.start, manifest, seen_alive=seen_alive == "yes")
        _check_resumable(queue, entry, manifest)
    except GuardError as error:
        why_not = redact_text(str(error).partition("\n")[0].rstrip("."))
    with queue.locked():
        if queue.entry(run_id) != entry:
            return  # an earlier daemon's recovery process has decided already
        if why_not:
            _drop(queue, entry, manifest, why_not)
        else:
            _requeue(queue, entry, manifest)


def _drop(queue: Queue, entry: QueueEntry, manifest: Manifest, why: str) -> None:
    record_not_resumed(entry.run, why)
    log(f"{entry.run_id} is left {manifest.state}: {why}.")
    queue.remove([entry.run_id])


def _requeue(queue: Queue, entry: QueueEntry, manifest: Manifest) -> None:
    record_requeued(entry.run)
    log(f"{entry.run_id} was {manifest.state}, and will be resumed.")
    queue.save(replace(entry, start=None, false_starts=0, resume_after=len(manifest.attempts)))


def _check_cause(
    entry: QueueEntry, start: JobStart, manifest: Manifest, *, seen_alive: bool
) -> None:
    """Raise GuardError unless it was a shutdown or a power loss that ended the run."""
    for event in jsonio.read_lines(entry.run.events_file, Event):
        is_stop = event.event in ("stopping", "stop_requested") and event.kind != "signal"
        if is_stop and event.attempt == len(manifest.attempts):
            raise GuardError(f"it was being stopped already ({event.message})")
    if start.ended_at_shutdown:
        return
    if manifest.reason == STOPPED_BY_KEEPER or (seen_alive and not systemd.is_going_down()):
        raise GuardError("it was killed while the machine stayed up")


def _check_resumable(queue: Queue, entry: QueueEntry, manifest: Manifest) -> None:
    """Raise GuardError if the run cannot be resumed, or keeps ending without progress."""
    job = build_job(entry, queue.submission(entry.run_id))
    has_snapshot = snapshot_to_resume(entry.run, job) is not None
    if not (has_snapshot or resume_points(entry.run)):
        raise GuardError("it has no checkpoint to resume from")
    if not (has_snapshot or can_pass_checkpoint(entry.run, job)):
        raise GuardError("guard knows no way to tell this script its checkpoint; see --resume-args")
    if idle_attempts(manifest, 1) >= MAX_IDLE_ATTEMPTS:  # it may be what brings the machine down
        raise GuardError(f"{MAX_IDLE_ATTEMPTS} attempts in a row made no progress")
