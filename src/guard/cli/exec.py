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
    from guard.supervisor.attempt import Outcome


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
    in_slurm = "SLURM_JOB_ID" in os.environ
    if in_slurm:
        from guard.slurm.job import conclude, prepare

        job = prepare(job)
    with Session(quiet=settings.quiet, progress=progress_bar) as session:
        outcome = _run(session, job)
        if in_slurm:
            conclude(session, job, outcome)
    session.exit_as(outcome)


def _run(session: Session, job: Job) -> "Outcome":
    if job.run_id is None:
        return _start(session, job)

    from guard.cli.run_options import starting
    from guard.launch.run_job import run_named

    with starting():
        return run_named(session, job, _start)


def _start(session: Session, job: Job) -> "Outcome":
    if not job.settings.restart:
        return session.run(job)

    # Imported here, so that they do not delay a plain start.
    from guard.launch.from_record import Secrets
    from guard.launch.restart import restart_warnings, restarted

    outcome = session.run(replace(job, warnings=[*job.warnings, *restart_warnings(job)]))
    return restarted(session, job, outcome, Secrets())
