"""guard exec --run-id: a new run under that id, or the next attempt at the run that has it."""

import os
import re
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from guard.command.launchers import NodeLayout, node_layout
from guard.core.errors import GuardError, UsageError
from guard.provenance.redaction import redact_command
from guard.runs.lookup import is_run
from guard.runs.records import LIVE_STATES, Manifest
from guard.runs.run import IdTakenError, RunFolder
from guard.supervisor.job import Job, NodeInfo
from guard.supervisor.session import Session

if TYPE_CHECKING:
    from guard.supervisor.attempt import Outcome

Start = Callable[[Session, Job], "Outcome"]

_LONGEST_ID = 100
_MAX_NODES = 256


def run_named(session: Session, job: Job, start: Start) -> "Outcome":
    """`start` runs a job that is new. Raises GuardError."""
    run = RunFolder(job.settings.runs_dir / checked_id(job.run_id or ""))
    layout = _checked_layout(job)
    if not layout.has_other_guards:
        return _lead(session, run, job, start)
    if not layout.number:
        try:
            node_info = NodeInfo(0, layout.nodes, layout.fewest_nodes, layout.world_size)
            return _lead(session, run, replace(job, node_info=node_info), start)
        except GuardError as error:
            # Without numbers, the first to come is node 0.
            if layout.number == 0 or not (isinstance(error, IdTakenError) or _is_led(run)):
                raise

    from guard.launch.join import join

    return join(session, run, job, layout)


def _checked_layout(job: Job) -> NodeLayout:
    layout = node_layout(job.command, job.environment)
    if layout.nodes > _MAX_NODES:
        raise UsageError(f"a run can have up to {_MAX_NODES} nodes, not {layout.nodes}")
    if layout.has_other_guards and (layout.number or 0) >= layout.nodes:
        raise UsageError(f"there is no node {layout.number} of {layout.nodes}: the first is node 0")
    return layout


def _is_led(run: RunFolder) -> bool:
    from guard.launch.lock import has_lock_file

    return has_lock_file(run) or os.path.exists(run.lock_file)


def checked_id(run_id: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]*", run_id) or len(run_id) > _LONGEST_ID:
        raise UsageError(
            f"--run-id: {run_id[: _LONGEST_ID + 1]!r} is not an id. It takes up to {_LONGEST_ID} "
            "letters, digits, dots, dashes and underscores, and starts with a letter or a digit"
        )
    if run_id == "latest":
        raise UsageError("--run-id: 'latest' is the link to the newest run; choose another id")
    return run_id


def _lead(session: Session, run: RunFolder, job: Job, start: Start) -> "Outcome":
    if not is_run(run.path):
        if job.settings.push:
            from guard.launch.fetch import refuse_if_on_remote

            refuse_if_on_remote(job.settings, run)
        return start(session, job)

    # Imported here, so that they do not delay a new run.
    from guard.launch.from_record import Secrets
    from guard.launch.resume import refuse_unless_resumable, resume_run
    from guard.supervisor.recovery import read_or_recover

    manifest = read_or_recover(run)
    _refuse_if_live(run, manifest)
    refuse_unless_resumable(run, job, retry=f"guard exec --run-id {run.id}")
    if os.path.realpath(manifest.cwd) != os.path.realpath(job.cwd):
        raise GuardError(f"{run.id} ran in {manifest.cwd}; resume it from there")
    warnings = list(job.warnings)
    if redact_command(job.command)[0] != manifest.command:
        warnings.append(f"the command has changed. It was: {shlex.join(manifest.command)}")
    job = replace(job, run=run, warnings=warnings)
    as_now = job.settings.absolute(job.settings.config)
    return resume_run(session, run, job, Secrets(), pick=None, as_now=as_now, in_place=False)


def _refuse_if_live(run: RunFolder, manifest: Manifest) -> None:
    if manifest.state in LIVE_STATES:
        supervisor = manifest.attempts[-1].supervisor if manifest.attempts else None
        where = f", on {supervisor.host}" if supervisor else ""
        hint = (
            "Its node 0 is taken: give each node a number of its own."
            if manifest.nodes
            else "If it is meant to have several nodes, set NNODES and NODE_RANK on each."
        )
        raise GuardError(f"{run.id} is live already{where}. {hint}")
