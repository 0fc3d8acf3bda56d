"""guard pause, resume, stop and snapshot."""

from pathlib import Path
from typing import Any

import click

from guard.cli.common import run_argument, runs_dir_option, say, sweep_option, warn
from guard.cli.run_options import (
    RunCommand,
    as_start_errors,
    detach_option,
    fetch,
    given_flags,
    in_place_option,
    open_session,
    runs_dir_of,
    secret_option,
)
from guard.core.errors import GuardError, UsageError
from guard.daemon.queue_commands import cancel_if_queued
from guard.manage.control import (
    cancel_restart,
    run_to_control,
    send_request,
    stop_runs,
    wait_until_ended,
)
from guard.runs.command_line import line_for, line_in
from guard.runs.records import LIVE_STATES
from guard.runs.run import RunFolder
from guard.runs.settings import RawValue
from guard.runs.sweeps import selected_runs, sweep_runs
from guard.supervisor.messages import Action
from guard.supervisor.recovery import read_with_all_saves


@click.command()
@run_argument
@click.option("--release-gpu", is_flag=True, help="Also move its VRAM to RAM, to empty the card.")
@runs_dir_option
def pause(reference: str | None, release_gpu: bool, runs_dir: Path) -> None:
    """Freeze every process of a run, until guard resume."""
    _request(run_to_control(runs_dir, reference), "release-gpu" if release_gpu else "pause")


class _ResumeCommand(RunCommand):
    """Only what follows `--` is the script's, since a run's name may look like `lr=0.1` too."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(context, args[:end])
        context.params["arguments"] = tuple(args[end + 1 :])
        return rest

    def collect_usage_pieces(self, context: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(context), "[-- ARGS...]"]


@click.command(cls=_ResumeCommand, without=("name", "input"))
@click.argument("reference", metavar="[RUN[@STEP]]", required=False)
@sweep_option
@click.option("--unpin", is_flag=True, help="Run the code as it is now, and not as it was pinned.")
@secret_option
@in_place_option
@detach_option
def resume(
    reference: str | None,
    arguments: tuple[str, ...],
    sweep: str | None,
    unpin: bool,
    secrets: tuple[str, ...],
    in_place: bool,
    detach: bool,
    **parameters: Any,
) -> None:
    """Carry on an ended run where it stopped, or wake a paused one.

    An ended run gets a new attempt, from its newest good snapshot or checkpoint, with its recorded
    command, directory, config and limits. Options given now win, and ARGS change the script's own
    from now on. --config FILE takes that file as it is now, where the run's saved copy would be
    used. With --sweep, each run that did not complete goes back in the queue.

    \b
    Examples:
      guard resume
      guard resume baseline --max-ram 16G -- --batch-size 16
    """
    # Imported here, so that they do not delay a pause or a stop.
    from guard.launch.fetch import take_over_run
    from guard.launch.from_record import Secrets
    from guard.launch.resume import Resume, job_to_resume
    from guard.launch.run_job import Steps, run_job
    from guard.launch.selection import candidates
    from guard.runs.pick import find_run_and_pick

    flags, secret_values = given_flags(parameters), Secrets(secrets)
    runs_dir = runs_dir_of(flags)
    if sweep is not None:
        if reference or unpin or secrets or in_place or "config" in flags:
            raise UsageError("--sweep takes no RUN, --unpin, --secret, --in-place or --config")
        _resume_sweep(runs_dir, sweep, flags, arguments)
        return
    with as_start_errors():
        fetch(flags, reference)
    run, pick = (
        find_run_and_pick(runs_dir, reference)
        if reference
        else (run_to_control(runs_dir, None), None)
    )
    with as_start_errors():
        take_over_run(run, say)
    if read_with_all_saves(run).state in LIVE_STATES:
        if pick is not None or arguments or unpin or flags.keys() - {"runs-dir", "quiet"}:
            first = line_for("stop", run)
            raise GuardError(f"{run.id} is live, so it keeps its settings; first: {first}")
        _request(run, "resume")
        return
    as_now = list(flags.get("config", ()))
    request = Resume(run=run, pick=pick, configs_as_now=as_now, in_place=in_place, by_user=True)
    with as_start_errors():
        if pick == "best":
            candidates(run, pick, say)
        job = job_to_resume(run, flags, secret_values, arguments)
        if unpin:
            job.pin = None
        elif job.pin and as_now:
            raise UsageError(f"the configs of {run.id} are pinned; to take them anew, add --unpin")
        with open_session(flags, detach=detach) as session:
            outcome = run_job(session, job, Steps(resume=request, secrets=secret_values))
    session.exit_as(outcome)


def _resume_sweep(
    runs_dir: Path, sweep: str, flags: dict[str, RawValue], arguments: tuple[str, ...]
) -> None:
    from guard.cli.queue import say_if_no_daemon
    from guard.daemon.requeue import requeue_unfinished

    runs = sweep_runs(runs_dir, sweep)
    outcome = requeue_unfinished(runs, flags, list(arguments))
    for run_id, why in outcome.refused.items():
        subject = "" if why.startswith(run_id) else f"{run_id} is "
        warn(*f"{subject}not queued again: {why}".split("\n"))
    counts = (f"{count:,} {state}" for state, count in outcome.left_alone.items())
    say(", ".join([f"{sweep}: {outcome.queued:,} queued again", *counts]) + ".")
    if outcome.queued:
        say_if_no_daemon()
    if outcome.refused:
        raise SystemExit(1)


@click.command()
@run_argument
@click.option("--after-checkpoint", is_flag=True, help="First wait for its next save.")
@click.option("--now", is_flag=True, help="Kill it, with no time to save.")
@click.option("--no-wait", is_flag=True, help="Return without waiting for it to end.")
@sweep_option
@runs_dir_option
def stop(
    reference: str | None,
    after_checkpoint: bool,
    now: bool,
    no_wait: bool,
    sweep: str | None,
    runs_dir: Path,
) -> None:
    """Ask a run to save and end, and wait until it has.

    With --sweep, its runs that are still in the queue are cancelled too.

    \b
    Example:
      guard stop --after-checkpoint
    """
    if after_checkpoint and now:
        raise UsageError("give either --after-checkpoint or --now")
    action: Action = "kill" if now else "stop-after-checkpoint" if after_checkpoint else "stop"
    if sweep is not None:
        runs = selected_runs(runs_dir, [reference] if reference else [], sweep)
        cancelled, stopped = stop_runs(runs, action, warn, wait=not no_wait)
        line = line_in(runs_dir, "resume", "--sweep", sweep)
        how = "stopping" if no_wait else "stopped"
        counts = f"{stopped:,} {how}, {cancelled:,} cancelled. To carry on: {line}"
        say(f"{sweep}: {counts if stopped or cancelled else 'no run is queued or live.'}")
        return
    run = run_to_control(runs_dir, reference)
    if cancel_if_queued(run):
        say(f"cancelled {run.id}, which was waiting in the queue.")
        return
    if cancel_restart(run, wait=not no_wait):
        say(f"{run.id} will not be restarted.")
        return
    _request(run, action)
    if not no_wait:
        from guard.launch.run_job import closing_lines

        say(*closing_lines(run, wait_until_ended(run)))


@click.command()
@run_argument
@runs_dir_option
def snapshot(reference: str | None, runs_dir: Path) -> None:
    """Save a live run's state at its next step, and let it go on."""
    _request(run_to_control(runs_dir, reference), "snapshot")


def _request(run: RunFolder, action: Action) -> None:
    say(f"{run.id}: {send_request(run, action)}")
