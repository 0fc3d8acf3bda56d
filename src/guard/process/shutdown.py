"""Stopping a process tree without losing a save.

SIGTERM to a whole group kills the data loader's workers first, and the trainer's emergency save is
lost with them. So a stop goes in steps:

1. Let a save that is under way finish.
2. Wait until the run's other nodes are ready.
3. Signal only the trainers, and wait out the grace.
4. Send SIGTERM to what is left.
5. Kill what outlives that.
"""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from guard.checkpoints.names import is_part_of_a_save, matches
from guard.core import procfs
from guard.process.tree import Roles, Tree, assign_roles, open_pidfd, program_name, send
from guard.watch.open_files import being_written

if TYPE_CHECKING:
    from guard.runs.nodes import Phase

LONGEST_SAVE_S = 600.0  # the longest wait for a save, before the signal and again after the grace
_SAVE_TIMEOUT_S = 5.0  # a save that has not grown for this long is not waited for
# After this time and the grace, a file that grows more slowly is taken for a log (`preds.h5`).
_SLOW_SAVE_S, _SLOWEST_SAVE_BYTES_PER_S = 10.0, 1 << 20
_MAX_NAMED = 5
_FIRST_SCAN_S = 1.0  # to learn whether a save is under way, on a disk that may hang
_LAUNCHER_PAUSE_S = 1.0  # by then, a rank with no handler has died
_LEFTOVER_GRACE_S = 5.0
_UNKILLABLE_S = 30.0
_POLL_S = 0.05


class OtherNodes(NamedTuple):
    """Whether any other node of the run is in each of these states."""

    unready: bool = False  # not yet paused for this stop
    saving: bool = False  # finishing the save that was under way
    training: bool = False
    writing: bool = False


class Shutdown:
    """One stop, as a state machine. `advance` moves it on, and never blocks.

    A thread watches the files being saved and the trainers' exits, and calls `wake` whenever
    `advance` is due. `report` gets each event's name and message.
    """

    def __init__(
        self,
        tree: Tree,
        *,
        grace_s: float,
        patterns: Sequence[str],
        ignore: Sequence[str],
        wake: Callable[[], None],
        report: Callable[[str, str], None],
    ) -> None:
        self._tree, self._grace_s, self._report = tree, grace_s, report
        self._step: Callable[[float], None] = self._let_save_finish
        self._step_began_s = self._grew_at_s = time.monotonic()
        self._deadline_s = float("inf")
        self._signal: signal.Signals | None = None
        self._members: dict[int, procfs.Stat] = {}
        self._roles = Roles([], [], [], [])
        self._pidfds: list[int] = []
        self._sizes: dict[str, int] | None = None  # of checkpoints open for writing, once scanned
        self._awaited: dict[str, int] | None = None  # those that were open when the stop began
        self._grown_bytes = 0
        self._ignore = ignore
        self._logs: set[str] = set()  # named like checkpoints, but open for too long to be saves
        self._launchers_paused = False
        self.folder_saving = False  # set by the caller: between two files, none is open
        self.others = OtherNodes()
        self.phase: Phase = "trained"  # for the other nodes of the run
        self.trainer_codes: dict[int, int] = {}
        self.leftover_names = ""  # names what a script left running when it exited
        self.done = False
        threading.Thread(
            target=self._watch_saves_and_exits, args=(patterns, wake), daemon=True
        ).start()

    def begin(self, child: int | None, number: signal.Signals, *, signalled: bool = False) -> None:
        """Pause the tree and pick the trainers that will get signal `number`.

        If they have been `signalled` already, they are only waited for. Without this call, a stop
        only ends the processes that an exited child left behind.
        """
        self._tree.pause()
        self._signal, self._members = None if signalled else number, self._tree.members()
        self._roles = assign_roles(self._members, child, number)
        self._pidfds = [fd for pid in self.trainers if (fd := open_pidfd(pid)) is not None]
        self._launchers_paused, self.phase = True, "stopping"
        self._send(signal.SIGKILL, self._roles.shells)

    @property
    def trainers(self) -> list[int]:
        return self._roles.trainers

    @property
    def killing(self) -> bool:
        return self._step == self._kill

    @property
    def writing(self) -> bool:
        """Whether a checkpoint is open for writing, and has grown lately."""
        return bool(self._sizes or self.folder_saving) and self._growing(time.monotonic())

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
        now_s = time.monotonic()
        if self._tree.empty():
            self.done = True
        elif now_s >= self._deadline_s and not self.killing:
            self.kill("there was no more time")
        else:
            self._step(now_s)

    def _enter(self, step: Callable[[float], None]) -> None:
        self._step, self._step_began_s = step, time.monotonic()

    def _let_save_finish(self, now_s: float) -> None:
        sizes, waited_s = self._sizes, now_s - self._step_began_s
        # Leftovers get as long to exit by themselves, as multiprocessing's resource tracker will.
        if (sizes is None or not self.trainers) and waited_s < _FIRST_SCAN_S:
            return
        first_scan = self._awaited is None
        sizes = sizes or {}
        # Only the save under way counts: one that shrinks has been started again.
        before = sizes if self._awaited is None else self._awaited
        self._awaited = {p: sizes[p] for p, size in before.items() if sizes.get(p, -1) >= size}
        self._grown_bytes += sum(size - before[p] for p, size in self._awaited.items())
        allowed_s = max(self._grace_s, _SLOW_SAVE_S) + self._grown_bytes / _SLOWEST_SAVE_BYTES_PER_S
        time_left = waited_s < min(allowed_s, LONGEST_SAVE_S, self._deadline_s - now_s)
        if (self._awaited or self.folder_saving) and self._growing(now_s) and time_left:
            if first_scan:
                self._report("waiting", "waiting for the checkpoint that is being written")
                self.phase = "saving" if self.trainers else self.phase
                self._tree.unpause(except_for=self._roles.custom_launchers)
            return
        self._logs = set(self._awaited)
        if self.trainers:
            self._enter(self._await_others)
            self._await_others(now_s)
        else:
            self._grace_s = min(self._grace_s, _LEFTOVER_GRACE_S)
            self._terminate_leftovers(left_by_script=True)

    def _await_others(self, now_s: float) -> None:
        """Signal only once all nodes are paused, so that no rank sees a dead peer before that.

        A save that another node has under way may need this node's ranks, so they run during it.
        """
        others, waited_s = self.others, now_s - self._step_began_s
        time_left = waited_s < min(LONGEST_SAVE_S, self._deadline_s - now_s)
        if not (time_left and (others.unready or others.saving)):
            self._signal_trainers()
        elif others.saving:
            self._tree.unpause(except_for=self._roles.custom_launchers)
            self.phase = "stopping"
        elif self.phase != "ready":
            self._tree.pause()
            self.phase = "ready"

    def _signal_trainers(self) -> None:
        self.phase = "signalled"
        self._send(signal.SIGSTOP, self._roles.launchers)
        if self._signal is not None:
            self._send(self._signal, self.trainers)
            pids = ", ".join(map(str, self.trainers))
            self._report("signal", f"sent {self._signal.name} to {pids}")
        self._tree.unpause(except_for=self._roles.launchers)
        self._enter(self._await_trainers)

    def _await_trainers(self, now_s: float) -> None:
        stats = {pid: procfs.stat(pid) for pid in self.trainers}
        for pid, stat in stats.items():
            if stat and not procfs.alive(stat):
                self.trainer_codes[pid] = os.waitstatus_to_exitcode(stat.wait_status)
        if not any(procfs.running(pid, self._members[pid].start_ticks) for pid in stats):
            self.phase = "trained"
            if self.others.training and not self._overdue(now_s, self._grace_s):
                # A launcher here may serve the store that other nodes' ranks use.
                self._pause_launchers_if_needed(now_s)
                return
            self._send(signal.SIGKILL, self._roles.launchers)
            rest_s = self._grace_s - (now_s - self._step_began_s)
            self._grace_s = max(rest_s, min(self._grace_s, _LEFTOVER_GRACE_S))
            self._terminate_leftovers(left_by_script=False)
        elif self._overdue(now_s, self._grace_s):
            self.kill("the grace ran out")
        else:
            self._pause_launchers_if_needed(now_s)

    def _pause_launchers_if_needed(self, now_s: float) -> None:
        """A launcher that saw a rank fail would kill the others, so it is paused from then on.

        Until then it runs, because torchrun serves the store that its ranks may need to save.
        """
        shell_rank = any(
            self._members[s].parent in self._roles.launchers for s in self._roles.shells
        )
        early = now_s - self._step_began_s < _LAUNCHER_PAUSE_S
        failed = any(self.trainer_codes.values())
        paused = early or shell_rank or failed or bool(self._roles.custom_launchers)
        if paused != self._launchers_paused:
            self._send(signal.SIGSTOP if paused else signal.SIGCONT, self._roles.launchers)
            self._launchers_paused = paused

    def _terminate_leftovers(self, *, left_by_script: bool) -> None:
        leftovers = self._tree.members()
        named = {pid: program_name(pid) for pid in leftovers if pid not in self._roles.launchers}
        names = ", ".join(f"{name} ({pid})" for pid, name in [*named.items()][:_MAX_NAMED])
        send(signal.SIGTERM, leftovers.items())
        self._tree.unpause()
        if named:
            self._report("swept", f"sent SIGTERM to what was left: {names}")
        self.leftover_names = names if left_by_script else ""
        self._enter(self._await_leftovers)

    def _await_leftovers(self, now_s: float) -> None:
        if self._overdue(now_s, self._grace_s):
            self.kill("it outlived SIGTERM")

    def _kill(self, now_s: float) -> None:
        self._tree.kill()
        if now_s - self._step_began_s > _UNKILLABLE_S:
            pids = ", ".join(map(str, self._tree.pids()))
            self._report("unkillable", f"process {pids} outlives SIGKILL: is a driver stuck?")
            self.done = True

    def _overdue(self, now_s: float, allowed_s: float) -> bool:
        """Whether this step has had its time, which a growing save extends."""
        late_s = now_s - self._step_began_s - allowed_s
        return late_s >= (LONGEST_SAVE_S if self.writing or self.others.writing else 0)

    def _growing(self, now_s: float) -> bool:
        return now_s - self._grew_at_s < _SAVE_TIMEOUT_S

    def _send(self, number: int, pids: list[int]) -> None:
        send(number, [(pid, self._members[pid]) for pid in pids])

    def _watch_saves_and_exits(self, patterns: Sequence[str], wake: Callable[[], None]) -> None:
        while not self.done:
            written = being_written(
                self._tree.pids(), lambda p: is_part_of_a_save(p, patterns)
            ).items()
            sizes = {
                p: n for p, n in written if p not in self._logs and not matches(p, self._ignore)
            }
            if sizes and sizes != self._sizes:
                self._grew_at_s = time.monotonic()
            self._sizes = sizes
            wake()
            exits = select.poll()
            for pidfd in self._pidfds:
                exits.register(pidfd, select.POLLIN)
            for pidfd, _ in exits.poll(_POLL_S * 1000):
                wake()  # at once, to pause the launcher before it sees the exit
                self._pidfds.remove(pidfd)
                os.close(pidfd)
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
) -> None:
    """Carry out a whole `Shutdown`, for a tree that has no supervisor. Blocks until it is done.

    `on_begun` runs in a thread once the tree is paused, so that it cannot delay the signal.
    """
    if os.path.exists(run_path / ".parked"):
        _unpark_or_kill(tree, run_path)
    due = threading.Event()
    shutdown = Shutdown(
        tree,
        grace_s=grace_s,
        patterns=patterns,
        ignore=ignore,
        wake=due.set,
        report=lambda *_: None,
    )
    shutdown.begin(child, signal.Signals[f"SIG{signal_name}"], signalled=signalled)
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
