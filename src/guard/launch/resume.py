"""guard resume, for a run that has ended."""

import os
import shlex
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from guard.core.errors import GuardError
from guard.launch.attempt import reference, resume_once, resume_points
from guard.launch.backup import protected
from guard.launch.from_record import Secrets, recorded_job
from guard.launch.overwrite_check import plan_output
from guard.launch.preflight import wait_until_clear
from guard.launch.restart import restarted
from guard.launch.restore import recorded_checkpoints
from guard.launch.resume_args import resume_arguments, with_resume_args
from guard.runs.options import OPTIONS
from guard.runs.records import Manifest
from guard.runs.run import RunFolder
from guard.runs.settings import Typed
from guard.supervisor.job import Job
from guard.supervisor.session import Session

if TYPE_CHECKING:
    from guard.supervisor.attempt import Outcome


def job_to_resume(
    run: RunFolder, pick: str | None, flags: Mapping[str, Typed], secrets: Secrets
) -> Job:
    """Raises GuardError for a run that is not one to resume."""
    manifest = run.read_manifest()
    _refuse_if_finished(run, manifest, pick)
    if manifest.nodes:
        raise GuardError(
            f"{run.id} ran on {len(manifest.nodes)} nodes, and guard cannot start the others. "
            f"Run the same command on each again. Node 0's was:\n  {command_on_node_0(manifest)}"
        )
    # --config says which to take as they are now. The run's record of its configs stays.
    job = recorded_job(run, {name: v for name, v in flags.items() if name != "config"}, secrets)
    _refuse_if_unseen(run, manifest, job, f"guard resume {reference(run, None)}")
    return replace(job, run=run)


def command_on_node_0(manifest: Manifest) -> str:
    words = ["guard", "exec", "--run-id", manifest.run_id]
    for name, typed in manifest.options.items():
        is_switch = name in OPTIONS and OPTIONS[name].metavar is None
        if is_switch:
            words += [f"--{name}"] * OPTIONS[name].parse(typed)
        else:
            words += (
                f"--{name}={value}" for value in ([typed] if isinstance(typed, str) else typed)
            )
    return shlex.join([*words, *manifest.command])


def refuse_unless_resumable(run: RunFolder, job: Job, *, retry: str) -> None:
    """For a job that was typed again, and not rebuilt. Advice is added to the command `retry`."""
    manifest = run.read_manifest()
    if manifest.state == "completed":
        raise GuardError(f"{run.id} has completed; for a new run, choose another --run-id")
    _refuse_if_finished(run, manifest, None)
    _refuse_if_unseen(run, manifest, job, retry)
    if resume_arguments(job, run) is None and resume_points(run):
        with_resume_args(run, job, retry=retry)


def _refuse_if_unseen(run: RunFolder, manifest: Manifest, job: Job, retry: str) -> None:
    if not recorded_checkpoints(run) and resume_arguments(job, run) is None:
        # It may have saved in a way that guard does not see, and would then write over that.
        raise GuardError(
            f"guard saw no checkpoint of {run.id}, and knows no way to resume its script.\n"
            f"To start it afresh: guard exec {shlex.join(manifest.command)}\n"
            f"If it finds its own: {retry} --self-resuming"
        )


def resume_run(
    session: Session,
    run: RunFolder,
    job: Job,
    secrets: Secrets,
    *,
    pick: str | None,
    as_now: list[str],
    in_place: bool,
) -> "Outcome":
    with ExitStack() as stack:
        parent = run.read_manifest().parent
        original = RunFolder(run.runs_dir / parent.run_id) if parent else None
        if original and os.path.exists(original.manifest_file):
            plan = plan_output(original, job, in_place=in_place)
            stack.enter_context(protected(session, plan))
            job = plan.job
        wait = partial(wait_until_clear, session, run, job, only_drain=True)
        outcome = resume_once(session, run, job, secrets, pick=pick, as_now=as_now, wait=wait)
        return restarted(session, job, outcome, secrets, as_now)


def _refuse_if_finished(run: RunFolder, manifest: Manifest, pick: str | None) -> None:
    if manifest.parent and manifest.parent.kind == "eval":
        raise GuardError(
            f"{run.id} is an evaluation; run guard eval again, or name the run to resume, "
            f"as in: guard resume {manifest.parent.run_id}"
        )
    if manifest.state == "completed" and pick is None:
        raise GuardError(
            f"{run.id} has completed.\n"
            f"To train on with other arguments: guard branch {reference(run, None)} -- ARGS\n"
            f"To resume it even so: guard resume {reference(run, 'last')}"
        )
