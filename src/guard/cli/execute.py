"""guard exec."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from guard.cli.progress import progress_bar
from guard.cli.run_options import RunCommand, given_flags
from guard.runs.settings import Settings
from guard.supervisor.job import Job
from guard.supervisor.session import Session

if TYPE_CHECKING:
    from guard.supervisor.supervise import Outcome


@click.command("exec", cls=RunCommand, context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="SCRIPT_OR_COMMAND [ARGS]...")
def execute(command: tuple[str, ...], **parameters: Any) -> None:
    """Run a script or a command under guard.

    Everything after the script is the script's. In its arguments, {output_dir}, {run_id} and
    {checkpoint} are replaced. Each option is also a key of guard.toml; none turns a limit off.

    \b
    Examples:
      guard exec train.py --lr 3e-4
      guard exec --max-ram 12G torchrun --nproc-per-node 2 train.py
    """
    settings = Settings(given_flags(parameters), Path.cwd())
    job = Job(command=list(command), settings=settings, environment=dict(os.environ))
    with Session(quiet=settings["quiet"], progress=progress_bar) as session:
        outcome = _with_restarts(session, job) if settings["restart"] else session.run(job)
    session.exit_as(outcome)


def _with_restarts(session: Session, job: Job) -> "Outcome":
    # Imported here, so that they do not delay a plain start.
    from guard.workflows.restarting import restart_warnings, restarted
    from guard.workflows.supplying import Secrets

    outcome = session.run(replace(job, warnings=restart_warnings(job)))
    return restarted(session, job, outcome, Secrets())
