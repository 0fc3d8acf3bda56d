"""guard inside a Slurm job: `prepare` before the run, and `conclude` after it."""

import os
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from guard.core import clock
from guard.core.errors import GuardError, StartError
from guard.core.text import guard_message
from guard.core.units import format_duration
from guard.launch.attempt import resume_points
from guard.launch.resume_args import with_resume_args
from guard.runs.records import LIVE_STATES, Event, Manifest
from guard.runs.run import RunFolder, liveness
from guard.runs.writer import RunWriter
from guard.slurm import client
from guard.slurm.client import JobInfo
from guard.slurm.requeue import JobRuns, requeue, was_cut_short
from guard.supervisor.job import Job
from guard.supervisor.recovery import finish_lost
from guard.supervisor.session import Session
from guard.supervisor.start import Interrupted

if TYPE_CHECKING:
    from guard.supervisor.attempt import Outcome

_CAUSES = {client.TIME_LIMIT: "is at its time limit", client.PREEMPTION: "is being preempted"}
_WATCHED = "GUARD_SLURM_JOB"  # tells a guard within the run that one above it minds this job
_ENDED_WITHIN_S = 60.0  # until Slurm ends a requeued job, its script must not go on
_SILENT_S = 60.0  # a live run writes its status each second


def prepare(job: Job) -> Job:
    """The job as it is to run here. Raises GuardError if it is not to run, now or again."""
    if _is_nested():
        return job
    job_id, grace_s = job.environment["SLURM_JOB_ID"], job.settings.grace
    job = _on_its_gpus(replace(job, environment={**job.environment, _WATCHED: job_id}))
    try:
        standing = client.job_info(job_id)
    except GuardError as error:
        standing, job = None, _warned(job, f"guard cannot see job {job_id}'s time limit: {error}.")
    if standing and standing.state == "COMPLETING":
        raise StartError(f"not started: Slurm is ending job {job_id}")
    if standing and not standing.going:  # a shell that has outlived its allocation
        return job
    if _is_scripted(job, standing):
        job = _with_its_run(job, standing)
    if standing is None:
        return job
    if client.due_in_s(standing, grace_s) <= 0:
        return _too_late(job, standing)
    client.watch_time_limit(job_id, standing, grace_s)
    return _warned(job, *_doubts(job, standing))


def conclude(session: Session, job: Job, outcome: "Outcome") -> None:
    """Requeue the job, if its time limit or a preemption is what ended the run."""
    by_slurm = was_cut_short(outcome.manifest) and not session.told_to_stop
    if not by_slurm or _is_nested():
        return
    job_id, grace_s, cause = job.environment["SLURM_JOB_ID"], job.settings.grace, None
    try:
        standing = client.job_info(job_id)
        if (cause := client.cause_of_stop(standing, grace_s)) is None:
            return
        _tell(session, outcome, "slurm", cause, f"job {job_id} {_CAUSES[cause]}")
        if not _is_scripted(job, standing):
            return
        with suppress(Interrupted):  # Slurm's warning may have come after guard's own
            session.wait(0)
        if outcome.manifest.node:  # node 0 decides, and srun may kill it once another has exited
            session.wait(grace_s + _ENDED_WITHIN_S)
            return
        resume_points(outcome.run)  # these two raise if the run could not be resumed
        with_resume_args(outcome.run, job)
        requeue(job_id, standing, JobRuns(job, standing), grace_s)
    except (GuardError, OSError) as error:
        _tell(session, outcome, "gave_up", cause, f"not requeueing job {job_id}: {error}")
        return
    _tell(session, outcome, "requeued", cause, f"requeued job {job_id}; it will resume the run")
    session.wait(_ENDED_WITHIN_S)


def _is_nested() -> bool:
    return os.environ.get(_WATCHED) == os.environ["SLURM_JOB_ID"]


def _on_its_gpus(job: Job) -> Job:
    """Slurm numbers cards in the order of the bus, and CUDA by default does not."""
    if not {"SLURM_JOB_GPUS", "SLURM_STEP_GPUS"} & job.environment.keys():
        return job
    return replace(job, environment={"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **job.environment})


def _is_scripted(job: Job, standing: JobInfo | None) -> bool:
    """Someone may be typing even in a batch job, as in one that serves a desktop or Jupyter."""
    is_batch = standing.is_batch if standing else job.environment.get("ENVIRONMENT") == "BATCH"
    return is_batch and not os.isatty(0)


def _with_its_run(job: Job, standing: JobInfo | None) -> Job:
    roster = JobRuns(job, standing)
    try:
        with roster.opened() as book:
            line = roster.claim(book, job.run.id if job.run else job.run_id)
            if line.first_round < roster.round and len(line.nodes) == 1:
                _close_if_node_failed(roster.run(line))
    except OSError as error:
        where = job.settings.runs_dir
        raise StartError(f"cannot write to {where}: {error.strerror}; see --runs-dir") from None
    manifest = roster.manifest(line)
    if manifest and line.first_round < roster.round and len(manifest.attempts) < line.first_attempt:
        _skip_if_done(manifest, by_guard=book.requeued_round == roster.round - 1)
    return job if job.run else replace(job, run_id=line.run_id)


def _close_if_node_failed(run: RunFolder) -> None:
    """Only a run's own host calls it lost, but Slurm never runs one job twice at once."""
    with suppress(GuardError):
        manifest, status = run.read_manifest(), run.read_status()
        supervisor = manifest.attempts[-1].supervisor if manifest.state in LIVE_STATES else None
        silent = status is None or clock.age_s(status.time) > _SILENT_S
        if supervisor and silent and liveness(run, supervisor) == "elsewhere":
            finish_lost(run, watched_to_the_end=False)


def _skip_if_done(manifest: Manifest, *, by_guard: bool) -> None:
    """Whoever requeues a job by hand wants what failed in it tried again."""
    if manifest.state == "completed" or (by_guard and not was_cut_short(manifest)):
        message = f"not running {manifest.run_id} again: it has ended ({manifest.state})"
        raise StartError(message, manifest.exit_code or 0)


def _too_late(job: Job, standing: JobInfo) -> Job:
    job_id = job.environment["SLURM_JOB_ID"]
    left = f"job {job_id} is about to end"
    if _is_scripted(job, standing):
        with suppress(GuardError, OSError):
            requeue(job_id, standing, JobRuns(job, standing), job.settings.grace)
            print(guard_message(f"{left}, so it was requeued before {job.name}."), file=sys.stderr)
            time.sleep(_ENDED_WITHIN_S)
            sys.exit(125)
    return _warned(job, f"{left}, too soon for guard to stop the run before Slurm does.")


def _doubts(job: Job, standing: JobInfo) -> list[str]:
    doubts = []
    if standing.limit_s / 2 < job.settings.grace:
        half = format_duration(standing.limit_s / 2)
        doubts.append(f"the job's time limit leaves only {half} to save in; see --grace.")
    if os.path.basename(job.command[0]) == "srun":
        doubts.append("guard cannot watch what srun starts. Write srun guard exec … instead.")
    return doubts


def _warned(job: Job, *warnings: str) -> Job:
    return replace(job, warnings=[*job.warnings, *warnings])


def _tell(session: Session, outcome: "Outcome", event: str, kind: str | None, text: str) -> None:
    attempt = outcome.manifest.attempts[-1].number
    line = Event(time=clock.stamp(), attempt=attempt, event=event, kind=kind, message=text)
    with suppress(OSError):
        RunWriter(outcome.run).append_event(line)
    session.console.warn(*(text if "\n" in text else f"{text}.").split("\n"))
    session.console.flush()
