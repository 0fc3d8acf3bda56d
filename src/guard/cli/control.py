"""guard pause, resume, stop and snapshot."""

from pathlib import Path
from typing import Any

import click

from guard.cli.common import run_argument, runs_dir_option, say
from guard.cli.run_options import (
    RunCommand,
    as_start_errors,
    fetch,
    given_flags,
    in_place_option,
    open_session,
    runs_dir_of,
    secret_option,
)
from guard.core.errors import GuardError, UsageError
from guard.daemon.queue_commands import cancel_if_queued
from guard.manage.control import cancel_restart, run_to_control, send_request, wait_until_ended
from guard.runs.command_line import line_for
from guard.runs.records import LIVE_STATES
from guard.runs.run import RunFolder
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
@secret_option
@in_place_option
def resume(
    reference: str | None,
    arguments: tuple[str, ...],
    secrets: tuple[str, ...],
    in_place: bool,
    **parameters: Any,
) -> None:
    """Carry on an ended run where it stopped, or wake a paused one.

    An ended run gets a new attempt, from its newest good snapshot or checkpoint, with its recorded
    command, directory, config and limits. Options given now win, and ARGS change the script's own
    from now on. --config FILE takes that file as it is now, where the run's saved copy would be
    used.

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
        if pick is not None or arguments or flags.keys() - {"runs-dir", "quiet"}:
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
        with open_session(flags) as session:
            outcome = run_job(session, job, Steps(resume=request, secrets=secret_values))
    session.exit_as(outcome)


@click.command()
@run_argument
@click.option("--after-checkpoint", is_flag=True, help="First wait for its next save.")
@click.option("--now", is_flag=True, help="Kill it, with no time to save.")
@click.option("--no-wait", is_flag=True, help="Return without waiting for it to end.")
@runs_dir_option
def stop(
    reference: str | None, after_checkpoint: bool, now: bool, no_wait: bool, runs_dir: Path
) -> None:
    """Ask a run to save and end, and wait until it has.

    \b
    Example:
      guard stop --after-checkpoint
    """
    if after_checkpoint and now:
        raise UsageError("give either --after-checkpoint or --now")
    run = run_to_control(runs_dir, reference)
    if cancel_if_queued(run):
        say(f"cancelled {run.id}, which was waiting in the queue.")
        return
    if cancel_restart(run, wait=not no_wait):
        say(f"{run.id} will not be restarted.")
        return
    _request(run, "kill" if now else "stop-after-checkpoint" if after_checkpoint else "stop")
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
