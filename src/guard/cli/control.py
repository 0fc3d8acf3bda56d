"""guard pause, resume and stop."""

import os
import time
from contextlib import suppress
from pathlib import Path

import click

from guard.cli.common import run_argument, runs_dir_option, say
from guard.core.errors import GuardError, UsageError
from guard.runs.folder import RecordError, RunFolder
from guard.runs.liveness import liveness
from guard.runs.lookup import all_runs, find_run
from guard.runs.records import LIVE_STATES
from guard.supervisor.control import Action, ask
from guard.supervisor.ending import last_words
from guard.supervisor.recovery import current_manifest


@click.command()
@run_argument
@runs_dir_option
def pause(reference: str | None, runs_dir: Path) -> None:
    """Freeze every process of a run, until guard resume."""
    order(run_to_change(runs_dir, reference), "pause")


@click.command()
@run_argument
@runs_dir_option
def resume(reference: str | None, runs_dir: Path) -> None:
    """Wake a run that guard pause froze."""
    order(run_to_change(runs_dir, reference), "resume")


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
    order(run, "kill" if now else "stop-after-checkpoint" if after_checkpoint else "stop")
    if no_wait:
        return
    while (manifest := current_manifest(run)).state in LIVE_STATES:
        time.sleep(0.1)
    say(*last_words(run, manifest))


def run_to_change(runs_dir: Path, reference: str | None) -> RunFolder:
    """The run named; or else the only live one; or else the newest."""
    if reference is not None:
        return find_run(runs_dir, reference)
    live = []
    for run in all_runs(runs_dir):
        with suppress(RecordError):
            if os.path.exists(run.lock_file) and current_manifest(run).state in LIVE_STATES:
                live.append(run)
    if len(live) > 1:
        raise UsageError("\n".join(["several runs are live; name one:", *(r.id for r in live)]))
    return live[0] if live else find_run(runs_dir, None)


def order(run: RunFolder, action: Action) -> None:
    manifest = current_manifest(run)
    if manifest.state not in LIVE_STATES:
        raise GuardError(f"{run.id} has ended ({manifest.state})")
    supervisor = manifest.attempts[-1].supervisor if manifest.attempts else None
    if supervisor is None or supervisor.control is None:
        raise GuardError(f"{run.id} has no guard process to ask")
    if liveness(run, supervisor) == "elsewhere":
        raise GuardError(f"{run.id} runs on {supervisor.host}; control it from there")
    say(f"{run.id}: {ask(supervisor, action)}")
