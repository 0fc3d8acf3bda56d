"""Which command carries an ended run on, for the closing message and for `guard show`.

The answer comes from the checks that the command itself makes, so guard would not refuse it.
"""

import os
from pathlib import Path
from typing import NamedTuple

from guard.core.errors import GuardError
from guard.launch.command_lines import exec_line
from guard.launch.from_record import missing_secrets, recorded_python
from guard.launch.resume import check_attached, check_checkpoints
from guard.launch.resume_args import resume_arguments, with_likely_arguments
from guard.launch.resume_point import NoResumePointError, resume_points
from guard.launch.resume_snapshot import can_pass_checkpoint, snapshot_to_resume
from guard.remotes.relocate import ran_elsewhere
from guard.runs.command_line import CommandLine, line_for
from guard.runs.options import OPTIONS
from guard.runs.pick import Pick
from guard.runs.records import Manifest
from guard.runs.run import RunFolder
from guard.runs.settings import Settings
from guard.supervisor.job import Job


class Advice(NamedTuple):
    introduction: str
    command: CommandLine
    has_checkpoint: bool  # or else the command starts the run from its beginning


def how_to_carry_on(run: RunFolder, manifest: Manifest) -> Advice | None:
    """None if it has completed, is no training run, or cannot be carried on."""
    can_run = manifest.attempts and manifest.attempts[-1].command and os.path.isdir(manifest.cwd)
    if not can_run or manifest.is_evaluation or manifest.state == "completed":
        return None
    try:
        return _advice(run, manifest)
    except (GuardError, OSError):
        return None


def _advice(run: RunFolder, manifest: Manifest) -> Advice | None:
    options = {name: raw for name, raw in manifest.options.items() if name in OPTIONS}
    settings = Settings(options, Path(manifest.cwd))
    job = Job(command=manifest.command, settings=settings, environment={})
    check_attached(run, manifest, job)
    if manifest.command[0].lower().endswith(".py") and not ran_elsewhere(run, manifest):
        recorded_python(manifest)
    pick: Pick | None = None
    kind = manifest.reason.kind if manifest.reason else None
    has_snapshot = kind not in ("refused", "diverged") and bool(snapshot_to_resume(run, job))
    try:
        has_checkpoint = has_snapshot or bool(resume_points(run))
    except NoResumePointError:
        has_checkpoint, pick = True, "last"
    if kind == "refused":
        pick = "last"
    if kind == "started_over":  # as it would again
        return None
    if kind == "diverged":  # a branch is told by arguments alone
        is_told = resume_arguments(job, run) is not None
    else:
        is_told = has_snapshot or can_pass_checkpoint(run, job)
    if not has_checkpoint and (not is_told or kind == "diverged"):
        return None
    if is_told and not has_snapshot:
        check_checkpoints(run, job, pick)

    if kind == "diverged":  # a resume would only diverge again
        introduction, line = "Go back to it, with other arguments", line_for("branch", run)
    elif manifest.nodes and pick is None:
        introduction = "Carry on with this on node 0, and its like on each other node"
        line = exec_line(manifest.command, manifest.options, run.id)
    elif manifest.nodes:
        return None
    else:
        introduction = "To resume from it even so" if pick else "Carry on with"
        line = line_for("resume", run, pick)
    if not is_told:
        introduction = "Say how the script takes its checkpoint, as in"
        line = with_likely_arguments(line, job)
    for key in () if manifest.nodes else missing_secrets(manifest):
        line = line.adding("--secret", f"{key}=VALUE")
    return Advice(introduction, line, has_checkpoint)
