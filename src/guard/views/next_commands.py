"""The commands that a user is likely to want next for a run. Each can be run as it stands."""

import shlex
from pathlib import Path

from guard.core.paths import shown
from guard.launch.advice import how_to_carry_on
from guard.launch.backup import has_pending_backup
from guard.launch.lock import lock_holder
from guard.runs.records import Manifest
from guard.runs.run import RunFolder, attached_pid
from guard.runs.settings import Settings
from guard.views.run_view import RunView


def next_commands(view: RunView) -> list[str]:
    commands = _commands_for_state(view)
    if not (view.manifest.attempts and (attempt := view.manifest.attempts[-1]).attached):
        return commands
    again = [f"guard attach {pid}"] if not view.live and (pid := attached_pid(attempt)) else []
    return again + [command for command in commands if not command.startswith("guard logs")]


def _commands_for_state(view: RunView) -> list[str]:
    here = view.run.runs_dir == Settings({}, Path.cwd()).runs_dir
    run = shlex.quote(view.run.id if here else shown(view.run.path))
    status = view.status
    if view.stale:
        return [f"guard logs {run}"]
    if view.live:
        by_hand = status.state == "paused" and status.reason and status.reason.kind == "user"
        if by_hand and not view.other_host:
            return [f"guard resume {run}"]
        return [f"guard status --follow {run}", f"guard logs -f {run}"]
    verify = (
        [f"guard verify {run}"] if view.manifest.artifact_hashes or view.manifest.snapshot else []
    )
    node = f" --node {status.reason.node}" if status.reason and status.reason.node else ""
    logs = [] if verify and status.state == "completed" else [f"guard logs {run}{node}"]
    return [*_resume_commands(view.run, view.manifest, run), *logs, *verify]


def _resume_commands(run: RunFolder, manifest: Manifest, name: str) -> list[str]:
    """The commands that would resume the run, typed as `name`. None that guard would refuse."""
    if holder := lock_holder(run):
        return [f"guard stop {name}"] if holder.purpose == "resume" else []
    commands = [f"guard branch --put-back {name}"] if has_pending_backup(run) else []
    if advice := how_to_carry_on(run, manifest):
        note = "  # and its like on each other node" if "exec" in advice.command.head else ""
        commands.append(f"{advice.command}{note}")
    return commands
