"""Runs a recorded run again, for `guard replay`.

`prepare_replay` builds the sandbox and the job, and decides where the job may write. `run_replay`
runs it, and moves its checkpoints out of the sandbox.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from guard.core.errors import GuardError
from guard.core.paths import shown
from guard.core.progress import OnProgress
from guard.core.text import first_few
from guard.launch import restore, starting_copy
from guard.launch.drift import with_drift
from guard.launch.from_record import Secrets, recorded_job, saved_configs
from guard.launch.overwrite_check import BusyError, OutputPlan, describe_backup, plan_output
from guard.launch.recorded_code import root_of
from guard.launch.resume_args import looks_in_output, with_resume_args
from guard.launch.run_job import Steps, run_job
from guard.launch.starting_copy import StartingPoint
from guard.runs.checkpoints import recorded_checkpoints
from guard.runs.command_line import line_for
from guard.runs.markers import inherit_self_resuming
from guard.runs.records import LIVE_STATES, Checkpoint, Manifest, Parent
from guard.runs.run import RunFolder
from guard.runs.settings import RawValue, Settings
from guard.runs.writer import amend_checkpoints
from guard.supervisor.job import Job
from guard.supervisor.recovery import read_with_all_saves
from guard.supervisor.session import Session
from guard.verify.compare import check_fields
from guard.verify.fields import FieldFilter
from guard.verify.file_history import FileHistory
from guard.verify.interrupt import AgentInterruption, Interruption, can_use_agent, last_resume_step
from guard.verify.sandbox import Relocation, Sandbox, open_sandbox
from guard.verify.sandbox_contents import (
    restore_code,
    restore_configs,
    restore_inputs,
    restore_the_rest,
)
from guard.verify.sandbox_data import SandboxData
from guard.verify.sides import side_of_run
from guard.verify.work_tree import WorkTree

if TYPE_CHECKING:
    from guard.supervisor.attempt import Outcome


class ReplayOptions(Struct, kw_only=True):
    """The command line of `guard replay`."""

    flags: Mapping[str, RawValue]
    secrets: Secrets
    fields: FieldFilter
    extra_inputs: list[Path]  # what the script needs, but the run did not record
    interrupt: bool
    in_place: bool


class PreparedReplay(Struct, kw_only=True):
    """A replay that is ready to run."""

    original: RunFolder
    plan: OutputPlan
    sandbox: Sandbox | None  # None without git: the replay then runs where the original did
    start: tuple[RunFolder, Checkpoint] | None  # what a branch or an evaluation started from
    last_step: int | None  # with --interrupt: the step of the original's last resume point
    uses_agent: bool  # with --interrupt: it resumes from a snapshot, and not from a resume point


@contextmanager
def prepare_replay(
    original: RunFolder, options: ReplayOptions, on_progress: OnProgress
) -> Iterator[PreparedReplay]:
    """Check and prepare everything. It raises GuardError early, since a replay may take days."""
    manifest = read_with_all_saves(original)
    _check_replayable(original, manifest, options.fields)
    if options.interrupt and manifest.attempts[-1].last_step is None:
        last_resume_step(original)  # the agent saw no step, so it needs a resume point
    start = _starting_checkpoint(original, manifest)
    flags = _replay_flags(manifest, options.flags)
    with ExitStack() as stack:
        if manifest.git:
            sandbox = stack.enter_context(open_sandbox(original.runs_dir))
            job = _job_in_sandbox(original, manifest, sandbox, flags, options, on_progress)
        else:
            sandbox, job = None, recorded_job(original, flags, options.secrets)
            job = stack.enter_context(saved_configs(original, job, options.secrets))
            job.warnings += [
                f"{original.id} was not run in a git repository, so its code was not recorded. "
                f"This runs what is in {job.cwd} now.",
                *_data_warnings(original, manifest, None, options.fields, on_progress),
            ]
            job = with_drift(original, job, on_progress)
        if manifest.added_arguments:
            job.warnings.append("the run was resumed with other arguments. This has its first.")
        last, uses_agent = None, can_use_agent(original, job)
        if options.interrupt and not uses_agent:
            last = last_resume_step(original)
            retry = line_for("replay", original).adding("--interrupt")
            with_resume_args(original, job, retry=retry)
        job = replace(
            job,
            parent=Parent(run_id=original.id, kind="replay"),
            checkpoint=starting_copy.path_of_copy(start[1]) if start else None,
        )
        if sandbox and Relocation(original, manifest, sandbox).writes_inside(job):
            plan = _sandbox_plan(original, job, options.in_place)
        else:
            plan = plan_output(original, job, in_place=options.in_place)
        yield PreparedReplay(
            original=original,
            plan=plan,
            sandbox=sandbox,
            start=start,
            last_step=last,
            uses_agent=uses_agent,
        )


def _replay_flags(manifest: Manifest, given: Mapping[str, RawValue]) -> dict[str, RawValue]:
    """The settings that win over the original's.

    Its name must go on meaning the original, a timeout would cut the replay short, and a remote
    would keep the replay for good.
    """
    flags = {"name": f"{manifest.name}-replay", "timeout": "none", "push": "none", **given}
    if "push" in given and (here := Settings(given, Path.cwd())).push:
        flags["push"] = here.remote_address(here.push)  # or it would lead into the sandbox
    return flags


def _sandbox_plan(original: RunFolder, job: Job, in_place: bool) -> OutputPlan:
    """The output plan of a job whose arguments point into the sandbox.

    The script may still join such an argument to an absolute path, so the original's checkpoints
    are protected all the same.
    """
    plan = OutputPlan(job=job, writes="the scratch checkout")
    with suppress(BusyError):  # the risk is too small to refuse the replay
        careful = plan_output(original, job, in_place=in_place)
        if careful.job is not job:
            return careful
        if risks := careful.at_risk:
            writes = f"{plan.writes}; in case it does not, {describe_backup(risks)}"
            return replace(careful, writes=writes)
    return plan


def _check_replayable(original: RunFolder, manifest: Manifest, fields: FieldFilter) -> None:
    if manifest.state in LIVE_STATES:
        raise GuardError(f"{original.id} is {manifest.state}; replay it once it has ended")
    if manifest.parent and manifest.parent.kind == "replay":
        raise GuardError(f"{original.id} is itself a replay; replay {manifest.parent.run_id}")
    side = side_of_run(original)
    check_fields(fields, [side])
    if not side.checkpoints and not side.metrics:
        raise GuardError(f"{original.id} has no checkpoint or metric to compare a replay with")


def _starting_checkpoint(
    original: RunFolder, manifest: Manifest
) -> tuple[RunFolder, Checkpoint] | None:
    """The checkpoint that a branch or an eval started from, and the run that still has it."""
    copy = starting_copy.starting_copy(original)
    if copy is None or manifest.parent is None:
        return None
    parent = RunFolder(original.runs_dir / manifest.parent.run_id)
    if not original.resolve(copy.path).exists() and parent.manifest_file.exists():
        for checkpoint in reversed(recorded_checkpoints(parent)):
            if checkpoint.sha256 == copy.sha256:
                return parent, checkpoint
    return original, copy


def _job_in_sandbox(
    original: RunFolder,
    manifest: Manifest,
    sandbox: Sandbox,
    flags: Mapping[str, RawValue],
    options: ReplayOptions,
    on_progress: OnProgress,
) -> Job:
    checkout = WorkTree(sandbox.path_of(root_of(manifest)), root_of(manifest))
    data = SandboxData(sandbox, FileHistory(original, manifest), checkout.tracked_now())
    warnings = [
        *restore_code(original, manifest, checkout, data, options.secrets),
        *restore_configs(original, manifest, data, options.secrets),
        *_data_warnings(original, manifest, data, options.fields, on_progress),
    ]
    for path in options.extra_inputs:
        data.bring_input(Path(os.path.abspath(path)))
    warnings += restore_the_rest(manifest, checkout, data)
    job = recorded_job(original, flags, options.secrets, cwd=sandbox.path_of(manifest.cwd))
    return Relocation(original, manifest, sandbox).relocate(
        replace(job, warnings=warnings + job.warnings)
    )


def _data_warnings(
    original: RunFolder,
    manifest: Manifest,
    data: SandboxData | None,
    fields: FieldFilter,
    on_progress: OnProgress,
) -> Iterator[str]:
    """Bring the data into the sandbox. Changed data is an error, unless it is ignored."""
    for entry, problem in restore_inputs(original, manifest, data, on_progress):
        if entry.sha256 and fields.counts(f"data.{os.path.basename(entry.path)}"):
            raise GuardError(f"{problem}.\nTo replay it even so, add --ignore data.")
        yield f"{problem}."


def run_replay(
    session: Session, replay: PreparedReplay, options: ReplayOptions
) -> tuple["Outcome", str | None]:
    """Run it. Returns the outcome and, with --interrupt, any reason why resuming went untested."""
    original, job, sandbox = replay.original, replay.plan.job, replay.sandbox
    steps = Steps(
        back_up=replay.plan.at_risk, secrets=options.secrets, restart=False, requeue=False
    )
    if replay.start:
        parent = original.read_manifest().parent
        to_output = bool(parent and parent.kind == "branch") and looks_in_output(job)
        steps = steps._replace(start_from=StartingPoint(*replay.start, to_output))
    with session.before_each_child(lambda run: _attach_to_run(replay, run)):
        if options.interrupt:
            interruption = (
                AgentInterruption(session, original)
                if replay.uses_agent
                else Interruption(session, replay.last_step)
            )
            steps = steps._replace(resume_if=interruption.should_resume)
            with closing(interruption), session.before_each_child(interruption.watch):
                outcome = run_job(session, job, steps)
            unproven = interruption.unproven(outcome)
        else:
            outcome, unproven = run_job(session, job, steps), None
    if sandbox and (outcome.manifest.state == "completed" or unproven):
        _collect_checkpoints(outcome.run, sandbox, job.cwd)
        sandbox.release()
    elif sandbox:
        if sandbox.left_out:
            names = first_few([shown(path) for path in sandbox.left_out])
            session.console.info(f"left out of the replay, as made by a run: {names}; see --input.")
        session.console.info(f"its checkout is kept, for guard resume: {shown(job.cwd)}")
    return outcome, unproven


def _attach_to_run(replay: PreparedReplay, run: RunFolder) -> None:
    """Once the replay has a run folder: keep the sandbox for it, and pass on --self-resuming."""
    if replay.sandbox:
        replay.sandbox.keep_for(run)
    inherit_self_resuming(replay.original.path, run.path)


def _collect_checkpoints(run: RunFolder, sandbox: Sandbox, cwd: Path) -> None:
    """Move the replay's checkpoints from the sandbox to its own output/."""
    versions = recorded_checkpoints(run)
    for checkpoint in versions:
        path = run.resolve(checkpoint.path)
        if checkpoint.present and sandbox.contains(path) and os.path.lexists(path):
            within = path.parent.relative_to(cwd) if path.parent.is_relative_to(cwd) else ""
            moved = run.recorded(restore.move(run, checkpoint, run.output_dir / within))
            earlier = [c for c in versions if c.path == checkpoint.path and not c.present]
            amend_checkpoints(run, [replace(c, path=moved) for c in (*earlier, checkpoint)])
