"""guard attach."""

from pathlib import Path
from typing import Any

import click

from guard.cli.run_options import (
    RunCommand,
    as_start_errors,
    detach_option,
    given_flags,
    new_session,
)
from guard.launch.attach import job_to_attach
from guard.launch.run_job import run_job
from guard.runs.settings import Settings

# These need a child of guard's own, or its output, or apply only to a later attempt.
_WITHOUT = (
    *("python", "wait", "no-cgroup", "no-gpu-hold", "max-log"),
    *("no-agent", "snapshot-every", "exact", "restart", "remote"),
)


@click.command(cls=RunCommand, without=_WITHOUT)
@click.argument("pid", type=int)
@detach_option
def attach(pid: int, detach: bool, **parameters: Any) -> None:
    """Put a process of yours that is already going under guard.

    It gets limits, checkpoints and a record, but guard has neither its output nor its exit status,
    and takes no snapshots. Ctrl-C makes guard leave, and the process goes on; guard stop ends it.

    \b
    Example:
      guard attach --max-ram 12G 4242
    """
    with as_start_errors():
        job = job_to_attach(pid, given_flags(parameters))
        with new_session(quiet=job.settings.quiet, detach=detach) as session:
            if (runs_dir := job.settings.runs_dir) != Settings({}, Path.cwd()).runs_dir:
                session.console.info(f"to find the run from here, give --runs-dir {runs_dir}")
            result = run_job(session, job).result
            if result.reason and result.reason.kind == "left":
                session.raise_if_asked_to_end()
    session.exit_with(result.exit_code or 0)
