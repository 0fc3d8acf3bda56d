"""guard exec."""

from typing import Any

import click

from guard.cli.run_options import (
    OPTIONS_BEFORE_SCRIPT,
    RunCommand,
    as_start_errors,
    command_argument,
    detach_option,
    new_session,
    typed_job,
)
from guard.launch.run_job import run_job


@click.command("exec", cls=RunCommand, context_settings=OPTIONS_BEFORE_SCRIPT)
@command_argument
@click.option(
    "--run-id",
    metavar="ID",
    help="The run's id. Given again, it resumes that run; on several nodes, it makes them one run.",
)
@detach_option
def execute(command: tuple[str, ...], run_id: str | None, detach: bool, **parameters: Any) -> None:
    """Run a script or a command under guard.

    Everything after the script is the script's. In its arguments, {output_dir}, {run_id} and
    {checkpoint} are replaced. Each option but --run-id and --detach is also a key of guard.toml;
    none turns a limit off.

    \b
    Examples:
      guard exec train.py --lr 3e-4
      guard exec --max-ram 12G torchrun --nproc-per-node 2 train.py
    """
    job = typed_job(command, parameters, run_id)
    with as_start_errors(), new_session(quiet=job.settings.quiet, detach=detach) as session:
        outcome = run_job(session, job)
    session.exit_as(outcome)
