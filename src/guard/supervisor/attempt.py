"""One attempt at a run, from its first instant to its finished record."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from guard.command.nodes import node_layout
from guard.core import clock
from guard.core.progress import ShowProgress
from guard.provenance.redaction import redact_text
from guard.runs.messages import Progress
from guard.runs.records import Manifest, Reason, State
from guard.runs.run import RunFolder
from guard.runs.writer import AttemptResult, closed_attempts, ended_event, final_manifest
from guard.sensors.oom import OomEvidence
from guard.supervisor.control import ControlRequest, ControlServer, Reply
from guard.supervisor.diagnosis import diagnose, lost_a_peer, suggests_kill
from guard.supervisor.hooks import Hooks
from guard.supervisor.inbox import Console, Inbox, Signalled
from guard.supervisor.job import Job
from guard.supervisor.loop import Loop
from guard.supervisor.recorder import LiveRecord, RecordWriter
from guard.supervisor.start import ENDING_SIGNALS, Started
from guard.supervisor.state import RunState
from guard.supervisor.summary import closing_message

_DATASET_TIMEOUT_S = 5.0  # once guard has been told to end
_DRAIN_S = 20.0


class Outcome(NamedTuple):
    run: RunFolder
    manifest: Manifest
    result: AttemptResult


def supervise(run: Started, inbox: Inbox, console: Console, progress: ShowProgress) -> Outcome:
    """See a launched child through. If this raises, the keeper stops the run."""
    recorder = RecordWriter(run.folder, run.lock, inbox.post)
    live_record = LiveRecord(run.manifest, run.keeper.child_pid, recorder, console)
    spare = run.keeper.not_ours.add
    hooks = Hooks(run.job.hooks, run.folder, run.job.environment, inbox.post, spare)
    live_record.listeners.append(hooks.fire)
    loop = Loop(run, inbox, live_record)
    oom = OomEvidence()
    control = ControlServer(run.control, inbox.post)
    live_record.event(
        "started", f"attempt {live_record.attempt} started, as pid {run.keeper.child_pid}"
    )
    for number, warning in enumerate([*run.job.warnings, *_unjoined(run.job)]):
        live_record.warn(f"start:{number}", warning)
    loop.run()

    ended_at, duration_s = clock.stamp(), live_record.elapsed_s
    closing = _Closing(run, inbox, loop, live_record)
    loop.run_state.parking.close()
    answering = loop.signals.answering()
    closing.await_log()
    code = _returncode(loop.run_state)
    state, reason = _decision(run, loop, code, closing.tail, oom, answering)
    ending = AttemptResult(state, reason, code, ended_at, duration_s, live_record.paused_s)
    ending = closing.await_nodes(ending)
    # Hashing can take long. If guard is killed meanwhile, this says how the run really ended.
    live_record.update(attempts=closed_attempts(live_record.manifest, ending))
    closing.await_record(progress)
    manifest = _finish_record(run.folder, live_record, ending)
    control.close()

    closing.await_reader()
    closing.await_followers(hooks, progress)
    run.keeper.dismiss()
    loop.run_state.terminal.close()
    run.streams.close()
    if run.cgroup:
        run.cgroup.remove()
    words = closing_message(run.folder, manifest)
    loop.systemd.alive(words[0])
    (console.warn if ending.state == "stopped" else console.info)(*words)
    console.flush()
    return Outcome(run.folder, manifest, ending)


def _unjoined(job: Job) -> list[str]:
    if job.node_info or not node_layout(job.command, job.environment).has_other_guards:
        return []
    return ["each node is a run of its own here. To make them one, give each the same --run-id."]


class _Closing:
    """The waits that follow the end of the tree. Ctrl-C cuts each of them short."""

    def __init__(self, run: Started, inbox: Inbox, loop: Loop, live_record: LiveRecord) -> None:
        self._inbox, self._loop, self._live_record = inbox, loop, live_record
        self._show: Callable[[str, int, int], None] = lambda *_: None
        self._drained = self._flushed = self._impatient = False
        cause = loop.run_state.cause
        self._terminated = cause is not None and cause.reason.kind == "signal"
        self._began_s = time.monotonic()
        self.tail = ""
        run.keeper.tell("drain")
        self._nodes = loop.nodes  # until they have ended
        if not self._nodes:
            loop.workers.finish()

    def await_log(self) -> None:
        self._until(lambda: self._drained or time.monotonic() - self._began_s > _DRAIN_S)

    def await_nodes(self, ending: AttemptResult) -> AttemptResult:
        """Their saves are the run's too, so the last scan comes after them."""
        if (nodes := self._nodes) is None:
            return ending
        nodes.report(ending, is_echo=ending.state == "failed" and lost_a_peer(self.tail))
        self._until(nodes.settled)
        self._nodes, self._began_s = None, time.monotonic()
        self._loop.workers.finish()
        return nodes.conclude(ending)

    def await_record(self, progress: ShowProgress) -> None:
        workers = self._loop.workers
        with progress() as self._show:
            if not self._until(lambda: not workers.busy):
                workers.dismiss()
                message = "the hashing was cut short, so the record may lack the last of it."
                self._live_record.warn("cut_short", message)

    def await_reader(self) -> None:
        self._until(lambda: self._flushed or self._impatient or not self._drained)

    def await_followers(self, hooks: Hooks, progress: ShowProgress) -> None:
        """Those that pass the finished record on."""
        workers = self._loop.workers
        workers.finish_followers()
        with progress() as self._show:
            if not self._until(lambda: not workers.following and not hooks.busy):
                workers.dismiss()

    def _until(self, done: Callable[[], bool]) -> bool:
        while not done():
            self._loop.systemd.stopping("finishing the record")
            told_to_end = self._terminated or self._impatient
            if told_to_end and time.monotonic() - self._began_s > _DATASET_TIMEOUT_S:
                self._loop.workers.dismiss("provenance")
            match message := self._inbox.take(1.0):
                case Signalled() | ControlRequest() if self._nodes:
                    self._nodes.hear_late(message)
                case Signalled(number):
                    self._impatient |= number in ENDING_SIGNALS
                    if number == signal.SIGINT and time.monotonic() - self._began_s > 1:
                        return False  # an earlier one was meant for the script
                case ControlRequest(action, answer):
                    answer(Reply("the run is ending already", action.startswith(("stop", "kill"))))
                    if action == "kill":
                        return False
                case Progress(label, done_bytes, total_bytes):
                    self._show(label, done_bytes, total_bytes)
                case ("drained", bytes(tail)):
                    self._drained, self.tail = True, tail.decode(errors="replace")
                case ("flushed",):
                    self._flushed = True
                case _:
                    self._loop.hear(message)
        return True


def _returncode(run_state: RunState) -> int | None:
    """The child's; but for a shell or launcher that a stop killed, that of its trainers."""
    child, stop, exit_codes = run_state.child, run_state.stop, run_state.exit_codes
    if stop is None or not stop.trainers or child in stop.trainers:
        return exit_codes.get(child)
    known = stop.trainer_codes | exit_codes
    codes = [known[pid] for pid in stop.trainers if pid in known]
    return next(filter(None, codes), 0) if codes else exit_codes.get(child)


def _decision(
    run: Started, loop: Loop, code: int | None, tail: str, oom: OomEvidence, answering: int | None
) -> tuple[State, Reason | None]:
    if loop.run_state.cause:
        return loop.run_state.cause
    if code is None:
        return "failed", Reason("exit", "the script ended, but its exit status could not be had")
    number: int | None = -code if -code in ENDING_SIGNALS else None
    if answering and not (answering == signal.SIGHUP and code == 0):  # which it may have ignored
        number = answering
    if number == signal.SIGINT:
        return "interrupted", Reason("user", "Ctrl-C was pressed")
    if number:
        return "interrupted", Reason("signal", f"ended by {signal.Signals(number).name}")
    if code == 0:
        return "completed", None
    killed = suggests_kill(code, tail)
    reason = diagnose(
        code,
        redact_text(tail, run.job.command),  # before a quotation is cut, which could hide a secret
        oom_killed=killed
        and (bool(run.cgroup and run.cgroup.oom_killed()) or oom.killed(loop.last_pids)),
        shm_free_bytes=_shm_free_bytes(),
        gpu_lost=any(gpu.lost for gpu in loop.readings.gpus),
    )
    return "failed", reason


def _shm_free_bytes() -> int | None:
    with suppress(OSError):
        space = os.statvfs("/dev/shm")
        return space.f_bavail * space.f_frsize
    return None


def _finish_record(run: RunFolder, live_record: LiveRecord, ending: AttemptResult) -> Manifest:
    live_record.manifest = final_manifest(
        run, replace(live_record.manifest, peaks=live_record.peaks), ending
    )
    status = replace(
        live_record.status(),
        elapsed_s=round(ending.duration_s, 1),
        ram_bytes=None,
        cpu_percent=None,
    )
    event = ended_event(live_record.manifest)
    try:
        live_record.recorder.finish(live_record.manifest, status, event)
    except OSError as error:
        live_record.console.warn(f"warning: cannot write {run.manifest_file}: {error.strerror}.")
    live_record.tell_listeners(event)
    return live_record.manifest
