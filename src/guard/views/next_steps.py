"""The commands that would carry on an ended run, for `guard show`."""

import os
import shlex
from pathlib import Path

from guard.core.errors import GuardError
from guard.launch.backup import has_pending_backup
from guard.launch.lock import lock_holder
from guard.launch.resume import command_on_node_0
from guard.launch.resume_args import likely_arguments, resume_arguments
from guard.launch.resume_point import resume_points
from guard.runs.options import OPTIONS
from guard.runs.records import Manifest
from guard.runs.run import RunFolder
from guard.runs.settings import Settings
from guard.supervisor.job import Job


def next_commands(run: RunFolder, manifest: Manifest, name: str) -> list[str]:
    """`name` is how the user would type the run. Nothing is offered that guard would refuse."""
    if claim := lock_holder(run):
        return [f"guard stop {name}"] if claim.purpose == "resume" else []
    commands = [f"guard branch --put-back {name}"] * has_pending_backup(run)
    if not _is_unfinished(manifest):
        return commands
    if manifest.nodes:
        return [*commands, f"{command_on_node_0(manifest)}  # and its like on each other node"]
    try:
        options = {key: value for key, value in manifest.options.items() if key in OPTIONS}
        settings = Settings(options, Path(manifest.cwd))
        points = resume_points(run)
    except GuardError:
        return commands
    job = Job(command=manifest.command, settings=settings, environment={})
    if resume_arguments(job, run) is not None:
        return [*commands, f"guard resume {name}"]
    guess = f"guard resume {name} --resume-args {shlex.quote(likely_arguments(job))}"
    return [*commands, guess] if points else commands


def _is_unfinished(manifest: Manifest) -> bool:
    """A diverged run would only diverge again."""
    can_run = manifest.attempts and manifest.attempts[-1].command and os.path.isdir(manifest.cwd)
    is_training = manifest.parent is None or manifest.parent.kind != "eval"
    diverged = manifest.reason is not None and manifest.reason.kind == "diverged"
    return bool(can_run) and is_training and manifest.state != "completed" and not diverged
