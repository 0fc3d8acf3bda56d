"""guard submit."""

import os
from pathlib import Path
from typing import Any

import click

from guard.cli.common import say
from guard.cli.queue import NO_DAEMON, PRIORITY
from guard.cli.run_options import RunCommand, given_flags
from guard.core.errors import UsageError
from guard.runs.settings import Settings
from guard.service import submitting
from guard.service.machine import read_status
from guard.supervisor.job import Job


@click.command(cls=RunCommand, context_settings={"allow_interspersed_args": False})
@click.option(
    "--gpus",
    type=click.IntRange(min=0),
    metavar="N",
    help="How many cards it gets to itself.  [default: 1, if there is any]",
)
@click.option(
    "--priority", type=PRIORITY, default=0, metavar="P", help="Higher goes first.  [default: 0]"
)
@click.option("--after", multiple=True, metavar="RUN", help="Start only once RUN has completed.")
@click.option("--preemptible", is_flag=True, help="Let a job of higher priority park it.")
@click.option("--slurm", is_flag=True, help="Submit it to Slurm, and print the Slurm job's id.")
@click.option(
    "--sbatch-args", multiple=True, metavar="ARGS", help="With --slurm: '--time=8:00:00 -p gpu'."
)
@click.option("--run-id", metavar="ID", help="With --slurm: the run's id, or the run to carry on.")
@click.argument("command", nargs=-1, required=True, metavar="SCRIPT_OR_COMMAND [ARGS]...")
def submit(
    command: tuple[str, ...],
    gpus: int | None,
    priority: int,
    after: tuple[str, ...],
    preemptible: bool,
    slurm: bool,
    sbatch_args: tuple[str, ...],
    run_id: str | None,
    **parameters: Any,
) -> None:
    """Queue a job, and print its run's id.

    It keeps this directory and environment. It starts when its cards are free and cool, and its
    --max-ram is free.

    \b
    Examples:
      guard submit --gpus 2 --max-ram 40G torchrun --nproc-per-node 2 train.py
      guard submit --after "$(guard submit prepare.py)" train.py
      guard submit --slurm --gpus 1 --sbatch-args '--time=8:00:00' train.py
    """
    settings = Settings(given_flags(parameters), Path.cwd())
    job = Job(command=list(command), settings=settings, environment=dict(os.environ), run_id=run_id)
    if slurm:
        if priority or after or preemptible:
            raise UsageError(
                "--priority, --after and --preemptible are for guard's own queue; "
                "give Slurm its --nice, --dependency or --qos in --sbatch-args"
            )
        _to_slurm(job, gpus, sbatch_args)
        return
    if sbatch_args or run_id is not None:
        raise UsageError("--sbatch-args and --run-id need --slurm")
    entry = submitting.submit(
        job, gpus=gpus, priority=priority, after=after, preemptible=preemptible
    )
    click.echo(entry.run_id)
    if read_status() is None:
        say(*NO_DAEMON)


def _to_slurm(job: Job, gpus: int | None, sbatch_args: tuple[str, ...]) -> None:
    from guard.workflows.slurm import batch

    submitted = batch.submit(job, gpus=gpus, sbatch_args=sbatch_args)
    if submitted.job_id:
        click.echo(submitted.job_id)
    for remark in submitted.remarks:
        say(remark)
