"""Resuming an ended run: the checks that it can be, and the preparation of its next attempt."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

from msgspec import Struct
from msgspec.structs import replace

from guard.core.errors import GuardError
from guard.core.paths import shown
from guard.launch.backup import restore_backup
from guard.launch.command_lines import exec_line, from_folder, retry_line
from guard.launch.drift import with_drift
from guard.launch.from_record import Secrets, recorded_job, saved_configs, with_added_arguments
from guard.launch.lock import locked_run
from guard.launch.moved_project import check_for_former_paths, record_moved_checkpoints
from guard.launch.other_runs import store_other_runs
from guard.launch.overwrite_check import Risk, plan_output
from guard.launch.pinned_code import with_recorded_pin
from guard.launch.preflight import wait_until_clear
from guard.launch.resume_args import (
    missing_flag_notes,
    resume_arguments,
    with_likely_arguments,
    with_resume_args,
)
from guard.launch.resume_point import (
    NoResumePointError,
    refuse_if_unfindable,
    refuse_if_unwatched_save,
    restore_resume_point,
    resume_points,
)
from guard.launch.resume_snapshot import (
    agent_loads_checkpoint,
    can_pass_checkpoint,
    from_snapshot,
    snapshot_to_resume,
    with_own_checkpoints,
)
from guard.launch.resumed_copy import held_for_attempt
from guard.launch.selection import candidates
from guard.runs.checkpoints import (
    describe,
    differing_files,
    files_of,
    is_on_disk,
    recorded_checkpoints,
)
from guard.runs.command_line import CommandLine, line_for
from guard.runs.good import most_surely_own
from guard.runs.lookup import all_runs
from guard.runs.pick import Pick
from guard.runs.records import LIVE_STATES, Checkpoint, Manifest
from guard.runs.run import RecordError, RunFolder, attached_pid
from guard.runs.settings import RawValue
from guard.runs.snapshots import CTRL_C_UNSAVED, current_snapshot
from guard.supervisor.job import Job
from guard.supervisor.recovery import missing_save_folder, read_or_recover
from guard.supervisor.session import Session


class Resume(Struct, kw_only=True):
    """A request to add an attempt to an ended run."""

    run: RunFolder
    pick: Pick | None = None  # None takes the newest resume point
    configs_as_now: Sequence[str] = ()  # config files to use as they are now, not as saved
    in_place: bool = False  # a branch may write over its parent's checkpoints
    by_user: bool = False  # typed as `guard resume`, which refuses what would start from step 0
    without_snapshot: bool = False  # the agent has refused that


def job_to_resume(
    run: RunFolder, flags: Mapping[str, RawValue], secrets: Secrets, arguments: Sequence[str] = ()
) -> Job:
    """The run's recorded job, under any flags and arguments given now. Raises GuardError."""
    manifest = run.read_manifest()
    _refuse_if_evaluation(run, manifest)
    if manifest.nodes and manifest.state != "completed":
        raise GuardError(_one_node_only(manifest))
    # --config says which to take as they are now. The run's record of its configs stays.
    flags = {name: raw for name, raw in flags.items() if name != "config"}
    job = recorded_job(run, flags, secrets, without=["exact"])
    job = with_added_arguments(job, [*manifest.added_arguments, list(arguments)])
    last = manifest.attempts[-1].added_arguments
    if last and not arguments and last not in manifest.added_arguments:
        text = "the last attempt failed before any step or save that guard saw, so its arguments"
        job.warnings.append(f"{text} are dropped: {shlex.join(last)}")
    return with_recorded_pin(replace(job, run=run, added_arguments=list(arguments)), manifest)


def plan_resume(job: Job, resume: Resume) -> tuple[Job, list[Risk]]:
    """The job to run, and what to back up first: a branch may write among its parent's files.

    It changes nothing. Raises GuardError for a run that is not one to resume.
    """
    run, manifest = resume.run, resume.run.read_manifest()
    check_attached(run, manifest, job)
    was_left = manifest.reason and manifest.reason.kind in ("left", "guard_died")
    if was_left and any(attempt.attached for attempt in manifest.attempts[-1:]):
        text = "its process may have gone on without guard, and no later save of that is recorded."
        job = replace(job, warnings=[*job.warnings, text])
    if resume.by_user:
        _refuse_if_completed(run, manifest, job, resume.pick)
        if manifest.nodes:
            raise GuardError(_one_node_only(manifest))
        _refuse_if_none_seen(run, manifest, job, retry_line("resume", run, job))
    parent = RunFolder(run.runs_dir / manifest.parent.run_id) if manifest.parent else None
    if parent is None or not os.path.exists(parent.manifest_file):
        return job, []
    plan = plan_output(parent, job, in_place=resume.in_place)
    return plan.job, plan.at_risk


@contextmanager
def prepared_resume(
    session: Session,
    job: Job,
    resume: Resume,
    secrets: Secrets | None,
    wait: Callable[[], None] | None = None,
) -> Iterator[Job]:
    """Lock the run, restore its checkpoint and configs, and yield the job of its next attempt.

    `wait` is called once it is known that the run can be resumed, and before any file is touched.
    The default waits for the last attempt's VRAM to be freed. Raises GuardError.
    """
    run, pick = resume.run, resume.pick
    with ExitStack() as stack:
        lock = stack.enter_context(ExitStack())
        lock.enter_context(locked_run(run, "resume"))
        if run.read_manifest().has_unscanned_saves:
            _warn_of_missing_disk(session, run)
        record_moved_checkpoints(run)
        restore_backup(session, run)
        snapshot = None if resume.without_snapshot else _unchanged_snapshot(session, run, job, pick)
        points: list[Checkpoint] = []
        if snapshot:
            job = from_snapshot(run, job, snapshot)
        else:
            job, points = check_checkpoints(run, job, pick)
        if wait:
            wait()
        else:
            wait_until_clear(session, run, job, only_drain=True)
        _refuse_if_shared(run)
        configs = saved_configs(run, job, secrets or Secrets(), as_now=resume.configs_as_now)
        job = stack.enter_context(configs)
        check_for_former_paths(session, run, job)
        store_other_runs(session, replace(job, run=run))
        with session.progress() as on_progress:
            job = with_drift(run, job, on_progress)
            if snapshot:
                job = with_own_checkpoints(session, run, job, on_progress)
                session.console.info(f"resuming from the snapshot of step {snapshot.step}.")
            else:
                job = restore_resume_point(session, run, job, points, on_progress)
        if job.resumed_from is not None:
            stack.enter_context(held_for_attempt(session, run, job))
        # The attempt's own lock then keeps others out. This one would outlast the attempt.
        stack.enter_context(session.before_each_child(lambda _: lock.close()))
        yield replace(job, run=run)


def after_refusal(run: RunFolder, job: Job, resume: Resume) -> Resume | None:
    """What to try next, if the agent refused the last attempt and the script has its own save."""
    attempt = run.read_manifest().attempts[-1]
    if not attempt.was_refused or job.settings.exact or resume.pick == "snapshot":
        return None
    with suppress(GuardError):
        if (
            attempt.from_snapshot
            and resume_points(run, resume.pick)
            and can_pass_checkpoint(run, job)
        ):
            return replace(resume, without_snapshot=True)
    return None


def _unchanged_snapshot(
    session: Session, run: RunFolder, job: Job, pick: Pick | None
) -> Checkpoint | None:
    """The snapshot to start from. If that is damaged, only a checkpoint may take its place."""
    if snapshot := snapshot_to_resume(run, job, pick):
        with session.progress() as on_progress:
            if not differing_files(run, snapshot, on_progress):
                return snapshot
        fate = "has changed since it was recorded"
    else:
        snapshot, fate = current_snapshot(run.read_manifest()), "is gone"
        if snapshot is None or pick is not None or is_on_disk(run, snapshot):
            return None
    message = f"the snapshot, {describe(run, snapshot)}, {fate}"
    if pick is not None or not resume_points(run):
        raise GuardError(message)
    session.console.warn(f"{message}.")
    return None


def check_checkpoints(run: RunFolder, job: Job, pick: Pick | None) -> tuple[Job, list[Checkpoint]]:
    """The job with its resume arguments, and the checkpoints to try. Raises GuardError."""
    try:
        points = resume_points(run, pick)
    except NoResumePointError as error:
        if run.read_manifest().nodes:  # --run-id takes no pick
            raise
        line = _complete_line("resume", run, job, "last")
        lines = [str(error), *missing_flag_notes(job, line), f"To resume from it even so: {line}"]
        raise GuardError("\n".join(lines)) from None
    if points and agent_loads_checkpoint(run, job):
        return replace(job, agent_loads_checkpoint=True), points
    if points and job.settings.exact:
        raise GuardError(
            "not resuming: --exact was given, and guard cannot vouch for a script's own resume"
        )
    if points:
        told = with_resume_args(run, job, retry=retry_line("resume", run, job, pick))
        refuse_if_unfindable(run, told, points[0], pick)
        return told, points
    if not job.settings.self_resuming:
        refuse_if_unwatched_save(run)
    return job, points


def refuse_unless_resumable_by_id(run: RunFolder, job: Job) -> None:
    """The checks for `guard exec --run-id` on a run that exists. Raises GuardError."""
    manifest, retry = run.read_manifest(), exec_line(job.command, job.settings.given, run.id)
    if manifest.state == "completed":
        raise GuardError(f"{run.id} has completed; for a new run, choose another --run-id")
    _refuse_if_evaluation(run, manifest)
    _refuse_if_none_seen(run, manifest, job, retry)
    if not (snapshot_to_resume(run, job) or can_pass_checkpoint(run, job)) and resume_points(run):
        with_resume_args(run, job, retry=retry)


def refuse_unless_requeue_resumes(run: RunFolder, job: Job) -> None:
    """Raises GuardError if running the job's command again would not carry the run on."""
    if snapshot_to_resume(run, job) is None:
        resume_points(run)
        if not agent_loads_checkpoint(run, job):
            with_resume_args(run, job)


def _complete_line(verb: str, run: RunFolder, job: Job, pick: Pick | None) -> CommandLine:
    """A command that starts from one of the run's checkpoints, and can tell the script so."""
    line = retry_line(verb, run, job, pick)
    if verb == "resume" and agent_loads_checkpoint(run, job):
        return line
    return line if resume_arguments(job, run) is not None else with_likely_arguments(line, job)


def _one_node_only(manifest: Manifest) -> str:
    line = exec_line(manifest.command, manifest.options, manifest.run_id)
    return (
        f"{manifest.run_id} ran on {len(manifest.nodes)} nodes, and guard cannot start the others. "
        f"Run the same command on each again. Node 0's was:\n  {line}"
    )


def _refuse_if_evaluation(run: RunFolder, manifest: Manifest) -> None:
    if manifest.parent and manifest.is_evaluation:
        parent = RunFolder(run.runs_dir / manifest.parent.run_id)
        raise GuardError(
            f"{run.id} is an evaluation of {parent.id}; evaluate that again, or name the run to "
            f"resume. See: {line_for('show', parent)}"
        )


def check_attached(run: RunFolder, manifest: Manifest, job: Job) -> None:
    """Raises GuardError if an attached process still runs, or may have only unrecorded saves."""
    if not (manifest.attempts and manifest.attempts[-1].attached):
        return
    if pid := attached_pid(manifest.attempts[-1]):
        raise GuardError(f"the process of {run.id} still runs; to guard it: guard attach {pid}")
    if not (recorded_checkpoints(run, manifest) or job.settings.self_resuming):
        raise GuardError(
            f"guard saw no checkpoint of {run.id} while it was attached, and starting again could "
            "overwrite an earlier one. If the script finds its own, add --self-resuming"
        )


def _refuse_if_completed(run: RunFolder, manifest: Manifest, job: Job, pick: Pick | None) -> None:
    if manifest.state != "completed" or pick is not None:
        return
    lines = [f"{run.id} has completed."]
    with suppress(GuardError):  # then neither would run
        candidates(run, None)
        branch = _complete_line("branch", run, job, None)
        lines += missing_flag_notes(job, branch)
        lines.append(f"To train on with other arguments: {branch} -- ARGS")
        if not manifest.nodes:
            lines.append(f"To resume it even so: {_complete_line('resume', run, job, 'last')}")
    raise GuardError("\n".join(lines))


def _refuse_if_none_seen(run: RunFolder, manifest: Manifest, job: Job, retry: CommandLine) -> None:
    """A script may have saved in a way that guard does not see, and would overwrite that save."""
    if current_snapshot(manifest):
        if job.settings.no_agent and not recorded_checkpoints(run, manifest):
            raise GuardError(f"{run.id} has only a snapshot, and that needs the agent")
        return
    if not recorded_checkpoints(run, manifest) and resume_arguments(job, run) is None:
        afresh = from_folder(exec_line(manifest.command, manifest.options), manifest.cwd)
        if manifest.reason == CTRL_C_UNSAVED:
            raise GuardError(
                f"guard saw no checkpoint of {run.id}. {CTRL_C_UNSAVED.advice}\n"
                f"To start it afresh: {afresh}"
            )
        raise GuardError(
            f"guard saw no checkpoint of {run.id}, and knows no way to resume its script.\n"
            f"To start it afresh: {afresh}\n"
            f"If it finds its own: {retry.adding('--self-resuming')}"
        )


def _warn_of_missing_disk(session: Session, run: RunFolder) -> None:
    """It is no reason to refuse: the disk may be gone for good, and the store has a copy."""
    if folder := missing_save_folder(run, run.read_manifest()):
        session.console.warn(
            f"the disk with {shown(folder)} cannot be seen. It may hold later saves than those "
            "that are recorded."
        )


def _refuse_if_shared(run: RunFolder) -> None:
    """Two live runs that save to one path would overwrite each other."""
    ours = {path for c in most_surely_own(recorded_checkpoints(run)) for path in files_of(run, c)}
    for other in all_runs(run.runs_dir):
        if other == run or not os.path.exists(other.lock_file):
            continue
        with suppress(RecordError):
            if read_or_recover(other).state not in LIVE_STATES:
                continue
            theirs = (c for c in most_surely_own(recorded_checkpoints(other)) if c.present)
            if shared := next((c for c in theirs if ours & files_of(other, c)), None):
                path = shown(other.resolve(shared.path))
                raise GuardError(
                    f"{other.id} is live and also saves to {path}, so each would overwrite the "
                    "other. Wait for it, or use guard branch with --output-args"
                )
