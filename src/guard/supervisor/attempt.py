"""One attempt at a run, from the child's start to the finished record."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty
from typing import NamedTuple

from guard.agent.protocol import REFUSED_STATUS
from guard.command.nodes import node_layout
from guard.core import clock
from guard.core.progress import OnProgress, ShowProgress
from guard.runs.checkpoints import artifact_hashes, recorded_checkpoints, write_sums
from guard.runs.messages import Progress
from guard.runs.records import Manifest, Reason, State
from guard.runs.run import RunFolder
from guard.runs.snapshots import CTRL_C, CTRL_C_UNSAVED, agent_saves_at_stop
from guard.runs.writer import AttemptResult, closed_attempts
from guard.sensors.oom import OomEvidence
from guard.supervisor import agent_folder
from guard.supervisor.console import Console
from guard.supervisor.control import ControlServer
from guard.supervisor.diagnosis import diagnose, lost_a_peer, suggests_kill
from guard.supervisor.hooks import Hooks, with_alerts
from guard.supervisor.inbox import ENDING_SIGNALS, Inbox
from guard.supervisor.isolation import ErrorBoundary
from guard.supervisor.job import Job
from guard.supervisor.loop import Loop
from guard.supervisor.messages import ControlRequest, OutputDrained, OutputFlushed, Reply, Signalled
from guard.supervisor.recorder import BackgroundWriter, LiveRecord
from guard.supervisor.start import OnFolder, StartedAttempt
from guard.supervisor.state import RunState
from guard.supervisor.summary import closing_message

_PROVENANCE_TIMEOUT_S = 5.0  # for hashing datasets, once guard has been told to end
_DRAIN_TIMEOUT_S = 20.0
_TELL_AFTER_S = 5.0
_CUT_SHORT_WITHIN_S = 2.0

_EXIT_UNKNOWN = Reason("exit_unknown", "the process is gone; only its parent knows its exit status")


class Outcome(NamedTuple):
    """An attempt that has ended, with the run's manifest as it then stood."""

    run: RunFolder
    manifest: Manifest
    result: AttemptResult


def supervise(
    started: StartedAttempt,
    inbox: Inbox,
    console: Console,
    progress: ShowProgress,
    on_started: OnFolder,
) -> Outcome:
    """Supervise a child until it ends, and finish its record.

    If this raises, guard exits, and the keeper stops the run and finishes the record.
    """
    job, keeper = started.job, started.keeper
    hooks = Hooks(job.hooks, started.folder, job.environment, inbox.put, keeper.excluded_pids.add)
    writer = BackgroundWriter(started.folder, started.lock, inbox.put)
    errors = ErrorBoundary(inbox.put)
    on_event = with_alerts(hooks.fire, job, started.folder, inbox.put, keeper.excluded_pids.add)
    record = LiveRecord(started.manifest, keeper.child_pid, writer, console, errors, on_event)
    loop = Loop(started, inbox, record)
    oom = OomEvidence()
    control = ControlServer(started.control, inbox.put_request)
    how = "attached to" if job.attachment else "started, as"
    record.event("started", f"attempt {record.attempt} {how} pid {keeper.child_pid}")
    for number, warning in enumerate([*job.warnings, *_warnings_about_nodes(job)]):
        record.warn(f"start:{number}", warning)
    on_started(job.run or started.folder)

    loop.run()

    ended_at, duration_s = clock.stamp(), record.elapsed_s
    waits = _FinalWaits(started, inbox, loop, record)
    loop.state.parking.close()
    forwarded = loop.signals.recently_forwarded()
    waits.for_log()
    returncode = None if job.attachment else _returncode(loop.state)
    returncode = REFUSED_STATUS if loop.agent.refusal else returncode
    state, reason = _final_state(started, loop, returncode, waits.output_tail, oom, forwarded)
    if (
        reason == CTRL_C
        and loop.agent.snapshots.are_wanted
        and agent_saves_at_stop(record.manifest)
    ):
        reason = CTRL_C_UNSAVED
    result = AttemptResult(state, reason, returncode, ended_at, duration_s, record.paused_s)
    result = waits.for_other_nodes(result)
    # Hashing can take long. If guard is killed meanwhile, this says how the run really ended.
    record.update(attempts=closed_attempts(record.manifest, result))
    with errors.around("the agent"):
        loop.agent.finish(completed=result.state == "completed")
    waits.for_recording(result, progress)
    agent_folder.remove(started.folder, record.manifest)
    _discard_drafts(started.folder)
    if loop.started_over and result.state in ("completed", "failed"):  # it ended before it was seen
        result = result._replace(state="stopped", reason=loop.started_over)
    manifest = record.finish(result)
    control.close()

    waits.for_output_reader()
    waits.for_uploads_and_hooks(hooks, progress)
    keeper.dismiss()
    loop.state.terminal.close()
    started.streams.close()
    if started.cgroup:
        started.cgroup.remove()
    loop.systemd.alive(closing_message(started.folder, manifest)[0])
    return Outcome(started.folder, manifest, result)


def _discard_drafts(run: RunFolder) -> None:
    from guard.runs.drafts import Drafts  # only now: its hashing takes 2 MiB

    Drafts(run).discard_all()


def _warnings_about_nodes(job: Job) -> list[str]:
    if job.node_info or not node_layout(job.command, job.environment).has_other_guards:
        return []
    return ["each node is a run of its own here. To make them one, give each the same --run-id."]


class _FinalWaits:
    """What guard waits for after the tree has ended. Ctrl-C or SIGTERM cuts each wait short."""

    def __init__(
        self, started: StartedAttempt, inbox: Inbox, loop: Loop, record: LiveRecord
    ) -> None:
        self._inbox, self._loop, self._record, self._run = inbox, loop, record, started.folder
        self._show_progress: OnProgress = lambda *_: None
        self._drained = self._flushed = self._signalled_now = self._has_told = False
        cause = loop.state.stop_cause
        self._stopped_by_signal = cause is not None and cause.reason.kind in ("signal", "left")
        self._began_s = time.monotonic()
        self.output_tail = ""
        started.keeper.tell("drain")
        self._nodes = loop.nodes  # until they have ended

    def for_log(self) -> None:
        """Also for the agent's last reports."""
        self._until(
            lambda: (
                (self._drained and self._loop.agent.has_read_all)
                or time.monotonic() - self._began_s > _DRAIN_TIMEOUT_S
            )
        )

    def for_other_nodes(self, own: AttemptResult) -> AttemptResult:
        """Returns the whole run's result. The last scan follows every node's last save."""
        if (nodes := self._nodes) is None:
            return own
        nodes.report_end(own, is_echo=own.state == "failed" and lost_a_peer(self.output_tail))
        self._until(nodes.all_ended)
        self._nodes, self._began_s = None, time.monotonic()
        return nodes.conclude(own)

    def for_recording(self, result: AttemptResult, progress: ShowProgress) -> None:
        workers, record = self._loop.workers, self._record
        workers.finish_recording(completed=result.state == "completed")
        with progress() as self._show_progress:
            if self._until(lambda: not workers.recording):
                return
        work_left, deadline_s = workers.work_left, time.monotonic() + _CUT_SHORT_WITHIN_S
        record.update_attempt(is_unscanned=workers.cut_short())
        record.warn("cut_short", f"guard was cut short while {work_left or 'finishing'}.")
        self._until(lambda: not workers.recording or time.monotonic() > deadline_s)
        workers.kill()
        with suppress(OSError):
            write_sums(self._run, artifact_hashes(recorded_checkpoints(self._run, record.manifest)))

    def for_output_reader(self) -> None:
        self._until(lambda: self._flushed or self._signalled_now or not self._drained)

    def for_uploads_and_hooks(self, hooks: Hooks, progress: ShowProgress) -> None:
        workers = self._loop.workers
        workers.finish_uploading()
        with progress() as self._show_progress:
            if not self._until(lambda: not workers.uploading and not hooks.busy):
                workers.kill()

    def _until(self, done: Callable[[], bool]) -> bool:
        """Handle messages until `done`. Returns False if the user cut the wait short."""
        while not done():
            self._loop.systemd.stopping("finishing the record")
            if self._nodes:
                self._nodes.update_record()
                self._record.publish_if_due()
            told_to_end = self._stopped_by_signal or self._signalled_now
            if told_to_end:
                self._loop.workers.stop_compressing()
            if told_to_end and time.monotonic() - self._began_s > _PROVENANCE_TIMEOUT_S:
                self._loop.workers.kill("provenance")
            self._tell_of_work_left()
            try:
                message = self._inbox.get(timeout=1.0)
            except Empty:
                continue
            match message:
                case Signalled() | ControlRequest() if self._nodes:
                    self._nodes.handle_after_end(message)
                case Signalled(number):
                    self._signalled_now |= number in ENDING_SIGNALS
                    is_impatient = number in (signal.SIGINT, signal.SIGTERM)
                    if is_impatient and time.monotonic() - self._began_s > 1:
                        return False  # an earlier one was meant for the script
                case ControlRequest(action, answer):
                    answer(Reply("the run is ending already", ok=message.asks_to_stop))
                    if action == "kill":
                        return False
                case Progress(label, done_bytes, total_bytes):
                    self._show_progress(label, done_bytes, total_bytes)
                case OutputDrained(tail):
                    self._drained, self.output_tail = True, tail
                case OutputFlushed():
                    self._flushed = True
                case _:
                    self._loop.handle(message)
        return True

    def _tell_of_work_left(self) -> None:
        """Once. A bar shows only on a terminal."""
        work_left = self._loop.workers.work_left
        if work_left and not self._has_told and time.monotonic() - self._began_s > _TELL_AFTER_S:
            self._has_told = True
            text = f"the script has ended, and guard is {work_left}."
            self._record.console.info(f"{text} Ctrl-C or SIGTERM cuts that short.")


def _returncode(state: RunState) -> int | None:
    """The child's return code or, if a stop killed it as a shell or launcher, its trainers'."""
    child, shutdown, returncodes = state.child, state.shutdown, state.returncodes
    if shutdown is None or not shutdown.trainers or child in shutdown.trainers:
        return returncodes.get(child)
    known = shutdown.trainer_codes | returncodes
    codes = [known[pid] for pid in shutdown.trainers if pid in known]
    return next(filter(None, codes), 0) if codes else returncodes.get(child)


def _final_state(
    started: StartedAttempt,
    loop: Loop,
    returncode: int | None,
    output_tail: str,
    oom: OomEvidence,
    forwarded: int | None,
) -> tuple[State, Reason | None]:
    """How the attempt ended. `forwarded` is a signal that guard lately passed to the child."""
    if loop.agent.refusal:
        return "failed", loop.agent.refusal
    if cause := loop.state.stop_cause:
        # Whoever signals guard may signal the trainers too, and Lightning then exits with 0.
        shutdown, may_be_signalled = loop.state.shutdown, cause.reason.kind == "signal"
        is_done = returncode == 0 and shutdown and shutdown.was_needless and not may_be_signalled
        return ("completed", None) if is_done else cause
    if started.job.attachment:
        return "lost", _EXIT_UNKNOWN
    if returncode is None:
        return "failed", Reason("exit", "the script ended, but its exit status could not be had")
    number: int | None = -returncode if -returncode in ENDING_SIGNALS else None
    may_have_been_ignored = forwarded == signal.SIGHUP and returncode == 0
    if forwarded and not may_have_been_ignored:
        number = forwarded
    if number == signal.SIGINT:
        return "interrupted", CTRL_C
    if number:
        return "interrupted", Reason("signal", f"ended by {signal.Signals(number).name}")
    if returncode == 0:
        return "completed", None
    oom_killed = suggests_kill(returncode, output_tail) and (
        bool(started.cgroup and started.cgroup.oom_killed()) or oom.killed(loop.recent_pids)
    )
    from guard.provenance.fingerprints import redact_output

    return "failed", diagnose(
        returncode,
        # First, because a cut quotation could hide a secret.
        redact_output(started.folder, output_tail, started.provenance.redactor()),
        oom_killed=oom_killed,
        shm_free_bytes=_shm_free_bytes(),
        gpu_lost=any(gpu.lost for gpu in loop.readings.gpus),
    )


def _shm_free_bytes() -> int | None:
    with suppress(OSError):
        space = os.statvfs("/dev/shm")
        return space.f_bavail * space.f_frsize
    return None
