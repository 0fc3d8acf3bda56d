"""Stopping a process tree without losing a save.

SIGTERM to a whole group kills the data loader's workers first, and the trainer's emergency save is
lost with them. So a stop goes in steps:

1. Freeze the shells, so that no next command starts.
2. Wait for the agent's snapshot, if one is asked for. The trainers then take no further step.
3. Wait until the run's other nodes are ready.
4. Signal only the trainers, those with a handler first, and wait out the grace.
5. Send SIGTERM to what is left.
6. Kill what outlives that.

Each signal waits for a save that is under way, and all that the save may need runs meanwhile.
"""

import math
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from guard.core import procfs
from guard.process.pipes import SpareReader, fed_by_pipes
from guard.process.roles import Roles, assign_roles, handles, program_name, subtree
from guard.process.running_clock import RunningClock
from guard.process.save_wait import BEFORE_KILL, LONGEST_SAVE_S, before_signal
from guard.process.save_watcher import SaveFinder, SaveWatcher
from guard.process.tree import Tree, open_pidfd, send

if TYPE_CHECKING:
    from guard.process.snapshot_request import SnapshotRequest
    from guard.runs.nodes import Phase

_OWN_EXIT_S = 1.0  # for leftovers to exit by themselves, as readers and resource trackers will
_LAUNCHER_PAUSE_S = 1.0  # by then, a rank with no handler has died
_LEFTOVER_GRACE_S = 5.0
HOLD_S = 2.0  # a trainer that outlives its signal by this long no longer waits after its snapshot
_URGENT_STEP_WAIT_S = 1.0  # for a step to end, in a stop that has a deadline
_SILENT_WAIT_S = 2.0
_UNKILLABLE_S = 30.0
_POLL_S = 0.05
_MAX_NAMED = 5


class OtherNodes(NamedTuple):
    """Whether any other node of the run is in each of these states."""

    unready: bool = False  # not yet paused for this stop
    saving: bool = False  # finishing the save that was under way
    training: bool = False
    writing: bool = False


class Shutdown:
    """One stop, as a state machine. `advance` moves it on, and never blocks.

    A thread watches the trainers' exits, and calls `wake` whenever `advance` is due.
    `report` gets each event's name and message.
    """

    def __init__(
        self,
        tree: Tree,
        run_path: Path,
        *,
        grace_s: float,
        patterns: Sequence[str],
        ignore: Sequence[str],
        wake: Callable[[], None],
        report: Callable[[str, str], None],
    ) -> None:
        self._tree, self._grace_s, self._report = tree, grace_s, report
        self._clock = RunningClock(max_lag_s=LONGEST_SAVE_S)
        self._step: Callable[[], None] = self._end_leftovers
        self._step_began_s = self._clock.now_s
        self._grace_ends_s = math.inf
        self._deadline_s = math.inf  # by the wall clock
        self._signal = signal.SIGTERM
        self._members: dict[int, procfs.Stat] = {}  # when the stop began
        self._roles = Roles([], [], [], [])
        self._signalled: set[int] = set()
        self._swept: set[int] = set()
        self._readers: set[int] = set()  # at the last sweep
        self._frozen: set[int] = set()  # until they are killed
        self._paused_launchers: list[int] = []
        self._pidfds: list[int] = []
        self._spare_reader = SpareReader([], [])
        finder = SaveFinder(run_path, patterns, ignore)
        self._saves = SaveWatcher(tree, self._clock, finder, before_signal(grace_s))
        self._snapshot: SnapshotRequest | None = None
        self._snapshot_wait_s = 0.0  # it is part of the grace
        self._has_reported_wait = self._has_reported_snapshot = False
        self.folder_saving = False  # set by the caller: the tracker sees a save that lacks a part
        self.others = OtherNodes()
        self.phase: Phase = "trained"  # for the other nodes of the run
        self.trainer_codes: dict[int, int] = {}
        self.leftover_names = ""  # names what a script left running when it exited
        self.done = False
        threading.Thread(target=self._watch_exits, args=(wake,), daemon=True).start()

    def begin(
        self, child: int | None, number: signal.Signals, *, paused_s: float, signalled: bool = False
    ) -> None:
        """Pause the tree, which has been paused for `paused_s`, and pick the trainers.

        They will get signal `number`, unless they have been `signalled` already. Without this
        call, a stop only ends the processes that an exited child left behind.
        """
        self._saves.start_wait(before_signal(self._grace_s), paused_s=paused_s)
        self._saves.pause_tree()
        self._signal, members = number, self._tree.members()
        self._members, self._roles = members, assign_roles(members, child, number)
        self._pidfds = [fd for pid in self.trainers if (fd := open_pidfd(pid)) is not None]
        # A trainer may close the pipe from a helper of its own, and expect the helper to die of it.
        helpers = {pid for trainer in self.trainers for pid in subtree(trainer, members)[1:]}
        writers = [pid for pid in members if pid not in helpers or handles(pid, number)]
        self._spare_reader = SpareReader(writers, members)
        self._freeze(self._roles.shells)
        self._signalled = set(self._next_to_signal() if signalled else ())
        self.phase = "stopping"
        self._enter(self._let_save_finish)

    def await_snapshot(self, request: "SnapshotRequest | None") -> None:
        """Call just after `begin`, to put the signal off until the request has been answered."""
        if request:
            self._snapshot = request
            self._enter(self._await_snapshot)

    @property
    def trainers(self) -> list[int]:
        return self._roles.trainers

    @property
    def was_needless(self) -> bool:
        """Whether all of the job ended by itself, unsignalled, while a snapshot was awaited."""
        was_awaited = self._snapshot is not None and self._snapshot.number is not None
        has_more = self._roles.shells or self._roles.wrappers
        return was_awaited and not (self._signalled or has_more or self._living(self.trainers))

    @property
    def killing(self) -> bool:
        return self._step == self._kill

    @property
    def writing(self) -> bool:
        """Whether a save is under way."""
        return self._saves.wait.is_under_way(self._clock.now_s)

    def kill_within(self, seconds: float) -> None:
        """Kill the tree in `seconds` at the latest, even in the middle of a save."""
        self._deadline_s = min(self._deadline_s, time.monotonic() + seconds)

    def kill(self, why: str) -> None:
        if not self.killing and not self.done:
            self._tree.kill()
            self._report("killed", f"killed what was left: {why}")
            self.phase = "trained"
            self._enter(self._kill)

    def advance(self) -> None:
        self._note_exits()
        if self._tree.empty():
            self.done = True
            return
        members = {} if self.killing else self._tree.members()
        self._clock.tick(members, is_writing=bool(self._saves.wait.writers))
        self._saves.observe()
        if time.monotonic() >= self._deadline_s and not self.killing:
            self.kill("there was no more time")
        else:
            self._send(signal.SIGSTOP, self._frozen)  # Slurm and systemd continue what they signal
            self._step()

    def _enter(self, step: Callable[[], None]) -> None:
        self._step, self._step_began_s = step, self._clock.now_s

    @property
    def _in_step_s(self) -> float:
        return self._clock.now_s - self._step_began_s

    @property
    def _has_time_to_wait(self) -> bool:
        """Waiting takes at most half of the time to the deadline: the rest is the trainers'."""
        return self._in_step_s < min(LONGEST_SAVE_S, self._deadline_s - time.monotonic())

    def _await_snapshot(self) -> None:
        """The tree stays paused unless there turns out to be a trainer to ask."""
        request = self._snapshot
        assert request
        is_urgent = self._deadline_s < math.inf
        longest_s = _URGENT_STEP_WAIT_S if is_urgent else request.patience_s + 1
        is_in_time = self._has_time_to_wait and (request.is_saving or self._in_step_s < longest_s)
        if not request.is_done and is_in_time:
            if request.number is not None or request.is_saving:
                self._unpause()
                if self._in_step_s > _SILENT_WAIT_S and not self._has_reported_snapshot:
                    self._has_reported_snapshot = True
                    self._report("waiting", "waiting for a snapshot, at the end of this step")
            return
        if not request.is_saved:
            request.withdraw()
        if request.number is not None:
            self._snapshot_wait_s = self._in_step_s
            self._saves.start_wait(before_signal(self._grace_s), paused_s=0.0)
        self._enter(self._let_save_finish)
        self._let_save_finish()

    def _let_save_finish(self) -> None:
        """Before the first signal. A wrapper runs too, unless a trainer is the one that saves."""
        if any(pid in self.trainers for pid in self._saves.wait.writers.values()):
            self._freeze(self._roles.wrappers)
        if not self._has_time_to_wait or self._save_has_ended():
            self._enter(self._await_others)
            self._await_others()
        elif not self._saves.is_tree_paused:
            self.phase = "saving"

    def _await_others(self) -> None:
        """Signal only once all nodes are paused, so that no rank sees a dead peer before that.

        A save that another node has under way may need this node's ranks, so they run during it.
        """
        if not (self._has_time_to_wait and (self.others.unready or self.others.saving)):
            self._grace_ends_s = self._clock.now_s + self._grace_s - self._snapshot_wait_s
            self._signal_trainers()
        elif self.others.saving:
            self._unpause()
            self.phase = "stopping"
        elif self.phase != "ready":
            self._saves.pause_tree()
            self.phase = "ready"

    def _signal_trainers(self) -> None:
        self.phase = "signalled"
        self._freeze(self._roles.wrappers)
        self._pause_launchers(True)
        if not self._living(self._signalled) and (pids := self._next_to_signal()):
            self._send(self._signal, pids)
            self._signalled.update(pids)
            self._report("signal", f"sent {self._signal.name} to {', '.join(map(str, pids))}")
        self._start_grace()
        self._enter(self._await_trainers)

    def _next_to_signal(self) -> list[int]:
        """The trainers with a handler, or else the rest, which those may have needed to save."""
        living = self._living(self.trainers)
        return [pid for pid in living if handles(pid, self._signal)] or living

    def _await_trainers(self) -> None:
        self._pause_launchers(self._in_step_s < _LAUNCHER_PAUSE_S)
        if self._living(self._signalled):
            if self._snapshot and self._in_step_s > HOLD_S:
                self._snapshot.withdraw()
            if self._is_overdue():
                self.kill("the grace ran out")
        elif self._living(self.trainers):
            self._saves.start_wait(before_signal(self._grace_s), paused_s=0.0)
            self._enter(self._signal_other_trainers)
        else:
            self.phase = "trained"
            # A launcher here may serve the store that other nodes' ranks use.
            if not self.others.training or self._is_overdue():
                self._send(signal.SIGKILL, [*self._roles.launchers, *self._frozen])
                self._saves.start_wait(before_signal(self._grace_s))
                self._enter(self._end_leftovers)

    def _signal_other_trainers(self) -> None:
        self._pause_launchers(True)
        if not self._living(self.trainers) or not self._has_time_to_wait or self._save_has_ended():
            self._signal_trainers()

    def _pause_launchers(self, paused: bool) -> None:
        """Launchers mostly run, since torchrun serves the store that its ranks may need to save."""
        launchers = [pid for pid in self._roles.launchers if pid not in self._frozen]
        if paused != bool(self._paused_launchers):
            self._paused_launchers = launchers if paused else []
            if paused or not self._saves.is_tree_paused:
                self._send(signal.SIGSTOP if paused else signal.SIGCONT, launchers)

    def _end_leftovers(self) -> None:
        if self._in_step_s < _OWN_EXIT_S:
            self._unpause()
        elif not self._has_time_to_wait or self._save_has_ended():
            leftovers = self._tree.pids()
            names = ", ".join(f"{program_name(pid)} ({pid})" for pid in leftovers[:_MAX_NAMED])
            self._sweep()
            self._report("swept", f"sent SIGTERM to what was left: {names}")
            if not self.trainers:
                self.leftover_names, self._grace_ends_s = names, self._clock.now_s
            self._start_grace()

    def _sweep(self) -> None:
        """Send SIGTERM once to each process, but not while another may need it to save.

        A reader is left for one more sweep after its input has ended, to finish its log.
        """
        members, earlier_readers = self._tree.members(), self._readers
        self._readers = fed_by_pipes(members)
        handlers = (pid for pid in members if handles(pid, signal.SIGTERM))
        helpers = {pid for handler in handlers for pid in subtree(handler, members)[1:]}
        due = members.keys() - self._swept - helpers - self._readers - earlier_readers
        send(signal.SIGTERM, [(pid, members[pid]) for pid in due])
        self._swept |= due
        self._enter(self._await_leftovers)

    def _await_leftovers(self) -> None:
        if self._is_overdue():
            self.kill("it outlived SIGTERM")
        elif self._in_step_s >= _OWN_EXIT_S:
            self._sweep()

    def _kill(self) -> None:
        self._tree.kill()
        if self._in_step_s > _UNKILLABLE_S:
            pids = ", ".join(map(str, self._tree.pids()))
            self._report("unkillable", f"process {pids} outlives SIGKILL: is a driver stuck?")
            self.done = True

    def _start_grace(self) -> None:
        """Let the tree answer a signal, in what is left of the grace or in a few seconds."""
        least_s = min(self._grace_s, _LEFTOVER_GRACE_S)
        self._grace_ends_s = max(self._grace_ends_s, self._clock.now_s + least_s)
        self._saves.start_wait(BEFORE_KILL)
        self._unpause()

    def _is_overdue(self) -> bool:
        """Whether the grace is over, and so is any save that was then under way, on any node."""
        late_s = self._clock.now_s - self._grace_ends_s
        if late_s < 0:
            return False
        if self._saves.wait.began_s < self._grace_ends_s:
            self._saves.start_wait(BEFORE_KILL, paused_s=0.0)
        if self.others.writing and late_s < LONGEST_SAVE_S:
            self._unpause()
            return False
        return self._save_has_ended()

    def _save_has_ended(self) -> bool:
        """Whether no save is under way, with the tree paused. While one is, the tree runs."""
        is_unfinished = self.folder_saving and self.phase != "trained"  # or nobody will finish it
        is_under_way = self._saves.is_under_way(is_unfinished=is_unfinished)
        if is_under_way:
            is_sure = self._saves.wait.has_seen_writing or is_unfinished
            if is_sure and not self._has_reported_wait:
                self._has_reported_wait = True
                if self._saves.wait.writers:
                    self._report("waiting", "waiting for the checkpoint that is being written")
                else:
                    self._report("waiting", "waiting in case the latest save has more to write")
            self._unpause()
        return is_under_way is False

    def _note_exits(self) -> None:
        """Freeze a wrapper before it goes on, and a launcher before it acts on a failed rank."""
        for pid in self.trainers:
            stat = procfs.stat(pid)
            if stat and not procfs.alive(stat):
                self.trainer_codes[pid] = os.waitstatus_to_exitcode(stat.wait_status)
        if self._living(self.trainers) != self.trainers:
            self._freeze(self._roles.wrappers)
        if any(self.trainer_codes.values()):
            self._freeze(self._roles.launchers)

    def _living(self, pids: Iterable[int]) -> list[int]:
        return [pid for pid in pids if procfs.running(pid, self._members[pid].start_ticks)]

    def _freeze(self, pids: list[int]) -> None:
        self._send(signal.SIGSTOP, set(pids) - self._frozen)
        self._frozen = self._spare_reader.frozen = self._frozen.union(pids)

    def _unpause(self) -> None:
        self._saves.unpause_tree(except_for=[*self._frozen, *self._paused_launchers])

    def _send(self, number: int, pids: Iterable[int]) -> None:
        send(number, [(pid, self._members[pid]) for pid in pids])

    def _watch_exits(self, wake: Callable[[], None]) -> None:
        while not self.done:
            exits = select.poll()
            for pidfd in self._pidfds:
                exits.register(pidfd, select.POLLIN)
            for pidfd, _ in exits.poll(_POLL_S * 1000):
                wake()  # at once, to pause the launcher before it sees the exit
                self._pidfds.remove(pidfd)
                os.close(pidfd)
            wake()
        self._spare_reader.close()
        self._saves.close()
        for pidfd in self._pidfds:
            os.close(pidfd)


def stop_tree(
    tree: Tree,
    run_path: Path,
    *,
    child: int | None,
    signal_name: str,
    signalled: bool = False,
    grace_s: float,
    patterns: Sequence[str],
    ignore: Sequence[str],
    on_begun: Callable[[], None] = lambda: None,
    ask_for_snapshot: Callable[[], "SnapshotRequest | None"] = lambda: None,
) -> None:
    """Carry out a whole `Shutdown`, for a tree that has no supervisor. Blocks until it is done.

    `on_begun` runs in a thread once the tree is paused, so that it cannot delay the signal.
    """
    if os.path.exists(run_path / ".parked"):
        _unpark_or_kill(tree, run_path)
    due = threading.Event()
    shutdown = Shutdown(
        tree,
        run_path,
        grace_s=grace_s,
        patterns=patterns,
        ignore=ignore,
        wake=due.set,
        report=lambda *_: None,
    )
    # Nobody is left to say for how long it has been paused.
    paused_s = math.inf if any(stat.state == "T" for stat in tree.members().values()) else 0.0
    number = signal.Signals[f"SIG{signal_name}"]
    shutdown.begin(child, number, paused_s=paused_s, signalled=signalled)
    shutdown.await_snapshot(None if signalled else ask_for_snapshot())
    callback = threading.Thread(target=on_begun, daemon=True)
    callback.start()
    while not shutdown.done:
        due.wait(0.2)
        due.clear()
        shutdown.advance()
    callback.join()


def _unpark_or_kill(tree: Tree, run_path: Path) -> None:
    """Without its VRAM a trainer cannot save, and would only hang in its next CUDA call."""
    import subprocess

    from guard.process import cuda_checkpoint

    tree.unpause()
    with suppress(OSError, subprocess.SubprocessError):
        command = cuda_checkpoint.command("restore", run_path)
        subprocess.run(command, capture_output=True, timeout=cuda_checkpoint.MOVE_TIMEOUT_S)
    if cuda_checkpoint.parked_file(run_path).exists():
        tree.kill()
        cuda_checkpoint.parked_file(run_path).unlink()
