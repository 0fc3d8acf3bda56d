"""guard exec."""

import os
from pathlib import Path
from typing import Any

import click

from guard.cli.progress import progress_bar
from guard.cli.run_options import RunCommand, given_flags, starting
from guard.launch.run_job import run_job
from guard.runs.settings import Settings
from guard.supervisor.job import Job
from guard.supervisor.session import Session


@click.command("exec", cls=RunCommand, context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, metavar="SCRIPT_OR_COMMAND [ARGS]...")
@click.option(
    "--run-id",
    metavar="ID",
    help="The run's id. Given again, it resumes that run; on several nodes, it makes them one run.",
)
def execute(command: tuple[str, ...], run_id: str | None, **parameters: Any) -> None:
    """Run a script or a command under guard.

    Everything after the script is the script's. In its arguments, {output_dir}, {run_id} and
    {checkpoint} are replaced. Each option but --run-id is also a key of guard.toml; none turns a
    limit off.

    \b
    Examples:
      guard exec train.py --lr 3e-4
      guard exec --max-ram 12G torchrun --nproc-per-node 2 train.py
    """
    settings = Settings(given_flags(parameters), Path.cwd())
    job = Job(command=list(command), settings=settings, environment=dict(os.environ), run_id=run_id)
    with starting(), Session(quiet=settings.quiet, progress=progress_bar) as session:
        outcome = run_job(session, job)
    session.exit_as(outcome)
