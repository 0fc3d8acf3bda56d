"""guard submit and guard queue."""

from pathlib import Path
from typing import Any

import click

from guard.cli.common import json_option, print_json, print_styled, runs_dir_option, say, warn
from guard.cli.run_options import OPTIONS_BEFORE_SCRIPT, RunCommand, command_argument, typed_job
from guard.core.errors import UsageError
from guard.core.text import plural
from guard.daemon.queue import Queue, QueueEntry, queued_jobs
from guard.daemon.queue_commands import (
    NotQueuedError,
    cancel_if_queued,
    cancel_jobs,
    list_jobs,
    move_job,
    release_job,
    set_priority,
)
from guard.daemon.status import read_status
from guard.daemon.submit import submit_job
from guard.runs.lookup import find_run
from guard.supervisor.job import Job
from guard.views.queue import queue_lines

_NO_DAEMON = (
    "no daemon is running, so no job will start.",
    "Start one with: guard service install, or guard daemon",
)
_PRIORITY = click.IntRange(-1_000_000, 1_000_000)

_job_argument = click.argument("reference", metavar="JOB")


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def queue(ctx: click.Context, as_json: bool) -> None:
    """List, reorder and cancel the submitted jobs.

    Alone, it lists those of every project, in order. JOB is an id, a unique prefix or a name.

    \b
    Examples:
      guard queue
      guard queue front baseline
    """
    if ctx.invoked_subcommand:
        return
    job_queue, daemon = Queue(), read_status()
    jobs = list_jobs(job_queue.entries(), daemon)
    if as_json:
        print_json(jobs)
    elif jobs:
        print_styled(queue_lines(jobs))
    else:
        say("the queue is empty.")
    for problem in job_queue.problems:
        warn(f"{problem}.")
    if any(job.state == "held" for job in jobs):
        say("a held job starts once that run is resumed and completes, or by: guard queue release")
    if daemon is None and any(job.state != "started" for job in jobs):
        say(*_NO_DAEMON)


@queue.command()
@click.argument("references", nargs=-1, metavar="[JOB]...")
@click.option("--all", "everything", is_flag=True, help="Every job that has not started.")
@runs_dir_option
def cancel(references: tuple[str, ...], everything: bool, runs_dir: Path) -> None:
    """Take jobs out of the queue."""
    if everything == bool(references):
        raise UsageError("name the jobs to cancel, or give --all")
    try:
        ids = [entry.run_id for entry in cancel_jobs(Queue(), references or None)]
    except NotQueuedError:
        run = find_run(runs_dir, references[0]) if len(references) == 1 else None
        if run is None or not cancel_if_queued(run):
            raise
        ids = [run.id]
    say(f"cancelled {ids[0] if len(ids) == 1 else plural(len(ids), 'job')}.")


@queue.command()
@_job_argument
def front(reference: str) -> None:
    """Put a job before the others of its priority."""
    _say_position(move_job(Queue(), reference, to_front=True))


@queue.command()
@_job_argument
def back(reference: str) -> None:
    """Put a job behind the others of its priority."""
    _say_position(move_job(Queue(), reference, to_front=False))


@queue.command(context_settings={"ignore_unknown_options": True})  # so that -1 is a priority
@_job_argument
@click.argument("value", type=_PRIORITY, metavar="P")
def priority(reference: str, value: int) -> None:
    """Change a job's priority. Higher goes first."""
    _say_position(set_priority(Queue(), reference, value))


@queue.command()
@_job_argument
def release(reference: str) -> None:
    """Let a job start without the runs that it was to come after."""
    _say_position(release_job(Queue(), reference))


def _say_position(entry: QueueEntry) -> None:
    ahead = sum(other.rank < entry.rank for other in queued_jobs())
    say(f"{entry.run_id} " + (f"has {plural(ahead, 'job')} ahead of it." if ahead else "is first."))


@click.command(cls=RunCommand, context_settings=OPTIONS_BEFORE_SCRIPT)
@click.option(
    "--gpus",
    type=click.IntRange(min=0),
    metavar="N",
    help="How many cards it gets to itself.  [default: 1, if there is any]",
)
@click.option(
    "--priority", type=_PRIORITY, default=0, metavar="P", help="Higher goes first.  [default: 0]"
)
@click.option("--after", multiple=True, metavar="RUN", help="Start only once RUN has completed.")
@click.option("--preemptible", is_flag=True, help="Let a job of higher priority park it.")
@click.option("--slurm", is_flag=True, help="Submit it to Slurm, and print the Slurm job's id.")
@click.option(
    "--sbatch-args", multiple=True, metavar="ARGS", help="With --slurm: '--time=8:00:00 -p gpu'."
)
@click.option("--run-id", metavar="ID", help="With --slurm: the run's id, or the run to carry on.")
@command_argument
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
    job = typed_job(command, parameters, run_id)
    if slurm:
        if priority or after or preemptible:
            raise UsageError(
                "--priority, --after and --preemptible are for guard's own queue; "
                "give Slurm its --nice, --dependency or --qos in --sbatch-args"
            )
        _submit_to_slurm(job, gpus, sbatch_args)
        return
    if sbatch_args or run_id is not None:
        raise UsageError("--sbatch-args and --run-id need --slurm")
    entry = submit_job(job, gpus=gpus, priority=priority, after=after, preemptible=preemptible)
    click.echo(entry.run_id)
    if read_status() is None:
        say(*_NO_DAEMON)


def _submit_to_slurm(job: Job, gpus: int | None, sbatch_args: tuple[str, ...]) -> None:
    from guard.launch.resume_args import unresumable_warnings
    from guard.slurm.submit import submit_to_slurm

    submitted = submit_to_slurm(job, gpus=gpus, sbatch_args=sbatch_args)
    if submitted.job_id:
        click.echo(submitted.job_id)
    for remark in submitted.remarks:
        say(remark)
    if submitted.job_id:
        for warning in unresumable_warnings(job, "guard", "requeue the job"):
            warn(warning)
