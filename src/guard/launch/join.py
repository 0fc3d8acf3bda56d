"""Being one of a run's other nodes: joining the attempt that node 0 has begun."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from guard.command.launchers import NodeLayout
from guard.core import jsonio, procfs
from guard.core.errors import GuardError, StartError
from guard.core.units import format_duration
from guard.launch.from_record import Secrets, saved_configs
from guard.launch.lock import is_locked
from guard.launch.preflight import pause, wait_until_clear
from guard.launch.restart import calls_for_restart
from guard.launch.resume import refuse_unless_resumable
from guard.launch.resume_args import with_resume_args
from guard.runs.lookup import is_run
from guard.runs.nodes import Heartbeat, node_folder, read_heartbeat
from guard.runs.records import LIVE_STATES, Event
from guard.runs.run import RunFolder, liveness, this_supervisor
from guard.supervisor.job import Job, NodeInfo
from guard.supervisor.recovery import read_or_recover
from guard.supervisor.session import Session

if TYPE_CHECKING:
    from guard.supervisor.attempt import Outcome

_POLL_S = 0.1
_QUIET_WAIT_S = 3.0
_LONGEST_WAIT_S = 900.0  # as long as torchrun's own rendezvous
_OPEN_STATES = ("running", "paused", "completed")  # node 0's; if completed, it is waiting for us


def join(session: Session, run: RunFolder, job: Job, layout: NodeLayout) -> "Outcome":
    """Run as one of the other nodes, and again each time that node 0 restarts the run."""
    if not job.python():
        job.executable()  # a slip is better told now than after the wait
    if is_run(run.path) and run.read_manifest().state not in LIVE_STATES:
        refuse_unless_resumable(run, job, retry=f"guard exec --run-id {run.id}")
    old = read_heartbeat(run, 0)
    leader = _await_leader(session, run, 0, partial(_missed_it, run, old.attempt if old else 0))
    outcome = _attempt(session, run, job, layout, leader)
    layout = layout._replace(number=outcome.manifest.node)
    while leader.restarts and calls_for_restart(outcome.manifest) and not session.asked_to_end:
        try:
            leader = _await_leader(session, run, leader.attempt, partial(_gave_up, run, leader))
            wait_until_clear(session, outcome.run, job, only_drain=False)
            outcome = _attempt(session, run, job, layout, leader)
        except (GuardError, OSError) as error:
            session.console.warn(f"not restarting: {error}.")
            break
    return outcome


def _await_leader(
    session: Session, run: RunFolder, after: int, why_not: Callable[[], str | None]
) -> Heartbeat:
    """Node 0's beacon, once it is at work on an attempt later than number `after`."""
    began_s, has_said = time.monotonic(), False
    before = None
    while True:
        beacon = read_heartbeat(run, 0)
        if beacon and beacon.attempt > after and beacon.state in _OPEN_STATES:
            # What a machine left when it went down looks the same, but for never changing.
            is_beating = before is not None and before != beacon
            if not beacon.fault and (is_beating or _runs_here(beacon)):
                return beacon
        if problem := why_not():
            raise StartError(problem)
        before, waited_s = beacon, time.monotonic() - began_s
        if waited_s > _LONGEST_WAIT_S and not is_locked(run):
            raise StartError(
                f"node 0 did not start {run.id} in {format_duration(_LONGEST_WAIT_S)}; "
                f"all nodes must share {run.runs_dir}"
            )
        if waited_s > _QUIET_WAIT_S and not has_said:
            session.console.warn(f"waiting for node 0 to start {run.id}, in {run.runs_dir}.")
            has_said = True
        pause(session, _POLL_S, "waiting for node 0")


def _runs_here(beacon: Heartbeat) -> bool:
    process, same_boot = beacon.supervisor.process, beacon.supervisor.boot_id
    is_here = same_boot == this_supervisor().boot_id and beacon.phase == "running"
    return is_here and procfs.running(process.pid, process.start_ticks)


def _missed_it(run: RunFolder, old_attempt: int) -> str | None:
    beacon = read_heartbeat(run, 0)
    if beacon is None or beacon.attempt <= old_attempt or beacon.fault is None:
        return None
    if beacon.restarts and beacon.fault.state in ("failed", "stopped"):
        return _gave_up(run, beacon)
    return f"{run.id} ended before this node could join it: {beacon.fault.reason.message}"


def _gave_up(run: RunFolder, leader: Heartbeat) -> str | None:
    is_gone = liveness(run, leader.supervisor) == "dead"
    for event in jsonio.read_lines(run.events_file, Event):
        if event.event == "gave_up" and event.attempt == leader.attempt:
            return event.message.removeprefix("not restarting: ")
    return "node 0's guard has ended" if is_gone else None


def _attempt(
    session: Session, run: RunFolder, job: Job, layout: NodeLayout, leader: Heartbeat
) -> "Outcome":
    if leader.count != layout.nodes:
        raise GuardError(f"node 0 runs {run.id} on {leader.count} nodes, not {layout.nodes}")
    if leader.checkpoint:
        job = with_resume_args(run, job, retry=f"guard exec --run-id {run.id}")
        job = replace(job, checkpoint=Path(leader.checkpoint), resumed_from=leader.resumed_from)
    with ExitStack() as stack:
        if leader.attempt > 1:
            as_now = job.settings.absolute(job.settings.config)
            job = stack.enter_context(saved_configs(run, job, Secrets(), as_now=as_now))
        number, mark = _take_seat(run, layout, leader.attempt)
        try:
            if is_run((folder := node_folder(run, number)).path):
                read_or_recover(folder)  # which stops whatever a killed guard left running here
            node_info = NodeInfo(
                number, layout.nodes, layout.fewest_nodes, layout.world_size, leader.attempt
            )
            return session.run(replace(job, run=run, node_info=node_info))
        except BaseException:
            with suppress(OSError):
                mark.rmdir()
            raise


def _take_seat(run: RunFolder, layout: NodeLayout, attempt: int) -> tuple[int, Path]:
    """A number is claimed by `mkdir`, anew for each attempt."""
    for number in [layout.number] if layout.number else range(1, layout.nodes):
        mark = node_folder(run, number).path / f".attempt-{attempt}"
        try:
            mark.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise StartError(f"cannot write to {mark.parent}: {error.strerror}") from None
        return number, mark
    if layout.number:
        raise GuardError(f"{run.id} has a node {layout.number} already; start one guard a node")
    raise GuardError(f"{run.id} has all of its {layout.nodes} nodes already")
