"""Whether a run is running, paused, parked or stopping, and the moves from one to another."""

import signal
import time
from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from guard.core import procfs
from guard.core.units import format_duration
from guard.policy.readings import URGENT_STOP_S, Decision, Holding, Readings
from guard.process.save_wait import BEFORE_KILL
from guard.process.shutdown import OtherNodes, Shutdown
from guard.process.terminal import Terminal
from guard.process.tree import Tree, has_several_ranks
from guard.runs.command_line import line_for
from guard.runs.records import Reason, State
from guard.runs.run import RunFolder
from guard.supervisor.isolation import ErrorBoundary
from guard.supervisor.messages import Post, Recheck
from guard.supervisor.parking import Parking
from guard.supervisor.recorder import LiveRecord
from guard.supervisor.snapshots import Snapshots
from guard.supervisor.start import StartedAttempt
from guard.supervisor.workers import Workers

BRIEF_RUN_S = 5.0
_REPEAT_SIGSTOP_S = 1.0  # in case someone else continues a process
_RECENT_S = BEFORE_KILL.gap_s  # of active time: the longest gap between the files of a save

_PAUSED_BY_HAND = Reason("user", "guard pause was run")
PAUSED_BY_TERMINAL = Reason("user", "suspended from its terminal")


class Pause:
    """Pauses and unpauses the tree, records why, and counts the time.

    The signals and the record are separate: the tree is also paused, unrecorded, for the moment
    that a measurement of RAM takes, and a paused run's tree may run briefly to answer a Ctrl-C.
    The short pauses of a hold are counted, but not recorded one by one.
    """

    def __init__(self, tree: Tree, terminal: Terminal, run: RunFolder, record: LiveRecord) -> None:
        self._tree, self._terminal, self._run, self._record = tree, terminal, run, record
        self._sigstop_at_s: float | None = None
        self._began_s = self._counted_to_s = self._brief_run_until_s = 0.0
        self._is_in_short_pause = False
        self._recent = deque[tuple[float, float]]()  # `active_s` and `paused_s` as each began
        self.reason: Reason | None = None  # as recorded

    @property
    def tree_paused(self) -> bool:
        return self._sigstop_at_s is not None

    @property
    def in_brief_run(self) -> bool:
        return time.monotonic() < self._brief_run_until_s

    def set_tree_paused(self, paused: bool, *, is_short: bool = False) -> None:
        self.count_time()
        now_s, self._is_in_short_pause = time.monotonic(), paused and is_short
        if not paused:
            if self.tree_paused:
                if self._terminal.needs_foreground:  # or a read that it was in would fail
                    self._terminal.lend()
                self._tree.unpause()
            self._sigstop_at_s = None
        elif self._sigstop_at_s is None or now_s - self._sigstop_at_s >= _REPEAT_SIGSTOP_S:
            self._tree.pause()
            if not self.tree_paused:
                self._note_beginning()
            self._sigstop_at_s = now_s
        if paused:
            self._terminal.reclaim(now=True)  # a paused child cannot pass on Ctrl-C or Ctrl-Z

    def _note_beginning(self) -> None:
        active_s = self._record.active_s
        self._recent.append((active_s, self._record.paused_s))
        while self._recent[0][0] < active_s - _RECENT_S:
            self._recent.popleft()

    def begin_brief_run(self) -> None:
        """Let the tree run for a few seconds despite a pause, so that it can answer a Ctrl-C."""
        self._brief_run_until_s = time.monotonic() + BRIEF_RUN_S

    def end_brief_run(self) -> None:
        self._brief_run_until_s = 0.0

    def count_time(self) -> None:
        """Bring the record's time spent paused up to now."""
        now_s = time.monotonic()
        if self.reason or self._is_in_short_pause:
            self._record.paused_s += now_s - self._counted_to_s
            self._record.held_s += 0.0 if self.reason else now_s - self._counted_to_s
        self._counted_to_s = now_s

    def end_for_stop(self) -> float:
        """End the pause without a signal: from now on, the `Shutdown` decides what runs.

        Returns how long the run has lately been paused, which is no part of a gap in a save.
        """
        self.count_time()
        paused_s = self._record.paused_s - self._recent[0][1] if self._recent else 0.0
        self.reason = self._sigstop_at_s = self._record.holding = None
        self._is_in_short_pause = False
        return paused_s

    def set_holding(self, holding: Holding | None) -> None:
        """Record the hold, with an event as it begins and ends."""
        record = self._record
        before, record.holding = record.holding, holding
        if holding and not before:
            message = f"holding {holding.what}, with short pauses"
            record.event("holding", message, "gpu_temp")
            record.console.info(f"{message}.")
        elif before and not holding:
            message = f"no longer holding {before.what}: it needs no more pauses"
            record.event("released", message, "gpu_temp")
            record.console.info(f"{message}.")

    def set_reason(self, reason: Reason | None, state: State) -> None:
        """Record the main reason for the pause or, given None, that it is over."""
        if reason == self.reason:
            return
        self.count_time()
        record, was_paused, self.reason = self._record, self.reason is not None, reason
        if reason is None:
            message = f"resumed after {format_duration(time.monotonic() - self._began_s)}"
            record.change_state("running", None)
            record.event("resumed", message)
            record.console.info(f"{message}.")
            return
        if not was_paused:
            self._began_s = time.monotonic()
        if reason.kind == "user" and reason != PAUSED_BY_TERMINAL:
            reason = replace(reason, advice=f"Carry on with: {line_for('resume', self._run)}")
        record.change_state(state, reason)
        record.event(state, reason.message, reason.kind)
        if reason.advice:
            record.console.warn(f"{state}: {reason.message}. {reason.advice}")


class StopCause(NamedTuple):
    """Why guard stops a run, and the state that the run will end in."""

    state: State
    reason: Reason


class RunState:
    """Carries out decisions and requests on a run's tree. Only the loop's thread calls it."""

    def __init__(
        self,
        started: StartedAttempt,
        record: LiveRecord,
        workers: Workers,
        snapshots: Snapshots,
        post: Post,
    ) -> None:
        self.snapshots = snapshots
        self._started, self._record, self._workers, self._post = started, record, workers, post
        self._limits = started.manifest.limits
        self._errors = ErrorBoundary(post)
        self._decision = Decision()
        self._stop_once_restored: StopCause | None = None
        self.child = started.keeper.child_pid
        self.is_attached = started.job.attachment is not None
        self._has_left = False
        self.tree = started.keeper.tree
        self.terminal = Terminal(started.streams, self.child)
        self.pause = Pause(self.tree, self.terminal, started.folder, record)
        self.parking = Parking(started, post)
        self.paused_by_hand = False
        self.awaiting_foreground = False  # the child needs the terminal, which guard lacks
        self.folder_saving = False  # a checkpoint of several files is being written
        self.several_ranks = False  # as found when the last pause began
        self.other_nodes = OtherNodes()
        self.shutdown: Shutdown | None = None
        self.stop_cause: StopCause | None = None  # None if the child ended by itself
        self.returncodes: dict[int, int | None] = {}  # of the child and, in a stop, of the trainers

    @property
    def ending(self) -> bool:
        return self._has_left or self.shutdown is not None or self._stop_once_restored is not None

    @property
    def ended(self) -> bool:
        return self._has_left or (self.shutdown is not None and self.shutdown.done)

    def apply(self, decision: Decision, readings: Readings) -> None:
        """Pause, unpause or stop the tree as decided, and advance what is under way."""
        if self._has_left:
            return
        self._decision = decision
        if decision.stop:
            self.begin_stop(StopCause("stopped", decision.stop))
        if not self.shutdown:
            with self._errors.around("parking"):
                self._advance_parking(readings)
        if self.shutdown:
            self._advance_shutdown(self.shutdown)
        else:
            self.update_pause()
        self.parking.answer_if_settled()
        self.terminal.reclaim()

    def update_pause(self, *more_reasons: Reason) -> None:
        """Pause the tree if anything calls for that, and unpause it if nothing does."""
        decision, parking, pause = self._decision, self.parking, self.pause
        if decision.no_room:
            pause.end_brief_run()
        self.awaiting_foreground = self.awaiting_foreground and self.terminal.in_background
        reasons = [*parking.reasons, *decision.pause_reasons, *more_reasons]
        if self.paused_by_hand:
            reasons.append(_PAUSED_BY_HAND)
        if self.awaiting_foreground:
            reasons.append(PAUSED_BY_TERMINAL)
        # Pausing before measuring kept the worst overshoot to 35 MiB, against 282 the other way.
        # But even so short a pause would put an attached process in its shell's background.
        is_measured = decision.confirm_ram and not self.is_attached
        paused = is_measured or (bool(reasons) and not pause.in_brief_run)
        held = bool(decision.holding and decision.holding.is_pausing) and not pause.in_brief_run
        is_short = held and not paused
        pause.set_tree_paused(
            (paused or held) and not parking.needs_tree_running, is_short=is_short
        )
        pause.set_holding(decision.holding)
        was_paused = pause.reason is not None
        pause.set_reason(reasons[0] if reasons else None, "parked" if parking.parked else "paused")
        if reasons and not was_paused:
            self.several_ranks = has_several_ranks(self.tree.pids())

    def begin_stop(self, cause: StopCause) -> None:
        """Begin a graceful stop, unless the run is ending already."""
        if self.ending:
            return
        if self.parking.active:  # it cannot save while its tensors are off the card
            self._stop_once_restored = cause
            self.parking.restore_now()
        else:
            self._begin_shutdown(cause)

    def kill(self, cause: StopCause, why: str) -> None:
        """Kill the tree now. `cause` counts only if no stop had begun."""
        cause = self._stop_once_restored or cause
        (self.shutdown or self._begin_shutdown(cause, may_save=False)).kill(why)

    def leave(self, cause: StopCause | None) -> None:
        """End the attempt with all of an attached tree running, even in the middle of a stop."""
        if self.ended:
            return
        self._has_left, self.stop_cause = True, cause
        if self.shutdown:
            self.shutdown.done = True
        self.tree.unpause()
        self.pause.set_reason(None, "running")

    def on_exit(self, pid: int, returncode: int | None) -> None:
        if self.is_attached:
            if not self.shutdown:  # what it left running is not guard's to end
                self.leave(None)
        elif pid == self.child or (self.shutdown and pid in self.shutdown.trainers):
            self.returncodes[pid] = returncode
            if not self.shutdown:
                self._begin_shutdown(None)

    def _advance_parking(self, readings: Readings) -> None:
        parking, cause = self.parking, self._stop_once_restored
        parking.advance(readings, self.tree.pids)
        if self._started.cgroup:
            self._started.cgroup.enforce_max_ram(parking.ram_counts)
        if parking.broken:
            self.kill(StopCause("failed", Reason("parking", parking.broken)), "it can never go on")
        elif cause and parking.cannot_restore:
            self.kill(cause, "it is parked, and its VRAM is not free for it to save")
        elif cause and not parking.active:
            self._begin_shutdown(cause)

    def _begin_shutdown(self, cause: StopCause | None, *, may_save: bool = True) -> Shutdown:
        """With no cause, the child has ended by itself, and only what it left running is ended."""
        if cause:  # before all else: a tree can gain 18 MiB in each millisecond that this takes
            self.pause.set_tree_paused(True)
        shutdown = self.shutdown = Shutdown(
            self.tree,
            self._started.folder.path,
            grace_s=self._limits.grace_s,
            patterns=self._started.manifest.search.globs,
            ignore=self._started.manifest.search.ignore,
            wake=lambda: self._post(Recheck()),
            report=self._on_shutdown_step,
        )
        paused_s = self.pause.end_for_stop()
        if cause and self.child not in self.returncodes and procfs.running(self.child):
            self.stop_cause = cause
            number = signal.Signals[f"SIG{self._limits.stop_signal}"]
            shutdown.begin(self.child, number, paused_s=paused_s)
            if may_save and not self._decision.no_room:
                with self._errors.around("the request for a snapshot"):
                    shutdown.await_snapshot(self.snapshots.before_stop(cause.reason))
            self._started.keeper.tell("hurry")
            self._workers.hurry()
            self._record.change_state("stopping", cause.reason)
            self._record.event("stopping", cause.reason.message, cause.reason.kind)
            self._record.console.warn(f"stopping: {cause.reason.message}.")
        self.terminal.reclaim(now=True)
        return shutdown

    def _advance_shutdown(self, shutdown: Shutdown) -> None:
        shutdown.folder_saving, shutdown.others = self.folder_saving, self.other_nodes
        if no_room := self._decision.no_room:
            shutdown.kill(f"there is no room to save: {no_room.message}")
        elif self._decision.urgent:
            shutdown.kill_within(URGENT_STOP_S)
        shutdown.advance()
        if left := shutdown.leftover_names:
            message = f"the script ended and left {left} running, which guard stopped."
            self._record.warn("abandoned", f"{message} For `&` in a shell script, add `wait`.")

    def _on_shutdown_step(self, step: str, message: str) -> None:
        """Called from the middle of a step of the `Shutdown`, which an exception would undo."""
        with self._errors.around("the report of a stop"):
            if step == "signal":
                self._started.keeper.tell("asked")
            elif step == "killed" and self._started.cgroup:
                self._started.cgroup.kill()
            if step == "unkillable":
                self._record.warn(step, message)
            else:
                self._record.event(step, message)
            if step in ("waiting", "killed"):
                self._record.console.info(f"{message}.")
