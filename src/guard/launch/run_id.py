"""What --run-id means: a new run under that id, a resume of that run, or a node of it."""

import os
import shlex
from typing import TYPE_CHECKING

from msgspec.structs import replace

from guard.command.nodes import NodeLayout, node_layout
from guard.core.errors import GuardError, UsageError
from guard.provenance.redaction import redact_command
from guard.runs.lookup import is_run
from guard.runs.records import LIVE_STATES, Manifest
from guard.runs.run import IdTakenError, RunFolder, checked_id
from guard.supervisor.job import Job, NodeInfo

if TYPE_CHECKING:
    from guard.launch.resume import Resume

_MAX_NODES = 256


def find_run_and_layout(job: Job) -> tuple[RunFolder, NodeLayout]:
    """The folder that the job's id names, and the nodes of its launcher. Raises UsageError."""
    run = RunFolder(job.settings.runs_dir / checked_id(job.run_id or ""))
    layout = node_layout(job.command, job.environment)
    if layout.nodes > _MAX_NODES:
        raise UsageError(f"a run can have up to {_MAX_NODES} nodes, not {layout.nodes}")
    if layout.has_other_guards and (layout.number or 0) >= layout.nodes:
        raise UsageError(f"there is no node {layout.number} of {layout.nodes}: the first is node 0")
    return run, layout


def as_node_0(run: RunFolder, job: Job, layout: NodeLayout) -> tuple[Job, "Resume | None"]:
    """The job for a run's only node or its first, and how to resume the run if it exists.

    Raises GuardError if it exists and cannot be resumed.
    """
    if layout.has_other_guards:
        node_info = NodeInfo(0, layout.nodes, layout.fewest_nodes, layout.world_size)
        job = replace(job, node_info=node_info)
    if not is_run(run.path):
        if job.settings.push and not job.is_id_from_slurm:
            from guard.launch.fetch import refuse_if_on_remote

            refuse_if_on_remote(job.settings, run)
        return job, None

    # Imported here, so that they do not delay a new run.
    from guard.launch.resume import Resume, refuse_unless_resumable_by_id
    from guard.supervisor.recovery import read_with_all_saves

    manifest = read_with_all_saves(run)
    _refuse_if_live(run, manifest)
    refuse_unless_resumable_by_id(run, job)
    if os.path.realpath(manifest.cwd) != os.path.realpath(job.cwd):
        raise GuardError(f"{run.id} ran in {manifest.cwd}; resume it from there")
    warnings = list(job.warnings)
    if redact_command(job.command)[0] != manifest.command:
        warnings.append(f"the command has changed. It was: {shlex.join(manifest.command)}")
    resume = Resume(run=run, configs_as_now=job.settings.absolute(job.settings.config))
    return replace(job, run=run, warnings=warnings), resume


def another_is_node_0(run: RunFolder, layout: NodeLayout, error: GuardError) -> bool:
    """Whether `error` means only that another node came first. Unnumbered nodes race for node 0."""
    if not layout.has_other_guards or layout.number == 0:
        return False

    from guard.launch.lock import has_lock_file

    return isinstance(error, IdTakenError) or has_lock_file(run) or os.path.exists(run.lock_file)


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
