"""`guard branch` and `guard eval`: new runs that start from another run's checkpoint."""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from guard.command.edit import with_arguments, with_options
from guard.core import jsonio
from guard.core.atomic import write_atomic
from guard.core.errors import GuardError
from guard.launch import starting_copy
from guard.launch.command_lines import retry_line
from guard.launch.drift import with_drift
from guard.launch.from_record import Secrets, recorded_job, saved_configs, with_added_arguments
from guard.launch.moved_project import check_for_former_paths
from guard.launch.overwrite_check import OutputPlan, plan_output
from guard.launch.restore import scratch_folder
from guard.launch.resume_args import (
    asks_guard,
    looks_in_output,
    with_resume_args,
)
from guard.launch.run_job import Steps, run_job
from guard.launch.starting_copy import StartingPoint
from guard.provenance.redaction import redact_command
from guard.provenance.secret_names import MARKER
from guard.runs.checkpoints import describe
from guard.runs.command_line import line_for
from guard.runs.markers import inherit_self_resuming
from guard.runs.pick import Pick
from guard.runs.records import Checkpoint, Manifest, Parent
from guard.runs.run import RunFolder
from guard.runs.settings import RawValue, Settings
from guard.supervisor.job import Job, mentions
from guard.supervisor.session import Session

if TYPE_CHECKING:
    from guard.supervisor.attempt import Outcome

_CONFIG = r"(?<!\$)\{config\}"
_MACHINE_LIMITS = r"gpu-.*|max-(ram|vram|system-ram)|min-disk|no-cgroup"


class BranchPoint(Struct):
    """The run and checkpoint that a branch or an evaluation starts from."""

    run: RunFolder
    checkpoint: Checkpoint

    @property
    def pick(self) -> Pick:
        if self.checkpoint == self.run.read_manifest().snapshot:
            return "snapshot"
        return "last" if self.checkpoint.step is None else self.checkpoint.step

    def start(self, job: Job, kind: str) -> Job:
        """`job`, as a child of this kind that starts from a copy of the checkpoint."""
        step, sha256 = self.checkpoint.step, self.checkpoint.sha256
        parent = Parent(run_id=self.run.id, kind=kind, step=step, checkpoint_sha256=sha256)
        return replace(job, parent=parent, checkpoint=starting_copy.path_of_copy(self.checkpoint))


@contextmanager
def branch_plan(
    origin: BranchPoint,
    arguments: list[str],
    flags: Mapping[str, RawValue],
    secrets: Secrets,
    *,
    in_place: bool,
) -> Iterator[OutputPlan]:
    """Plan a branch: the parent's command and settings, with `arguments` and `flags` added."""
    run, manifest = origin.run, origin.run.read_manifest()
    flags = {"name": f"{manifest.name}-branch", **flags}  # or the parent's name would mean this run
    job = recorded_job(run, flags, secrets, without=["config", "exact"])
    if added := manifest.added_arguments:  # `arguments` may give one of their secrets again
        job = with_added_arguments(job, [*added, arguments])
    with saved_configs(run, job, secrets, as_now=flags.get("config", ())) as job:
        if not mentions(arguments, "checkpoint"):
            _refuse_if_of_a_loop(origin)
            retry = retry_line("branch", run, job, origin.pick)
            tail = ["--", *redact_command(["", *arguments])[0][1:]] if arguments else []
            job = with_resume_args(run, job, retry=retry._replace(tail=tail))
        command = job.command if added else with_arguments(job.command, job.cwd, arguments)
        job = origin.start(replace(job, command=command), "branch")
        yield plan_output(run, job, in_place=in_place)


def _refuse_if_of_a_loop(origin: BranchPoint) -> None:
    """A plain loop's snapshot is in guard's format, which the script's own resume cannot load."""
    if origin.pick == "snapshot" and origin.run.read_manifest().framework is None:
        raise GuardError(
            "a branch can start from a plain loop's snapshot only if an argument after -- has "
            "{checkpoint}, for the script to take its weights. To change the run's own arguments "
            f"instead: {line_for('resume', origin.run)} -- ARGS"
        )


def run_branch(
    session: Session, origin: BranchPoint, plan: OutputPlan, secrets: Secrets
) -> "Outcome":
    """Start the branch, with its restarts. Raises GuardError if it cannot start."""
    run, checkpoint, job = origin.run, origin.checkpoint, plan.job
    if plan.at_risk:
        check_for_former_paths(session, run, job)
    with session.progress() as on_progress:
        job = with_drift(run, job, on_progress)
    announcement = f"branching from {describe(run, checkpoint)} of {run.id}."
    start = StartingPoint(run, checkpoint, looks_in_output(job), announcement)
    with session.before_each_child(lambda branch: inherit_self_resuming(run.path, branch.path)):
        return run_job(session, job, Steps(start_from=start, back_up=plan.at_risk, secrets=secrets))


@contextmanager
def eval_plan(
    origin: BranchPoint, command: list[str], flags: Mapping[str, RawValue], *, in_place: bool
) -> Iterator[OutputPlan]:
    """Plan an evaluation: `command`, run here with the parent's interpreter and resource limits.

    The parent's config is in a JSON file, whose path is in GUARD_CONFIG and replaces {config}.
    """
    run, manifest = origin.run, origin.run.read_manifest()
    with scratch_folder(run) as folder:
        config = folder / "config.json"
        data = jsonio.encode(_without_secrets(manifest.config), pretty=True)
        write_atomic(config, data, sync=False, mode=manifest.file_mode)
        options = _inherited_options(manifest) | dict(flags) | {"runs-dir": str(run.runs_dir)}
        options["config"] = [str(config), *flags.get("config", ())]
        job = Job(
            command=[re.sub(_CONFIG, lambda _: str(config), word) for word in command],
            settings=Settings(options, Path.cwd()),
            environment={**os.environ, "GUARD_CONFIG": str(config)},
        )
        # A settings file's --resume-args and --output-args are meant for the training script.
        resume_args = job.settings.resume_args if "resume-args" in flags else []
        output_args = job.settings.output_args if "output-args" in flags else []
        job = origin.start(
            replace(job, command=with_options(job.command, job.cwd, resume_args or [])), "eval"
        )
        if not (mentions(job.command, "checkpoint") or asks_guard(job)):
            job.warnings = [
                f"nothing shows that {shlex.quote(job.name)} learns its checkpoint. Put "
                "{checkpoint} in its arguments, unless it reads GUARD_CHECKPOINT."
            ]
        yield plan_output(run, job, in_place=in_place, output_args=output_args)


def run_eval(session: Session, origin: BranchPoint, plan: OutputPlan) -> "Outcome":
    """Run the evaluation, and then delete its copy of the checkpoint."""
    run, checkpoint = origin.run, origin.checkpoint
    announcement = f"evaluating {describe(run, checkpoint)} of {run.id}."
    start = StartingPoint(run, checkpoint, announcement=announcement)
    steps = Steps(start_from=start, back_up=plan.at_risk, restart=False, requeue=False)
    outcome = run_job(session, plan.job, steps)
    shutil.rmtree(outcome.run.path / starting_copy.FOLDER, ignore_errors=True)
    return outcome


def _inherited_options(manifest: Manifest) -> dict[str, RawValue]:
    options = {n: v for n, v in manifest.options.items() if re.fullmatch(_MACHINE_LIMITS, n)}
    python = manifest.env.python
    return options | ({"python": python} if python and os.access(python, os.X_OK) else {})


def _without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return None if isinstance(value, str) and MARKER in value else value
