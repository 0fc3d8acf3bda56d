"""Running inside a Slurm job: `prepare` before the run, and `conclude` after it."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec.structs import replace

from guard.core import clock
from guard.core.errors import GuardError, StartError
from guard.core.units import format_duration
from guard.runs.records import LIVE_STATES, Manifest
from guard.runs.run import RunFolder, RunsDirError, liveness
from guard.slurm import client
from guard.slurm.client import JobInfo
from guard.slurm.requeue import JobRuns, requeue, was_cut_short
from guard.supervisor.inbox import Interrupted
from guard.supervisor.job import Job
from guard.supervisor.recovery import finish_lost
from guard.supervisor.session import Session, raise_unhandled

if TYPE_CHECKING:
    from guard.supervisor.attempt import Outcome

_CAUSES = {client.TIME_LIMIT: "is at its time limit", client.PREEMPTION: "is being preempted"}
_WATCHED_VARIABLE = "GUARD_SLURM_JOB"  # tells a nested guard that the job is watched already
_JOB_END_TIMEOUT_S = 60.0  # a requeued job's script must not go on before Slurm ends it
_STATUS_STALE_S = 60.0  # a live run writes its status each second


def prepare(session: Session, job: Job, *, may_requeue: bool) -> tuple[Job, bool]:
    """Start watching the Slurm job's time limit. Raises GuardError if the job is not to run.

    Returns the job as it is to run here, and whether its run had an attempt before a requeue.
    """
    if _is_nested():
        return job, False
    job_id, grace_s = job.environment["SLURM_JOB_ID"], job.settings.grace
    job = _with_bus_order(replace(job, environment={**job.environment, _WATCHED_VARIABLE: job_id}))
    try:
        info = client.job_info(job_id)
    except GuardError as error:
        info, job = (
            None,
            _with_warnings(job, f"guard cannot see job {job_id}'s time limit: {error}."),
        )
    if info and info.state == "COMPLETING":
        raise StartError(f"not started: Slurm is ending job {job_id}")
    if info and not info.is_active:  # a shell that has outlived its allocation
        return job, False
    has_run_before, may_requeue = False, may_requeue and _is_run_by_batch_script(job, info)
    if may_requeue:
        job, has_run_before = _with_run_id(job, info)
    if info is None:
        return job, has_run_before
    if client.due_in_s(info, grace_s) <= 0:
        if may_requeue:
            _requeue_before_start(session, job, info)
        late = (
            f"job {job_id} is about to end, too soon for guard to stop the run before Slurm does."
        )
        return _with_warnings(job, late), has_run_before
    client.watch_time_limit(job_id, info, grace_s)
    return _with_warnings(job, *_warnings(job, info)), has_run_before


def conclude(
    session: Session,
    job: Job,
    outcome: "Outcome",
    check_resumable: Callable[[RunFolder, Job], None] | None,
) -> None:
    """Requeue the Slurm job, if its time limit or a preemption is what ended the run.

    `check_resumable` raises GuardError if a requeued job could not resume the run. If it is None,
    the job is never requeued.
    """
    by_slurm = was_cut_short(outcome.manifest) and not session.told_to_stop
    if not by_slurm or _is_nested():
        return
    job_id, grace_s, cause = job.environment["SLURM_JOB_ID"], job.settings.grace, None
    try:
        info = client.job_info(job_id)
        if (cause := client.cause_of_stop(info, grace_s)) is None:
            return
        session.announce(outcome, "slurm", f"job {job_id} {_CAUSES[cause]}", cause)
        session.console.flush()  # Slurm may end the job at any moment
        if check_resumable is None or not _is_run_by_batch_script(job, info):
            return
        with suppress(Interrupted):  # discard Slurm's SIGTERM, if it came after guard's own
            session.wait(0)
        if outcome.manifest.node:
            # Node 0 requeues. Stay alive, since srun may kill it once another node has exited.
            session.wait(grace_s + _JOB_END_TIMEOUT_S)
            return
        check_resumable(outcome.run, job)
        requeue(job_id, info, JobRuns(job, info), grace_s)
    except (GuardError, OSError) as error:
        session.announce(outcome, "gave_up", f"not requeueing job {job_id}: {error}", cause)
        return
    session.announce(outcome, "requeued", f"requeued job {job_id}; it will resume the run", cause)
    session.console.flush()
    session.wait(_JOB_END_TIMEOUT_S)


def _is_nested() -> bool:
    return os.environ.get(_WATCHED_VARIABLE) == os.environ["SLURM_JOB_ID"]


def _with_bus_order(job: Job) -> Job:
    """Make CUDA number the cards in PCI bus order, as Slurm does."""
    if not {"SLURM_JOB_GPUS", "SLURM_STEP_GPUS"} & job.environment.keys():
        return job
    return replace(job, environment={"CUDA_DEVICE_ORDER": "PCI_BUS_ID", **job.environment})


def _is_run_by_batch_script(job: Job, info: JobInfo | None) -> bool:
    """False if a person started guard, as they can even in a batch job that serves Jupyter."""
    is_batch = info.is_batch if info else job.environment.get("ENVIRONMENT") == "BATCH"
    return is_batch and not os.isatty(0)


def _with_run_id(job: Job, info: JobInfo | None) -> tuple[Job, bool]:
    """The job with the run id that it keeps across requeues, and whether that run has begun."""
    job_runs = JobRuns(job, info)
    try:
        with job_runs.opened() as record:
            line = job_runs.find_line(record, job.run.id if job.run else job.run_id)
            if line.first_round < job_runs.round and len(line.nodes) == 1:
                _close_if_node_failed(job_runs.run(line))
    except OSError as error:
        raise RunsDirError(job.settings.runs_dir, error) from None
    manifest = job_runs.manifest(line)
    attempts = len(manifest.attempts) if manifest else 0
    has_run_before = line.first_round < job_runs.round and attempts > line.earlier_attempts
    if manifest and has_run_before and attempts < line.first_attempt:
        _skip_if_done(manifest, requeued_by_guard=record.requeued_round == job_runs.round - 1)
    if job.run is None:
        job = replace(job, run_id=line.run_id, is_id_from_slurm=job.run_id is None)
    return job, has_run_before


def _close_if_node_failed(run: RunFolder) -> None:
    """Close as lost a run that an earlier round left live on another node.

    Normally only a run's own host may do that, but Slurm never runs one job twice at once.
    """
    with suppress(GuardError):
        manifest, status = run.read_manifest(), run.read_status()
        supervisor = manifest.attempts[-1].supervisor if manifest.state in LIVE_STATES else None
        is_stale = status is None or clock.age_s(status.time) > _STATUS_STALE_S
        if supervisor and is_stale and liveness(run, supervisor) == "elsewhere":
            finish_lost(run, by_keeper=False)


def _skip_if_done(manifest: Manifest, *, requeued_by_guard: bool) -> None:
    """Raise StartError if the run is not to be repeated. A requeue by hand retries a failed run."""
    if manifest.state == "completed" or (requeued_by_guard and not was_cut_short(manifest)):
        message = f"not running {manifest.run_id} again: it has ended ({manifest.state})"
        raise StartError(message, manifest.exit_code or 0)


def _requeue_before_start(session: Session, job: Job, info: JobInfo) -> None:
    """Requeue the job without starting the run, and exit. Returns only if the requeue fails."""
    job_id = job.environment["SLURM_JOB_ID"]
    with suppress(GuardError, OSError):
        requeue(job_id, info, JobRuns(job, info), job.settings.grace)
        session.console.warn(f"job {job_id} is about to end, so it was requeued before {job.name}.")
        session.console.flush()
        try:
            session.wait(_JOB_END_TIMEOUT_S)
        except Interrupted as ended:  # by Slurm, with the rest of the job
            raise_unhandled(ended.number)
        sys.exit(125)


def _warnings(job: Job, info: JobInfo) -> list[str]:
    warnings = []
    if info.limit_s / 2 < job.settings.grace:
        half = format_duration(info.limit_s / 2)
        warnings.append(f"the job's time limit leaves only {half} to save in; see --grace.")
    if os.path.basename(job.command[0]) == "srun":
        warnings.append("guard cannot watch what srun starts. Write srun guard exec … instead.")
    return warnings


def _with_warnings(job: Job, *warnings: str) -> Job:
    return replace(job, warnings=[*job.warnings, *warnings])
