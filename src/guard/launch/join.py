"""Starting a node other than node 0: wait for node 0 to begin an attempt, and join it."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from guard.command.nodes import NodeLayout
from guard.core import jsonio, procfs
from guard.core.errors import GuardError, StartError
from guard.core.units import format_duration
from guard.launch.command_lines import exec_line
from guard.launch.from_record import Secrets, saved_configs
from guard.launch.lock import is_locked
from guard.launch.preflight import sleep_with_status, wait_until_clear
from guard.launch.restart import GAVE_UP_PREFIX, calls_for_restart
from guard.launch.resume import refuse_unless_resumable_by_id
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
_MAX_WAIT_S = 900.0  # as long as torchrun's own rendezvous
_OPEN_STATES = ("running", "paused", "completed")  # node 0's; if completed, it is waiting for us


class JoiningNode:
    """Prepares each attempt of a node other than node 0."""

    def __init__(self, session: Session, run: RunFolder, job: Job, layout: NodeLayout) -> None:
        self._session, self._run, self._job, self._layout = session, run, job, layout
        job.check_runnable()  # so that a mistyped command is reported before the wait
        if is_run(run.path) and run.read_manifest().state not in LIVE_STATES:
            refuse_unless_resumable_by_id(run, job)
        self._node_0 = read_heartbeat(run, 0)

    def first_attempt(self) -> AbstractContextManager[Job]:
        """Wait for node 0 to start. Raises GuardError if it does not."""
        too_late = partial(
            _ended_before_join, self._run, self._node_0.attempt if self._node_0 else 0
        )
        self._node_0 = _await_node_0(self._session, self._run, 0, too_late)
        return _joined(self._run, self._job, self._layout, self._node_0)

    def expects_restart(self, outcome: "Outcome") -> bool:
        """Whether node 0 may restart the run after this attempt."""
        restarts = self._node_0 is not None and bool(self._node_0.restarts)
        return restarts and calls_for_restart(outcome.manifest) and not self._session.asked_to_end

    def attempt_after(self, outcome: "Outcome") -> AbstractContextManager[Job]:
        """Wait for node 0 to restart, and keep this node's number. Raises GuardError."""
        assert self._node_0 is not None
        gave_up = partial(_no_restart_coming, self._run, self._node_0)
        self._node_0 = _await_node_0(self._session, self._run, self._node_0.attempt, gave_up)
        wait_until_clear(self._session, outcome.run, self._job, only_drain=False)
        layout = self._layout._replace(number=outcome.manifest.node)
        return _joined(self._run, self._job, layout, self._node_0)


def _await_node_0(
    session: Session, run: RunFolder, after: int, why_not: Callable[[], str | None]
) -> Heartbeat:
    """Node 0's heartbeat, once it is at work on an attempt later than number `after`."""
    began_s, has_warned = time.monotonic(), False
    before = None
    while True:
        heartbeat = read_heartbeat(run, 0)
        if heartbeat and heartbeat.attempt > after and heartbeat.state in _OPEN_STATES:
            # A machine that went down leaves a heartbeat too, but that one never changes.
            is_beating = before is not None and before != heartbeat
            if not heartbeat.fault and (is_beating or _runs_here(heartbeat)):
                return heartbeat
        if problem := why_not():
            raise StartError(problem)
        before, waited_s = heartbeat, time.monotonic() - began_s
        if waited_s > _MAX_WAIT_S and not is_locked(run):
            raise StartError(
                f"node 0 did not start {run.id} in {format_duration(_MAX_WAIT_S)}; "
                f"all nodes must share {run.runs_dir}"
            )
        if waited_s > _QUIET_WAIT_S and not has_warned:
            session.console.warn(f"waiting for node 0 to start {run.id}, in {run.runs_dir}.")
            has_warned = True
        sleep_with_status(session, _POLL_S, "waiting for node 0")


def _runs_here(heartbeat: Heartbeat) -> bool:
    process, boot_id = heartbeat.supervisor.process, heartbeat.supervisor.boot_id
    is_here = boot_id == this_supervisor().boot_id and heartbeat.phase == "running"
    return is_here and procfs.running(process.pid, process.start_ticks)


def _ended_before_join(run: RunFolder, old_attempt: int) -> str | None:
    heartbeat = read_heartbeat(run, 0)
    if heartbeat is None or heartbeat.attempt <= old_attempt or heartbeat.fault is None:
        return None
    if heartbeat.restarts and heartbeat.fault.state in ("failed", "stopped"):
        return _no_restart_coming(run, heartbeat)
    return f"{run.id} ended before this node could join it: {heartbeat.fault.reason.message}"


def _no_restart_coming(run: RunFolder, node_0: Heartbeat) -> str | None:
    is_gone = liveness(run, node_0.supervisor) == "dead"
    for event in jsonio.read_lines(run.events_file, Event):
        if event.event == "gave_up" and event.attempt == node_0.attempt:
            return event.message.removeprefix(GAVE_UP_PREFIX)
    return "node 0's guard has ended" if is_gone else None


@contextmanager
def _joined(run: RunFolder, job: Job, layout: NodeLayout, node_0: Heartbeat) -> Iterator[Job]:
    """Take a node's number in node 0's attempt, and yield that node's job."""
    if node_0.count != layout.nodes:
        raise GuardError(f"node 0 runs {run.id} on {node_0.count} nodes, not {layout.nodes}")
    if node_0.checkpoint:
        job = with_resume_args(run, job, retry=exec_line(job.command, job.settings.given, run.id))
        job = replace(job, checkpoint=Path(node_0.checkpoint), resumed_from=node_0.resumed_from)
    with ExitStack() as stack:
        if node_0.attempt > 1:
            as_now = job.settings.absolute(job.settings.config)
            job = stack.enter_context(saved_configs(run, job, Secrets(), as_now=as_now))
        number, marker = _take_number(run, layout, node_0.attempt)
        try:
            if is_run((folder := node_folder(run, number)).path):
                read_or_recover(folder)  # which stops whatever a killed guard left running here
            node_info = NodeInfo(
                number, layout.nodes, layout.fewest_nodes, layout.world_size, node_0.attempt
            )
            yield replace(job, run=run, node_info=node_info)
        except BaseException:
            with suppress(OSError):
                marker.rmdir()
            raise


def _take_number(run: RunFolder, layout: NodeLayout, attempt: int) -> tuple[int, Path]:
    """This node's number, and the folder whose creation reserved it for this attempt."""
    for number in [layout.number] if layout.number else range(1, layout.nodes):
        marker = node_folder(run, number).path / f".attempt-{attempt}"
        try:
            marker.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError as error:
            raise StartError(f"cannot write to {marker.parent}: {error.strerror}") from None
        return number, marker
    if layout.number:
        raise GuardError(f"{run.id} has a node {layout.number} already; start one guard a node")
    raise GuardError(f"{run.id} has all of its {layout.nodes} nodes already")
