"""What the tree is doing: running, paused, parked, or being stopped.

A pause: freezing the tree, saying so, and counting the time.
"""

import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from guard.core import procfs
from guard.core.units import format_duration
from guard.policy.readings import URGENT_STOP_S, Decision, Readings
from guard.process import tree
from guard.process.shutdown import OtherNodes, Shutdown
from guard.process.terminal import Terminal
from guard.process.tree import Tree
from guard.runs.records import Reason, State
from guard.supervisor.parking import Parking
from guard.supervisor.recorder import LiveRecord
from guard.supervisor.start import Started
from guard.supervisor.workers import Workers

_REPRIEVE_S = 5.0
_REFREEZE_EVERY_S = 1.0  # in case someone else continues a process

_BY_HAND = Reason("user", "guard pause was run", "Carry on with: guard resume")
BY_TERMINAL = Reason("user", "suspended from its terminal")


class Pause:
    def __init__(self, tree: Tree, terminal: Terminal, live_record: LiveRecord) -> None:
        self._tree, self._terminal, self._live_record = tree, terminal, live_record
        self._frozen_at_s: float | None = None
        self._began_s = self._accounted_s = self._awake_until_s = 0.0
        self.cause: Reason | None = None

    @property
    def frozen(self) -> bool:
        return self._frozen_at_s is not None

    @property
    def reprieved(self) -> bool:
        return time.monotonic() < self._awake_until_s

    def set_frozen(self, frozen: bool) -> None:
        now_s = time.monotonic()
        if not frozen:
            if self.frozen:
                self._tree.unpause()
            self._frozen_at_s = None
        elif self._frozen_at_s is None or now_s - self._frozen_at_s >= _REFREEZE_EVERY_S:
            self._tree.pause()
            self._frozen_at_s = now_s
            self._terminal.reclaim(now=True)  # a frozen child cannot pass on a Ctrl-C

    def reprieve(self) -> None:
        """Let the tree run for a moment, so that it can answer a Ctrl-C."""
        self._awake_until_s = time.monotonic() + _REPRIEVE_S

    def end_reprieve(self) -> None:
        self._awake_until_s = 0.0

    def account(self) -> None:
        """Bring the time spent paused up to now."""
        now_s = time.monotonic()
        if self.cause:
            self._live_record.paused_s += now_s - self._accounted_s
        self._accounted_s = now_s

    def hand_over(self) -> None:
        """A stop has begun, and from here on it decides what runs."""
        self.account()
        self.cause = self._frozen_at_s = None

    def announce(self, cause: Reason | None, state: State) -> None:
        """Record the foremost cause of the pause, or that it is over."""
        if cause == self.cause:
            return
        self.account()
        live_record, was_paused, self.cause = self._live_record, self.cause is not None, cause
        if cause is None:
            message = f"resumed after {format_duration(time.monotonic() - self._began_s)}"
            live_record.change_state("running", None)
            live_record.event("resumed", message)
            live_record.console.info(f"{message}.")
            return
        if not was_paused:
            self._began_s = time.monotonic()
        live_record.change_state(state, cause)
        live_record.event(state, cause.message, cause.kind)
        if cause.advice:
            live_record.console.warn(f"{state}: {cause.message}. {cause.advice}")


class StopCause(NamedTuple):
    """Why guard stopped the run."""

    state: State
    reason: Reason


class RunState:
    """Only the loop's thread calls this."""

    def __init__(
        self,
        run: Started,
        live_record: LiveRecord,
        workers: Workers,
        readings: Readings,
        post: Callable[[object], None],
    ) -> None:
        self._run, self._live_record, self._workers, self._post = run, live_record, workers, post
        self._readings, self._decision = readings, Decision()
        self._limits = run.manifest.limits
        self._stop_once_restored: StopCause | None = None
        self.child = run.keeper.child_pid
        self.tree = Tree(run.keeper.roots)
        self.terminal = Terminal(run.streams, self.child)
        self.pause = Pause(self.tree, self.terminal, live_record)
        self.parking = Parking(run, post)
        self.paused_by_hand = self.awaiting_foreground = self.folder_saving = False
        self.others = OtherNodes()
        self.stop: Shutdown | None = None
        self.cause: StopCause | None = None
        self.exit_codes: dict[int, int] = {}  # of the child and, in a stop, of the trainers

    @property
    def ending(self) -> bool:
        return self.stop is not None or self._stop_once_restored is not None

    def follow(self, decision: Decision) -> None:
        self._decision = decision
        if decision.stop:
            self.begin_stop(StopCause("stopped", decision.stop))
        if not self.stop:
            self._follow_parking()
        if self.stop:
            self._advance(self.stop)
        else:
            self.hold()
        self.parking.answer_if_settled()
        self.terminal.reclaim()

    def hold(self, *more: Reason) -> None:
        decision, parking, was_paused = self._decision, self.parking, self.pause.cause is not None
        if decision.no_room:
            self.pause.end_reprieve()
        self.awaiting_foreground = self.awaiting_foreground and self.terminal.in_background
        causes = [*parking.causes, *decision.pause_reasons, *more]
        causes += [_BY_HAND] * self.paused_by_hand + [BY_TERMINAL] * self.awaiting_foreground
        # Freezing before measuring kept the worst overshoot to 35 MiB, against 282 the other way.
        frozen = decision.confirm_ram or (bool(causes) and not self.pause.reprieved)
        self.pause.set_frozen(frozen and not parking.needs_tree_running)
        self.pause.announce(causes[0] if causes else None, "parked" if parking.parked else "paused")
        if causes and not was_paused:
            self._readings.several_ranks = tree.has_several_ranks(self.tree.pids())

    def begin_stop(self, cause: StopCause) -> None:
        if self.ending:
            return
        if self.parking.active:  # it cannot save while its tensors are off the card
            self._stop_once_restored = cause
            self.parking.give_up()
        else:
            self._stop(cause)

    def kill(self, cause: StopCause, why: str) -> None:
        (self.stop or self._stop(self._stop_once_restored or cause)).kill(why)

    def on_exit(self, pid: int, code: int) -> None:
        if pid == self.child or (self.stop and pid in self.stop.trainers):
            self.exit_codes[pid] = code
            if not self.stop:
                self._stop(None)

    def _follow_parking(self) -> None:
        parking, cause = self.parking, self._stop_once_restored
        parking.advance(self._readings, self.tree.pids)
        if self._run.cgroup:
            self._run.cgroup.enforce_max_ram(parking.ram_counts)
        if parking.broken:
            self.kill(StopCause("failed", Reason("parking", parking.broken)), "it can never go on")
        elif cause and parking.lacks_room:
            self.kill(cause, "it is parked, and its VRAM is not free for it to save")
        elif cause and not parking.active:
            self._stop(cause)

    def _stop(self, cause: StopCause | None) -> Shutdown:
        """With no cause, the child has ended by itself and only its leftovers are swept."""
        stop = self.stop = Shutdown(
            self.tree,
            grace_s=self._limits.grace_s,
            patterns=self._run.manifest.search.pattern,
            ignore=self._run.manifest.search.ignore,
            wake=lambda: self._post(None),
            report=self._on_stop_step,
        )
        self.pause.hand_over()
        if cause and self.child not in self.exit_codes and procfs.running(self.child):
            self.cause = cause
            stop.ask(self.child, signal.Signals[f"SIG{self._limits.stop_signal}"])
            self._run.keeper.tell("hurry")
            self._workers.hurry()
            self._live_record.change_state("stopping", cause.reason)
            self._live_record.event("stopping", cause.reason.message, cause.reason.kind)
            self._live_record.console.warn(f"stopping: {cause.reason.message}.")
        self.terminal.reclaim(now=True)
        return stop

    def _advance(self, stop: Shutdown) -> None:
        stop.folder_saving, stop.others = self.folder_saving, self.others
        if no_room := self._decision.no_room:
            stop.kill(f"there is no room to save: {no_room.message}")
        elif self._decision.urgent:
            stop.within(URGENT_STOP_S)
        stop.advance()
        if stop.abandoned:
            message = f"the script ended and left {stop.abandoned} running, which guard stopped."
            self._live_record.warn("abandoned", f"{message} For `&` in a shell script, add `wait`.")

    def _on_stop_step(self, step: str, message: str) -> None:
        if step == "unkillable":
            self._live_record.warn(step, message)
            return
        self._live_record.event(step, message)
        if step == "signal":
            self._run.keeper.tell("asked")
        elif step == "killed" and self._run.cgroup:
            self._run.cgroup.kill()
        if step in ("waiting", "killed"):
            self._live_record.console.info(f"{message}.")
