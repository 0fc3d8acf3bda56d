"""guard pause, resume and stop."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from guard.cli.common import run_argument, runs_dir_option, say
from guard.cli.run_options import (
    RunCommand,
    fetch,
    given_flags,
    in_place_option,
    open_session,
    runs_dir_of,
    secret_option,
    starting,
)
from guard.core.errors import GuardError, UsageError
from guard.daemon.queue_commands import cancel_if_queued
from guard.launch.lock import lock_holder
from guard.runs.lookup import all_runs, find_run
from guard.runs.nodes import other_nodes
from guard.runs.records import LIVE_STATES, Supervisor
from guard.runs.run import RecordError, RunFolder, liveness
from guard.supervisor.control import Action, ask
from guard.supervisor.recovery import read_or_recover
from guard.supervisor.summary import closing_message


@click.command()
@run_argument
@click.option("--release-gpu", is_flag=True, help="Also move its VRAM to RAM, to empty the card.")
@runs_dir_option
def pause(reference: str | None, release_gpu: bool, runs_dir: Path) -> None:
    """Freeze every process of a run, until guard resume."""
    order(run_to_change(runs_dir, reference), "release-gpu" if release_gpu else "pause")


@click.command(cls=RunCommand, without=("name", "input"))
@click.argument("reference", metavar="[RUN[@STEP]]", required=False)
@secret_option
@in_place_option
def resume(
    reference: str | None, secrets: tuple[str, ...], in_place: bool, **parameters: Any
) -> None:
    """Carry on an ended run from its checkpoint, or wake a paused one.

    An ended run gets a new attempt, from its newest intact checkpoint, with its recorded command,
    directory, config and limits. Options given now win. --config FILE takes that file as it is
    now, where the run's saved copy would be used.

    \b
    Examples:
      guard resume
      guard resume baseline --max-ram 16G --resume-args '--resume {checkpoint}'
    """
    # Imported here, so that they do not delay a pause or a stop.
    from guard.launch.fetch import take_over_run
    from guard.launch.from_record import Secrets
    from guard.launch.resume import Resume, job_to_resume
    from guard.launch.run_job import Steps, run_job
    from guard.runs.pick import find_run_and_pick

    flags, supplied = given_flags(parameters), Secrets(secrets)
    runs_dir = runs_dir_of(flags)
    with starting():
        fetch(flags, reference)
    run, pick = (
        find_run_and_pick(runs_dir, reference)
        if reference
        else (run_to_change(runs_dir, None), None)
    )
    with starting():
        take_over_run(run, say)
    if read_or_recover(run).state in LIVE_STATES:
        if pick is not None or flags.keys() - {"runs-dir", "quiet"}:
            raise GuardError(f"{run.id} is live, so it keeps its settings; first: guard stop")
        order(run, "resume")
        return
    as_now = list(flags.get("config", ()))
    request = Resume(run=run, pick=pick, configs_as_now=as_now, in_place=in_place, by_user=True)
    with starting():
        job = job_to_resume(run, flags, supplied)
        with open_session(flags) as session:
            outcome = run_job(session, job, Steps(resume=request, secrets=supplied))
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
    run = run_to_change(runs_dir, reference)
    if cancel_if_queued(run):
        say(f"cancelled {run.id}, which was waiting in the queue.")
        return
    if _call_off_restart(run):
        while not no_wait and _resumer(run):
            time.sleep(0.1)
        say(f"{run.id} will not be restarted.")
        return
    order(run, "kill" if now else "stop-after-checkpoint" if after_checkpoint else "stop")
    if no_wait:
        return
    while (manifest := read_or_recover(run)).state in LIVE_STATES:
        time.sleep(0.1)
    say(*closing_message(run, manifest))


def run_to_change(runs_dir: Path, reference: str | None) -> RunFolder:
    """The run named; or else the only one that is live, or about to be; or else the newest."""
    if reference is not None:
        return find_run(runs_dir, reference)
    live = []
    for run in all_runs(runs_dir):
        with suppress(RecordError):
            is_locked = os.path.exists(run.lock_file)
            if (is_locked and read_or_recover(run).state in LIVE_STATES) or _resumer(run):
                live.append(run)
    if len(live) > 1:
        raise UsageError("\n".join(["several runs are live; name one:", *(r.id for r in live)]))
    return live[0] if live else find_run(runs_dir, None)


def _resumer(run: RunFolder) -> int | None:
    """The pid of a guard that is between two attempts at the run."""
    claim = lock_holder(run)
    return claim.by.process.pid if claim and claim.purpose == "resume" else None


def _call_off_restart(run: RunFolder) -> bool:
    if pid := _resumer(run):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    return pid is not None


def order(run: RunFolder, action: Action) -> None:
    manifest = read_or_recover(run)
    if manifest.state not in LIVE_STATES:
        raise GuardError(f"{run.id} has ended ({manifest.state})")
    supervisor = manifest.attempts[-1].supervisor if manifest.attempts else None
    if supervisor is None or supervisor.control is None:
        raise GuardError(f"{run.id} has no guard process to ask")
    if liveness(run, supervisor) == "elsewhere":
        hosts = dict.fromkeys([supervisor.host, *(n.host for n in manifest.nodes if n.host)])
        if (supervisor := _node_here(run)) is None:
            raise GuardError(f"{run.id} runs on {', '.join(hosts)}; control it from there")
    say(f"{run.id}: {ask(supervisor, action)}")


def _node_here(run: RunFolder) -> Supervisor | None:
    """The guard of one of the run's other nodes, which passes on what it is asked."""
    for node in other_nodes(run).values():
        manifest = read_or_recover(node)
        supervisor = manifest.attempts[-1].supervisor
        if manifest.state in LIVE_STATES and supervisor and liveness(node, supervisor) == "alive":
            return supervisor
    return None
