"""guard submit."""

import os
from pathlib import Path
from typing import Any

import click

from guard.cli.common import say
from guard.cli.queue import NO_DAEMON, PRIORITY
from guard.cli.run_options import RunCommand, given_flags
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
@click.argument("command", nargs=-1, required=True, metavar="SCRIPT_OR_COMMAND [ARGS]...")
def submit(
    command: tuple[str, ...],
    gpus: int | None,
    priority: int,
    after: tuple[str, ...],
    preemptible: bool,
    **parameters: Any,
) -> None:
    """Queue a job, with this directory and environment, and print its run's id.

    It starts when its cards are free and cool, and its --max-ram is free.

    \b
    Examples:
      guard submit --gpus 2 --max-ram 40G torchrun --nproc-per-node 2 train.py
      guard submit --after "$(guard submit prepare.py)" train.py
    """
    settings = Settings(given_flags(parameters), Path.cwd())
    job = Job(command=list(command), settings=settings, environment=dict(os.environ))
    entry = submitting.submit(
        job, gpus=gpus, priority=priority, after=after, preemptible=preemptible
    )
    click.echo(entry.run_id)
    if read_status() is None:
        say(*NO_DAEMON)
