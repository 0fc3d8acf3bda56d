"""What the tree is doing: running, paused, parked, or being stopped."""

import signal
from collections.abc import Callable
from typing import NamedTuple

from guard.core import procfs
from guard.policy.readings import URGENT_STOP_S, Readings, Verdict
from guard.runs.records import Reason, State
from guard.supervisor import roles
from guard.supervisor.crew import Crew
from guard.supervisor.journal import Journal
from guard.supervisor.launch import Launched
from guard.supervisor.parking import Parking
from guard.supervisor.pausing import Pause
from guard.supervisor.stopping import Others, Stop
from guard.supervisor.terminal import Terminal
from guard.supervisor.tree import Tree

_BY_HAND = Reason("user", "guard pause was run", "Carry on with: guard resume")
BY_TERMINAL = Reason("user", "suspended from its terminal")


class Cause(NamedTuple):
    """Why guard stopped the run."""

    state: State
    reason: Reason


class Course:
    """Only the loop's thread calls this."""

    def __init__(
        self,
        run: Launched,
        journal: Journal,
        crew: Crew,
        readings: Readings,
        post: Callable[[object], None],
    ) -> None:
        self._run, self._journal, self._crew, self._post = run, journal, crew, post
        self._readings, self._verdict = readings, Verdict()
        self._limits = run.manifest.limits
        self._stop_once_restored: Cause | None = None
        self.child = run.keeper.child_pid
        self.tree = Tree(run.keeper.roots)
        self.terminal = Terminal(run.streams, self.child)
        self.pause = Pause(self.tree, self.terminal, journal)
        self.parking = Parking(run, post)
        self.paused_by_hand = self.awaiting_foreground = self.folder_saving = False
        self.others = Others()
        self.stop: Stop | None = None
        self.cause: Cause | None = None
        self.exit_codes: dict[int, int] = {}  # of the child and, in a stop, of the trainers

    @property
    def ending(self) -> bool:
        return self.stop is not None or self._stop_once_restored is not None

    def follow(self, verdict: Verdict) -> None:
        self._verdict = verdict
        if verdict.stop:
            self.begin_stop(Cause("stopped", verdict.stop))
        if not self.stop:
            self._follow_parking()
        if self.stop:
            self._advance(self.stop)
        else:
            self.hold()
        self.parking.answer_if_settled()
        self.terminal.reclaim()

    def hold(self, *more: Reason) -> None:
        verdict, parking, was_paused = self._verdict, self.parking, self.pause.cause is not None
        if verdict.no_room:
            self.pause.end_reprieve()
        self.awaiting_foreground = self.awaiting_foreground and self.terminal.in_background
        causes = [*parking.causes, *verdict.holds, *more]
        causes += [_BY_HAND] * self.paused_by_hand + [BY_TERMINAL] * self.awaiting_foreground
        # Freezing before measuring kept the worst overshoot to 35 MiB, against 282 the other way.
        frozen = verdict.confirm_ram or (bool(causes) and not self.pause.reprieved)
        self.pause.set_frozen(frozen and not parking.needs_tree_running)
        self.pause.announce(causes[0] if causes else None, "parked" if parking.parked else "paused")
        if causes and not was_paused:
            self._readings.several_ranks = roles.several_ranks(self.tree.pids())

    def begin_stop(self, cause: Cause) -> None:
        if self.ending:
            return
        if self.parking.active:  # it cannot save while its tensors are off the card
            self._stop_once_restored = cause
            self.parking.give_up()
        else:
            self._stop(cause)

    def kill(self, cause: Cause, why: str) -> None:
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
            self.kill(Cause("failed", Reason("parking", parking.broken)), "it can never go on")
        elif cause and parking.lacks_room:
            self.kill(cause, "it is parked, and its VRAM is not free for it to save")
        elif cause and not parking.active:
            self._stop(cause)

    def _stop(self, cause: Cause | None) -> Stop:
        """With no cause, the child has ended by itself and only its leftovers are swept."""
        stop = self.stop = Stop(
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
            self._crew.hurry()
            self._journal.change_state("stopping", cause.reason)
            self._journal.event("stopping", cause.reason.message, cause.reason.kind)
            self._journal.voice.say(f"stopping: {cause.reason.message}.")
        self.terminal.reclaim(now=True)
        return stop

    def _advance(self, stop: Stop) -> None:
        stop.folder_saving, stop.others = self.folder_saving, self.others
        if no_room := self._verdict.no_room:
            stop.kill(f"there is no room to save: {no_room.message}")
        elif self._verdict.urgent:
            stop.within(URGENT_STOP_S)
        stop.advance()
        if stop.abandoned:
            message = f"the script ended and left {stop.abandoned} running, which guard stopped."
            self._journal.warn("abandoned", f"{message} For `&` in a shell script, add `wait`.")

    def _on_stop_step(self, step: str, message: str) -> None:
        if step == "unkillable":
            self._journal.warn(step, message)
            return
        self._journal.event(step, message)
        if step == "signal":
            self._run.keeper.tell("asked")
        elif step == "killed" and self._run.cgroup:
            self._run.cgroup.kill()
        if step in ("waiting", "killed"):
            self._journal.voice.mention(f"{message}.")
