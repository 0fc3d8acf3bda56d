"""Finds the guard process that is in charge of a live run, and passes it a request."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from guard.core.errors import GuardError, UsageError
from guard.daemon.queue import Queue
from guard.daemon.queue_commands import cancel_if_queued, cancel_runs
from guard.launch.lock import lock_holder
from guard.process.stacks import read_stacks
from guard.process.tree import Tree
from guard.runs.agent_reports import ReportReader
from guard.runs.lookup import all_runs, find_run
from guard.runs.nodes import other_nodes
from guard.runs.records import LIVE_STATES, Manifest, Stack, Supervisor
from guard.runs.run import RecordError, RunFolder, boot_id, liveness
from guard.supervisor.control import ask
from guard.supervisor.messages import Action
from guard.supervisor.recovery import read_or_recover

_POLL_S = 0.1
_START_S = 10.0


def run_to_control(runs_dir: Path, reference: str | None) -> RunFolder:
    """The run named; or else the only one that is live or restarting; or else the newest."""
    if reference is not None:
        return find_run(runs_dir, reference)
    live = []
    for run in all_runs(runs_dir):
        with suppress(RecordError):
            is_locked = os.path.exists(run.lock_file)
            if (is_locked and read_or_recover(run).state in LIVE_STATES) or _restarting_pid(run):
                live.append(run)
    if len(live) > 1:
        raise UsageError("\n".join(["several runs are live; name one:", *(r.id for r in live)]))
    return live[0] if live else find_run(runs_dir, None)


def send_request(run: RunFolder, action: Action) -> str:
    """Ask the run's supervisor to pause, resume or stop it, and return the reply."""
    return ask(_supervisor_here(run)[1], action)


def stacks_of(run: RunFolder) -> list[Stack]:
    """The stacks of the run's trainers on this machine. Raises GuardError."""
    folder, supervisor = _supervisor_here(run)
    manifest = folder.read_manifest()
    if manifest.state in ("paused", "parked"):
        raise GuardError(f"{run.id} is {manifest.state}, and cannot answer until it runs")
    reports = ReportReader(folder, manifest.attempts[-1].number)
    if not reports.folder.exists():
        raise GuardError(f"{run.id} runs without guard's agent, which is what gives the stacks")
    if stacks := read_stacks(reports, Tree(lambda: [supervisor.process.pid])):
        return stacks
    raise GuardError(f"no process of {run.id} is a Python that has loaded guard's agent")


def _supervisor_here(run: RunFolder) -> tuple[RunFolder, Supervisor]:
    """A live run's supervisor on this machine, and the folder that it records in."""
    manifest = read_or_recover(run)
    if manifest.state not in LIVE_STATES:
        raise GuardError(f"{run.id} has ended ({manifest.state})")
    supervisor = manifest.attempts[-1].supervisor if manifest.attempts else None
    if supervisor is None or supervisor.control is None:
        raise GuardError(f"{run.id} has no guard process to ask")
    if liveness(run, supervisor) == "elsewhere":
        hosts = dict.fromkeys([supervisor.host, *(n.host for n in manifest.nodes if n.host)])
        if (local := _local_supervisor(run)) is None:
            raise GuardError(f"{run.id} runs on {', '.join(hosts)}; control it from there")
        return local
    return run, supervisor


def stop_runs(
    runs: list[RunFolder], action: Action, warn: Callable[[str], None], *, wait: bool
) -> tuple[int, int]:
    """Cancel those that are queued, and then stop the live ones. Returns how many of each."""
    queue, asked = Queue(), []
    cancelled = cancel_runs(queue, runs)
    for run in runs:
        _wait_while_starting(queue, run)
        try:
            if cancel_restart(run, wait=wait):
                asked.append(run)
            elif read_or_recover(run).state in LIVE_STATES and not cancel_if_queued(run):
                send_request(run, action)
                asked.append(run)
        except GuardError as error:
            warn(str(error))
    for run in asked if wait else ():
        wait_until_ended(run)
    return len(cancelled), len(asked)


def _wait_while_starting(queue: Queue, run: RunFolder) -> None:
    """A job's process can be asked to stop only once it has recorded its attempt."""
    until_s = time.monotonic() + _START_S
    while (entry := queue.entry(run.id)) and entry.run == run and entry.start:
        is_alive = entry.start.is_running(boot_id())
        if not is_alive or len(run.read_manifest().attempts) > entry.earlier_attempts:
            return
        if entry.start.process and time.monotonic() > until_s:  # it waits for the machine
            with suppress(ProcessLookupError):
                os.kill(entry.start.process.pid, signal.SIGTERM)
        time.sleep(_POLL_S)


def wait_until_ended(run: RunFolder) -> Manifest:
    while (manifest := read_or_recover(run)).state in LIVE_STATES:
        time.sleep(_POLL_S)
    return manifest


def cancel_restart(run: RunFolder, *, wait: bool) -> bool:
    """End the guard that is about to restart the run, and return whether there was one."""
    if (pid := _restarting_pid(run)) is None:
        return False
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGTERM)
    while wait and _restarting_pid(run):
        time.sleep(_POLL_S)
    return True


def _restarting_pid(run: RunFolder) -> int | None:
    """The pid of the guard that holds the run between two attempts, if there is one."""
    holder = lock_holder(run)
    return holder.by.process.pid if holder and holder.purpose == "resume" else None


def _local_supervisor(run: RunFolder) -> tuple[RunFolder, Supervisor] | None:
    """The supervisor of one of the run's nodes on this host. It forwards requests to the others."""
    for node in other_nodes(run).values():
        manifest = read_or_recover(node)
        supervisor = manifest.attempts[-1].supervisor
        if manifest.state in LIVE_STATES and supervisor and liveness(node, supervisor) == "alive":
            return node, supervisor
    return None
