"""guard submit."""

import shlex
import signal
import sys
from typing import Any

import click

from guard.cli.common import print_lines, say, warn
from guard.cli.queue import PRIORITY, say_if_no_daemon
from guard.cli.run_options import OPTIONS_BEFORE_SCRIPT, RunCommand, command_argument, typed_job
from guard.core.errors import UsageError
from guard.core.text import plural
from guard.daemon.queue import Queue
from guard.daemon.submit import NewJob, QueueOptions, checked_facts, submit_jobs
from guard.runs.command_line import line_in
from guard.supervisor.job import Job


@click.command(cls=RunCommand, context_settings=OPTIONS_BEFORE_SCRIPT)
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
@click.option("--share-gpu", is_flag=True, help="Share a card while the jobs' --max-vram fit.")
@click.option("--pin-code", is_flag=True, help="Run the code and configs as they are now.")
@click.option("--sweep", metavar="NAME", help="Make it part of this sweep, whose code is pinned.")
@click.option(
    "--grid",
    "grids",
    multiple=True,
    metavar="KEY=A,B",
    help="A run for each value. It replaces {KEY}, or is added as --KEY VALUE.",
)
@click.option("--in-place", is_flag=True, help="Let a sweep's runs save over each other.")
@click.option("--dry-run", is_flag=True, help="Only list the commands.")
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
    share_gpu: bool,
    pin_code: bool,
    sweep: str | None,
    grids: tuple[str, ...],
    in_place: bool,
    dry_run: bool,
    slurm: bool,
    sbatch_args: tuple[str, ...],
    run_id: str | None,
    **parameters: Any,
) -> None:
    """Queue a job or a sweep, and print each run's id.

    It keeps this directory and environment. It starts when its cards are free and cool, and its
    --max-ram is free.

    \b
    Examples:
      guard submit --gpus 2 --max-ram 40G torchrun --nproc-per-node 2 train.py
      guard submit --sweep lrs --grid lr=1e-3,3e-4 train.py --out {output_dir}
      guard submit --after "$(guard submit prepare.py)" train.py
      guard submit --slurm --gpus 1 --sbatch-args '--time=8:00:00' train.py
    """
    job = typed_job(command, parameters, run_id)
    is_pinned = pin_code or sweep is not None
    options = QueueOptions(gpus, priority, after, preemptible, share_gpu, is_pinned, sweep)
    if (grids or in_place) and sweep is None:
        raise UsageError("--grid and --in-place need --sweep NAME")
    if slurm:
        if options != QueueOptions(gpus) or dry_run:
            raise UsageError(
                "with --slurm, no option of guard's own queue applies but --gpus; "
                "give Slurm its --nice, --dependency or --qos in --sbatch-args"
            )
        _submit_to_slurm(job, gpus, sbatch_args)
        return
    if sbatch_args or run_id is not None:
        raise UsageError("--sbatch-args and --run-id need --slurm")
    for number in (signal.SIGHUP, signal.SIGTERM):  # so that what was queued so far is withdrawn
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    new, ids = [NewJob(job, {})], list[str]()
    with Queue().locked("submit"):  # so that two submissions to a new sweep share its code
        if sweep is not None:
            from guard.daemon.sweeps import plan_sweep

            new, ids = plan_sweep(job, sweep, grids, in_place=in_place, warn=warn)
        if dry_run:
            print_lines(shlex.join(one.command) for one in checked_facts([j for j, _ in new]))
            return
        ids += [entry.run_id for entry in submit_jobs(new, options)] if new else []
    print_lines(ids)
    if len(new) > 1:
        line = line_in(job.settings.runs_dir, "ls", "--sweep", str(sweep))
        say(f"queued {plural(len(new), 'run')}, with their code pinned. See: {line}")
    say_if_no_daemon()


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
