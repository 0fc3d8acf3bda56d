"""Asking a run's trainers for a snapshot, and waiting for their answers."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from guard.agent import protocol
from guard.core import jsonio
from guard.core.atomic import write_atomic
from guard.core.units import format_duration
from guard.process.save_wait import LONGEST_SAVE_S
from guard.process.tree import Tree, send
from guard.runs.agent_reports import AnswerReport, ReportReader, TrainerReport
from guard.runs.snapshots import snapshot_folder, snapshot_numbers

_POLL_S = 0.02
_RESEND_S = 0.5
_QUIET_S = 10.0  # past its time, a snapshot whose files have not grown for this long is given up


class SnapshotRequest:
    """One request, made on a thread of its own since the disk may hang. No method blocks.

    With a `stop_signal`, the trainers take no further step until that comes, or `withdraw`.
    `on_change` is called from the thread when the request has been sent, and when it is done.
    """

    def __init__(
        self,
        reports: ReportReader,
        tree: Tree,
        *,
        patience_s: float,
        stop_signal: str | None = None,
        last_number: int = 0,
        replaces: "SnapshotRequest | None" = None,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self._run, self._reports, self._tree = reports.run, reports, tree
        self._last_number, self._on_change = last_number, on_change
        self.patience_s, self.stop_signal = patience_s, stop_signal
        self._replaces = replaces
        self._id = os.urandom(8).hex()
        self._withdrawn = threading.Event()
        self._began_s = self._grew_at_s = time.monotonic()
        self._size_bytes = 0
        self._saving_since_s: float | None = None
        self.number: int | None = None  # the snapshot's, once the trainers have been asked
        self.is_done = self.is_saved = self.has_trainer_ended = False
        self.problem: str | None = None  # why it is not saved; None if the script saves by itself
        self.traceback: str | None = None
        self.saving_s = 0.0
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    @property
    def is_saving(self) -> bool:
        """Also while it waits for the save of the request before it."""
        earlier = self._replaces
        is_own = self._saving_since_s is not None and not self.is_done
        return is_own or (earlier is not None and earlier.is_saving)

    def withdraw(self) -> None:
        self._withdrawn.set()

    def _work(self) -> None:
        if earlier := self._replaces:
            while earlier.is_saving and not self._withdrawn.wait(_POLL_S):
                pass
            earlier.withdraw()
            earlier._thread.join()
            self._replaces, self._began_s = None, time.monotonic()
        try:
            if pids := self._trainers_to_ask():
                self._await_answers(self._send(pids), pids)
        except OSError as error:
            self.problem = f"guard cannot write to {self._run.path}: {error.strerror}"
        finally:
            if self._saving_since_s is not None:
                self.saving_s = time.monotonic() - self._saving_since_s
            self.is_done = True
            self._on_change()
        if self.is_saved and self.stop_signal:
            self._withdrawn.wait()
        with suppress(OSError):
            os.unlink(self._reports.folder / protocol.REQUEST)

    def _trainers_to_ask(self) -> list[int]:
        trainers = self._trainers()
        problems = [trainer.problem for trainer in trainers.values() if trainer.problem]
        handles_stop = self.stop_signal != "HUP" and any(t.handles_stop for t in trainers.values())
        if self.stop_signal and (handles_stop or self._reports.is_self_resuming):
            return []
        if problems:
            self.problem = problems[0]
        elif not trainers:
            self.problem = "guard's agent sees no training under way"
        elif len(trainers) < max(trainer.world_size for trainer in trainers.values()):
            self.problem = "not all of its ranks are training"
        return [] if self.problem else list(trainers)

    def _trainers(self) -> dict[int, TrainerReport]:
        """A pid that is not in the tree is of another namespace, as in a container."""
        self._reports.read()
        trainers = self._reports.live_trainers()
        pids = self._tree.pids() if trainers else []
        return {pid: trainer for pid, trainer in trainers.items() if pid in pids}

    def _send(self, pids: list[int]) -> Path:
        number = max([self._last_number, *snapshot_numbers(self._run)]) + 1
        folder = snapshot_folder(self._run, number)
        folder.mkdir(mode=0o700, parents=True)  # it may hold any of the script's variables
        request = {
            "id": self._id,
            "folder": str(folder),
            "pids": pids,
            "hold": self.stop_signal is not None,
            "signal": self.stop_signal,
            "patience": self.patience_s,
        }
        write_atomic(self._reports.folder / protocol.REQUEST, jsonio.encode(request), sync=False)
        self._signal(pids)  # first, so that a paused trainer takes no step that it need not
        self.number = number
        self._on_change()
        return folder

    def _signal(self, pids: list[int]) -> None:
        members = self._tree.members()
        send(protocol.REQUEST_SIGNAL, [(pid, members[pid]) for pid in pids if pid in members])

    def _await_answers(self, folder: Path, pids: list[int]) -> None:
        resend_at_s = time.monotonic() + _RESEND_S
        while not self._withdrawn.wait(_POLL_S):
            living = self._reports.live_trainers()  # before the read, which has its last words
            self._reports.read()
            replies = self._reports.replies_to(self._id)
            answers = {p: reply for p, reply in replies.items() if isinstance(reply, AnswerReport)}
            if replies and self._saving_since_s is None:
                self._saving_since_s = self._grew_at_s = time.monotonic()
            if failed := next((a for a in answers.values() if a.problem or a.declined), None):
                self.problem, self.traceback = failed.problem, failed.traceback
                return
            waiting = [pid for pid in pids if pid not in answers]
            if not waiting:
                self.is_saved = True
                return
            if not all(pid in living for pid in waiting):
                self.problem, self.has_trainer_ended = "its trainer ended first", True
                return
            if time.monotonic() >= resend_at_s:
                resend_at_s = time.monotonic() + _RESEND_S
                self._signal(waiting)
                if problem := self._why_too_late(folder):
                    self.problem = problem
                    return
        self.problem = "there was no more time"

    def _why_too_late(self, folder: Path) -> str | None:
        now_s = time.monotonic()
        late_s = now_s - self._began_s - self.patience_s
        if late_s < 0:
            return None
        if self._saving_since_s is None:
            return f"no step ended within {format_duration(self.patience_s)}"
        with suppress(OSError):
            size_bytes = sum(path.stat().st_size for path in folder.rglob("*"))
            if size_bytes != self._size_bytes:
                self._size_bytes, self._grew_at_s = size_bytes, now_s
        is_growing = now_s - self._grew_at_s < _QUIET_S and late_s < LONGEST_SAVE_S
        return None if is_growing else "it was not written in time"
