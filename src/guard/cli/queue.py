"""guard queue."""

from pathlib import Path

import click

from guard.cli.common import (
    json_option,
    print_json,
    print_styled,
    runs_dir_option,
    say,
    sweep_option,
    warn,
)
from guard.core.errors import UsageError
from guard.core.text import plural
from guard.daemon.queue import Queue, QueueEntry, queued_jobs
from guard.daemon.queue_commands import (
    NotQueuedError,
    cancel_if_queued,
    cancel_jobs,
    cancel_runs,
    list_jobs,
    move_job,
    release_job,
    set_priority,
)
from guard.daemon.status import read_status
from guard.runs.lookup import find_run
from guard.runs.sweeps import sweep_runs
from guard.views.queue import queue_lines

PRIORITY = click.IntRange(-1_000_000, 1_000_000)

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
    if any(job.state != "started" for job in jobs):
        say_if_no_daemon()


def say_if_no_daemon() -> None:
    if read_status() is None:
        say(
            "no daemon is running, so no job will start.",
            "Start one with: guard service install, or guard daemon",
        )


@queue.command()
@click.argument("references", nargs=-1, metavar="[JOB]...")
@click.option("--all", "everything", is_flag=True, help="Every job that has not started.")
@sweep_option
@runs_dir_option
def cancel(
    references: tuple[str, ...], everything: bool, sweep: str | None, runs_dir: Path
) -> None:
    """Take jobs out of the queue."""
    if [bool(references), everything, sweep is not None].count(True) != 1:
        raise UsageError("name the jobs to cancel, or give --sweep or --all")
    if sweep is not None:
        say(f"cancelled {plural(len(cancel_runs(Queue(), sweep_runs(runs_dir, sweep))), 'job')}.")
        return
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
@click.argument("value", type=PRIORITY, metavar="P")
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
