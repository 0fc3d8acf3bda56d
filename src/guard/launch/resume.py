"""Resuming an ended run: the checks that it can be, and the preparation of its next attempt."""

import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

from msgspec import Struct
from msgspec.structs import replace

from guard.core.errors import GuardError
from guard.core.paths import shown
from guard.launch.backup import least_free_disk_bytes, restore_backup
from guard.launch.drift import drift
from guard.launch.from_record import Secrets, recorded_job, saved_configs
from guard.launch.lock import locked_run
from guard.launch.overwrite_check import Risk, plan_output, store_later_checkpoints
from guard.launch.preflight import wait_until_clear
from guard.launch.resume_args import resume_arguments, with_resume_args
from guard.launch.resume_point import (
    refuse_if_unfindable,
    refuse_if_unwatched_save,
    restore_resume_point,
    resume_points,
)
from guard.runs.checkpoints import files_of, recorded_checkpoints
from guard.runs.lookup import all_runs
from guard.runs.options import OPTIONS
from guard.runs.pick import Pick, quoted_reference
from guard.runs.records import LIVE_STATES, Manifest
from guard.runs.run import RecordError, RunFolder
from guard.runs.settings import RawValue
from guard.store import Store
from guard.supervisor.job import Job
from guard.supervisor.recovery import read_or_recover
from guard.supervisor.session import Session


class Resume(Struct, kw_only=True):
    """A request to add an attempt to an ended run."""

    run: RunFolder
    pick: Pick | None = None  # None takes the newest resume point
    configs_as_now: Sequence[str] = ()  # config files to use as they are now, not as saved
    in_place: bool = False  # a branch may write over its parent's checkpoints
    by_user: bool = False  # typed as `guard resume`, which refuses what would start from step 0


def job_to_resume(run: RunFolder, flags: Mapping[str, RawValue], secrets: Secrets) -> Job:
    """The run's recorded job, under any flags given now. Raises GuardError."""
    manifest = run.read_manifest()
    _refuse_if_evaluation(run, manifest)
    if manifest.nodes and manifest.state != "completed":
        raise GuardError(_one_node_only(manifest))
    # --config says which to take as they are now. The run's record of its configs stays.
    job = recorded_job(run, {name: v for name, v in flags.items() if name != "config"}, secrets)
    return replace(job, run=run)


def plan_resume(job: Job, resume: Resume) -> tuple[Job, list[Risk]]:
    """The job to run, and what to back up first: a branch may write among its parent's files.

    It changes nothing. Raises GuardError for a run that is not one to resume.
    """
    run, manifest = resume.run, resume.run.read_manifest()
    if resume.by_user:
        _refuse_if_completed(run, manifest, resume.pick)
        if manifest.nodes:
            raise GuardError(_one_node_only(manifest))
        _refuse_if_none_seen(run, manifest, job, f"guard resume {quoted_reference(run)}")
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
        restore_backup(session, run)
        points = resume_points(run, pick)
        if points:
            job = with_resume_args(run, job, retry=f"guard resume {quoted_reference(run, pick)}")
            refuse_if_unfindable(run, job, points[0], pick)
        elif not job.settings.self_resuming:
            refuse_if_unwatched_save(run)
        if wait:
            wait()
        else:
            wait_until_clear(session, run, job, only_drain=True)
        _refuse_if_shared(run)
        configs = saved_configs(run, job, secrets or Secrets(), as_now=resume.configs_as_now)
        job = stack.enter_context(configs)
        with session.progress() as on_progress:
            store = Store(run.runs_dir, min_free_bytes=least_free_disk_bytes(job))
            for message in store_later_checkpoints(run, store, on_progress):
                session.console.warn(message)
            job = replace(job, warnings=[*job.warnings, *drift(run, job, on_progress)])
            job = restore_resume_point(session, run, job, points, on_progress)
        # The attempt's own lock then keeps others out. This one would outlast the attempt.
        stack.enter_context(session.before_each_child(lambda _: lock.close()))
        yield replace(job, run=run)


def refuse_unless_resumable_by_id(run: RunFolder, job: Job) -> None:
    """The checks for `guard exec --run-id` on a run that exists. Raises GuardError."""
    manifest, retry = run.read_manifest(), f"guard exec --run-id {run.id}"
    if manifest.state == "completed":
        raise GuardError(f"{run.id} has completed; for a new run, choose another --run-id")
    _refuse_if_evaluation(run, manifest)
    _refuse_if_none_seen(run, manifest, job, retry)
    if resume_arguments(job, run) is None and resume_points(run):
        with_resume_args(run, job, retry=retry)


def refuse_unless_requeue_resumes(run: RunFolder, job: Job) -> None:
    """Raises GuardError if running the job's command again would not carry the run on."""
    resume_points(run)
    with_resume_args(run, job)


def command_on_node_0(manifest: Manifest) -> str:
    """The `guard exec` line that resumes a run on several nodes."""
    words = ["guard", "exec", "--run-id", manifest.run_id]
    for name, raw in manifest.options.items():
        if name in OPTIONS and OPTIONS[name].metavar is None:
            words += [f"--{name}"] if OPTIONS[name].parse(raw) else []
        else:
            values = [raw] if isinstance(raw, str) else raw
            words += (f"--{name}={value}" for value in values)
    return shlex.join([*words, *manifest.command])


def _one_node_only(manifest: Manifest) -> str:
    return (
        f"{manifest.run_id} ran on {len(manifest.nodes)} nodes, and guard cannot start the others. "
        f"Run the same command on each again. Node 0's was:\n  {command_on_node_0(manifest)}"
    )


def _refuse_if_evaluation(run: RunFolder, manifest: Manifest) -> None:
    if manifest.parent and manifest.parent.kind == "eval":
        raise GuardError(
            f"{run.id} is an evaluation; run guard eval again, or name the run to resume, "
            f"as in: guard resume {manifest.parent.run_id}"
        )


def _refuse_if_completed(run: RunFolder, manifest: Manifest, pick: Pick | None) -> None:
    if manifest.state == "completed" and pick is None:
        raise GuardError(
            f"{run.id} has completed.\n"
            f"To train on with other arguments: guard branch {quoted_reference(run)} -- ARGS\n"
            f"To resume it even so: guard resume {quoted_reference(run, 'last')}"
        )


def _refuse_if_none_seen(run: RunFolder, manifest: Manifest, job: Job, retry: str) -> None:
    """A script may have saved in a way that guard does not see, and would overwrite that save."""
    if not recorded_checkpoints(run, manifest) and resume_arguments(job, run) is None:
        raise GuardError(
            f"guard saw no checkpoint of {run.id}, and knows no way to resume its script.\n"
            f"To start it afresh: guard exec {shlex.join(manifest.command)}\n"
            f"If it finds its own: {retry} --self-resuming"
        )


def _refuse_if_shared(run: RunFolder) -> None:
    """Two live runs that save to one path would overwrite each other."""
    ours = {path for c in recorded_checkpoints(run) for path in files_of(run, c)}
    for other in all_runs(run.runs_dir):
        if other == run or not os.path.exists(other.lock_file):
            continue
        with suppress(RecordError):
            if read_or_recover(other).state not in LIVE_STATES:
                continue
            theirs = (c for c in recorded_checkpoints(other) if c.present)
            if shared := next((c for c in theirs if ours & files_of(other, c)), None):
                path = shown(other.resolve(shared.path))
                raise GuardError(
                    f"{other.id} is live and also saves to {path}, so each would overwrite the "
                    "other. Wait for it, or use guard branch with --output-args"
                )
