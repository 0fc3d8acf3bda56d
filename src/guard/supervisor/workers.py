"""Starting a run's worker processes, giving them orders, and replacing those that die.

Slow work has processes of its own, at nice 10. A thread would not do: one at low priority holds
the GIL while it waits for a core, and so delayed the loop by 0.4 s. worker_tasks.py has the code
that they run, and runs/messages.py the protocol.
"""

import os
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Literal

from guard.checkpoints.retention_rules import LARGE_BYTES, worth_storing
from guard.core import jsonio, procfs
from guard.core.threads import lower_priority
from guard.process.tree import Tree
from guard.process.worker import WorkerName, worker_command
from guard.runs.messages import MESSAGE_FD, Finished, Message, WorkerArgs, WorkerOrder
from guard.runs.records import Checkpoint
from guard.supervisor.messages import Post, WorkerEnded
from guard.supervisor.recorder import LiveRecord
from guard.supervisor.start import StartedAttempt

_MAX_RESTARTS = 5
_STORER_IDLE_S = 5.0  # it holds numpy and its buffers, so it does not stay between saves

# These send the run elsewhere, and so finish after its record has. Each is named as its option.
_UPLOADERS: tuple[WorkerName, ...] = ("push", "wandb")

_WORK: dict[WorkerName, str] = {
    "checkpoints": "reading its last checkpoints and metrics",
    "storing": "storing or compressing checkpoints",
    "snapshots": "checking its snapshot",
    "provenance": "hashing its inputs",
    "neighbours": "finishing the records of lost runs",
    "push": "pushing it",
    "wandb": "sending it to W&B",
}


class Worker:
    """One worker process. It ends when its work is done, or as soon as the supervisor does."""

    def __init__(
        self, name: WorkerName, args: WorkerArgs, environment: Mapping[str, str], post: Post
    ) -> None:
        self.has_been_told_to_leave = False
        self._unsent: SimpleQueue[WorkerArgs | WorkerOrder | None] = SimpleQueue()
        (their_input, to_worker), (from_worker, their_output) = os.pipe(), os.pipe()
        # It inherits guard's blocked signals, and so outlives a SIGTERM sent to the whole job.
        self.pid = os.posix_spawn(
            sys.executable,
            worker_command(name),
            environment,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, their_input, 0),
                (os.POSIX_SPAWN_DUP2, their_output, MESSAGE_FD),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                (os.POSIX_SPAWN_DUP2, 1, 2),
            ],
            setpgroup=0,
        )
        self._stat = procfs.stat(self.pid)
        os.close(their_input)
        os.close(their_output)
        self._unsent.put(args)
        threading.Thread(target=self._send, args=(to_worker,), daemon=True).start()
        threading.Thread(target=self._receive, args=(from_worker, post), daemon=True).start()

    def tell(self, order: WorkerOrder) -> None:
        self.has_been_told_to_leave |= order == "leave"
        self._unsent.put(order)

    def kill(self) -> None:
        if self._stat and procfs.running(self.pid, self._stat.start_ticks):
            Tree(lambda: [self.pid]).kill()

    def _send(self, descriptor: int) -> None:
        with suppress(OSError), open(descriptor, "wb") as pipe:
            while (line := self._unsent.get()) is not None:
                pipe.write(jsonio.encode(line))
                pipe.flush()

    def _receive(self, descriptor: int, post: Post) -> None:
        any_message: Any = Message
        message = None
        with open(descriptor, "rb") as pipe:
            for line in pipe:
                with suppress(ValueError):  # from a later release
                    post(message := jsonio.decode(line, any_message))
        self._unsent.put(None)
        with suppress(ChildProcessError):
            os.waitpid(self.pid, 0)
        post(WorkerEnded(self.pid, isinstance(message, Finished)))


class Workers:
    """All of an attempt's workers. Only the loop's thread calls this.

    The tracker ("checkpoints") and the uploaders last as long as the attempt. The storer
    ("storing") and "snapshots" run while there is work for them. "provenance" and "neighbours",
    which finishes the records of lost runs nearby, work once at the start.
    """

    def __init__(self, started: StartedAttempt, record: LiveRecord, post: Post) -> None:
        self._started, self._record, self._post = started, record, post
        self._keep = started.job.settings.keep
        self._running: dict[WorkerName, Worker] = {}
        self._tracker_orders: list[WorkerOrder] = []  # to repeat to a replacement
        self._snapshot_tasks: list[int | Literal["delete"] | None] = []  # one worker for each
        self._restarts_left = _MAX_RESTARTS
        self._storer_idle_since_s: float | None = None
        self._unstored = False  # there are checkpoints that the storer has not been told of
        self._is_ending_urgently = False  # so that no time goes to compressing
        self._storer_must_finish = False  # it has yet to do its work at the attempt's end
        self._last_order: WorkerOrder | None = None  # set once the tree has ended
        self.keep_old_copies = False  # after a divergence, the newest checkpoint is not the best
        if started.job.joins:  # node 0 does all of this, for the whole run
            return
        self._start("checkpoints")
        if started.job.run is None:  # a run's provenance is that of its first attempt
            self._start("provenance", started.provenance)
        self._start("neighbours")
        for name in _UPLOADERS:
            if target := started.job.settings.value(name):
                self._start(name, target)
        if (
            started.job.run and self._keep != "none"
        ):  # an earlier attempt may have left some unstored
            self._request_storing()

    @property
    def recording(self) -> bool:
        """Whether a worker is still running whose results belong in the record."""
        return any(name not in _UPLOADERS for name in self._running)

    @property
    def uploading(self) -> bool:
        return any(name in _UPLOADERS for name in self._running)

    def hurry(self) -> None:
        """A stop is near, so have new checkpoints recorded without the usual delay."""
        self._tell_tracker("hurry")

    def check_snapshots(self, up_to: int | None) -> None:
        """Have the newest good one recorded, and the others deleted. None means all numbers."""
        self._snapshot_tasks.append(up_to)
        self._start_snapshot_task()

    def delete_snapshots(self) -> None:
        self._snapshot_tasks = ["delete"]
        self._start_snapshot_task()

    def finish_recording(self, *, completed: bool) -> None:
        """The tree has ended: scan for checkpoints once more, and then store them."""
        self._last_order = "complete" if completed else "finish"
        self._tell_tracker(self._last_order)
        self._instruct_storer()

    def stop_compressing(self) -> None:
        """guard has been told to end, so leave kept checkpoints as plain copies."""
        if not self._is_ending_urgently and (storer := self._running.get("storing")):
            storer.tell("hurry")
        self._is_ending_urgently = True

    def finish_uploading(self) -> None:
        """The record is final."""
        for name, worker in self._running.items():
            if name in _UPLOADERS:
                worker.tell("finish")

    def kill(self, only: WorkerName | None = None) -> None:
        for name in [name for name in self._running if only in (None, name)]:
            self._running.pop(name).kill()

    def cut_short(self) -> bool:
        """End the recording now, but for a note of what is stored. True if it lacks a last scan."""
        names = [name for name in self._running if name not in _UPLOADERS]
        for name in names:
            self.kill(name)
        self._snapshot_tasks, self._storer_must_finish = [], False
        if self._keep != "none" and (storer := self._start("storing")):
            storer.tell("mark")
        return "checkpoints" in names

    @property
    def work_left(self) -> str:
        """What the first of them in `_WORK` is doing, or nothing."""
        return next((words for name, words in _WORK.items() if name in self._running), "")

    def each_second(self) -> None:
        idle_since_s = self._storer_idle_since_s
        if idle_since_s and time.monotonic() - idle_since_s > _STORER_IDLE_S:
            self._storer_idle_since_s = None
            self._running["storing"].tell("leave")

    def on_checkpoint(self, checkpoint: Checkpoint) -> None:
        may_have_draft = self._keep != "none" and (checkpoint.size_bytes or 0) >= LARGE_BYTES
        if checkpoint.present and (may_have_draft or worth_storing(checkpoint, self._keep)):
            self._request_storing()

    def on_storer_idle(self) -> None:
        if "storing" in self._running:
            self._storer_idle_since_s = time.monotonic()
            self._instruct_storer()

    def on_ended(self, pid: int, finished: bool) -> None:
        name = next((name for name, worker in self._running.items() if worker.pid == pid), None)
        if name is None:  # it was killed on purpose
            return
        del self._running[name]
        self._started.keeper.excluded_pids.discard(pid)
        if name == "storing":
            self._storer_idle_since_s = None
        if not finished:
            self._replace(name)
        self._instruct_storer()
        self._start_snapshot_task()

    def _start_snapshot_task(self) -> None:
        if self._snapshot_tasks and "snapshots" not in self._running:
            self._start("snapshots", self._snapshot_tasks.pop(0))

    def _replace(self, name: WorkerName) -> None:
        again = name in ("checkpoints", "storing") and self._restarts_left > 0
        outcome = "It is started again." if again else "The record will lack some of its work."
        self._record.warn(f"helper:{name}", f"guard's {name} worker died. {outcome}")
        if not again:
            return
        self._restarts_left -= 1
        if name == "storing":
            self._request_storing()
        elif tracker := self._start(name):
            for order in self._tracker_orders:
                tracker.tell(order)

    def _request_storing(self) -> None:
        self._unstored = self._storer_must_finish = True
        self._instruct_storer()

    def _instruct_storer(self) -> None:
        """Give the storer its next order, if there is one and it is free to take it."""
        storer = self._running.get("storing")
        order: WorkerOrder
        if self._last_order:
            if "checkpoints" in self._running or not self._storer_must_finish:
                return
            if storer and storer.has_been_told_to_leave:
                return  # this is called again when it has left
            order = "mark" if self.keep_old_copies else self._last_order
            self._storer_must_finish = False
        elif self._unstored and not self.keep_old_copies:
            if storer and self._storer_idle_since_s is None:
                return
            order = "look"
        else:
            return
        self._unstored, self._storer_idle_since_s = False, None
        if storer := storer or self._start("storing"):
            if self._is_ending_urgently:
                storer.tell("hurry")
            storer.tell(order)

    def _tell_tracker(self, order: WorkerOrder) -> None:
        self._tracker_orders.append(order)
        if tracker := self._running.get("checkpoints"):
            tracker.tell(order)

    def _start(self, name: WorkerName, details: object = None) -> Worker | None:
        started = self._started
        args = WorkerArgs(
            str(started.folder.path), self._record.manifest, started.keeper.pid, details
        )
        try:
            worker = self._running[name] = Worker(name, args, started.job.environment, self._post)
        except OSError as error:
            message = f"cannot start guard's {name} worker ({error.strerror}). The run carries on."
            self._record.warn(f"helper:{name}", message)
            return None
        started.keeper.excluded_pids.add(worker.pid)
        if not self._is_urgent(name):
            lower_priority(worker.pid)
        return worker

    def _is_urgent(self, name: WorkerName) -> bool:
        """Whether on a busy machine it would come too late, if it gave way to the trainer.

        The tracker must see each save as it happens, and lowers only its reading threads. A small
        checkpoint costs less to copy than the storer does to start.
        """
        sizes = (c.size_bytes or 0 for c in self._record.manifest.checkpoints)
        return name == "checkpoints" or (name == "storing" and max(sizes, default=0) < LARGE_BYTES)
