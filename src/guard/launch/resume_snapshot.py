"""Resuming through the agent: from a snapshot, or from a checkpoint that a framework loads."""

from contextlib import suppress

from msgspec.structs import replace

from guard.checkpoints.snapshots import keep_newest_good
from guard.core.errors import GuardError
from guard.core.progress import OnProgress
from guard.launch.command_lines import retry_line
from guard.launch.final_checkpoints import final_checkpoints
from guard.launch.restore import restore
from guard.launch.resume_args import resume_arguments, with_likely_arguments
from guard.launch.resume_point import resume_points
from guard.launch.selection import candidates
from guard.runs.checkpoints import (
    describe,
    differing_files,
    is_on_disk,
    is_untouched,
    recorded_checkpoints,
)
from guard.runs.good import is_good, is_guess
from guard.runs.markers import is_self_resuming
from guard.runs.pick import Pick
from guard.runs.records import Checkpoint
from guard.runs.run import RunFolder
from guard.runs.snapshots import (
    current_snapshot,
    is_ahead_of,
    snapshot_folder,
    snapshot_numbers,
    whole_parts,
)
from guard.runs.writer import amending
from guard.supervisor.job import Job
from guard.supervisor.session import Session


def record_unchecked_snapshot(run: RunFolder) -> None:
    """Record the snapshot of an attempt that was not given the time to check it."""
    manifest = run.read_manifest()
    if max(snapshot_numbers(run), default=0) > (
        manifest.snapshot.number if manifest.snapshot else 0
    ):
        with amending(run) as writer:
            manifest = run.read_manifest()
            writer.write_manifest(replace(manifest, snapshot=keep_newest_good(run, manifest)))


def snapshot_to_resume(run: RunFolder, job: Job, pick: Pick | None = None) -> Checkpoint | None:
    """The run's snapshot, if the job is to start from it. Raises GuardError only for a `pick`."""
    if pick == "snapshot":
        if job.settings.no_agent:
            raise GuardError("only the agent can resume from a snapshot; leave out --no-agent")
        return candidates(run, pick)[0]
    snapshot = current_snapshot(run.read_manifest())
    if pick is not None or job.settings.no_agent or not (snapshot and is_on_disk(run, snapshot)):
        return None
    if (own := _newest_resume_point(run)) is None or job.settings.exact:
        return snapshot
    is_better = is_ahead_of(own, snapshot) and can_pass_checkpoint(run, job)
    return None if is_better or _is_told(run, job) else snapshot


def agent_loads_checkpoint(run: RunFolder, job: Job) -> bool:
    """Whether the agent will give the script's own checkpoint to its framework.

    Not if an argument can do that, since the script's set-up may depend on having it.
    """
    manifest = run.read_manifest()
    has_agent = not (job.settings.no_agent or manifest.nodes)
    return manifest.framework is not None and has_agent and resume_arguments(job, run) is None


def can_pass_checkpoint(run: RunFolder, job: Job) -> bool:
    """Whether guard has any way to make the script start from a checkpoint of its own."""
    return agent_loads_checkpoint(run, job) or resume_arguments(job, run) is not None


def from_snapshot(run: RunFolder, job: Job, snapshot: Checkpoint) -> Job:
    """`job`, as starting from the snapshot. Raises GuardError if --exact cannot be met."""
    parts = whole_parts(snapshot_folder(run, snapshot.number)).values()
    if job.settings.exact and (reasons := [r for part in parts for r in part.inexact_because]):
        raise GuardError(f"not resuming: --exact was given, and {reasons[0]}")
    warnings = list(job.warnings)
    if (own := _newest_resume_point(run)) and is_ahead_of(own, snapshot):
        warnings.append(f"{describe(run, own)} is newer than the snapshot.")
        if not can_pass_checkpoint(run, job):
            with suppress(GuardError):
                line = with_likely_arguments(retry_line("resume", run, job), job)
                warnings[-1] += f" To start there, say how the script takes it, as in: {line}"
    return replace(job, snapshot=snapshot, warnings=warnings)


def with_own_checkpoints(
    session: Session, run: RunFolder, job: Job, on_progress: OnProgress
) -> Job:
    """Put back the run's checkpoints that something has overwritten since it stopped.

    The script may yet load its `best.pt`. One that cannot be had makes the resume inexact. Of those
    that have been deleted, perhaps to make room, only the last of each series is put back.
    """
    newest = {checkpoint.path: checkpoint for checkpoint in recorded_checkpoints(run)}
    lost = []
    manifest = run.read_manifest()
    final = final_checkpoints(run, manifest, as_left=True)
    # An attempt that began from the same snapshot has since recorded those as gone.
    since = (a for a in manifest.attempts if job.snapshot and a.number > job.snapshot.attempt)
    lost_before = {number for attempt in since for number in attempt.lost_checkpoints}
    for one in newest.values():
        is_needed = is_good(one) and (is_on_disk(run, one) or one in final)
        is_changed = one.number in lost_before or (is_needed and not is_untouched(run, one))
        if is_changed and not _put_back(session, run, one, on_progress):
            lost.append(one)
    return replace(job, lost_checkpoints=lost)


def _put_back(session: Session, run: RunFolder, one: Checkpoint, on_progress: OnProgress) -> bool:
    """Whether its bytes are then in place. A guess may be another program's, so is left alone."""
    if is_guess(one):
        return not differing_files(run, one, on_progress)
    try:
        for message in restore(run, one, on_progress):
            session.console.warn(message)
    except GuardError:
        return False
    return True


def _is_told(run: RunFolder, job: Job) -> bool:
    return job.says_how_to_resume(job.command) or is_self_resuming(run.path)


def _newest_resume_point(run: RunFolder) -> Checkpoint | None:
    with suppress(GuardError):
        return next(iter(resume_points(run)), None)
    return None
