"""Starting helper processes, and hearing from them.

Slow work has processes of its own, at nice 10. A thread would not do: one at low priority holds
the GIL while it waits for a core, and so delayed the loop by 0.4 s.
"""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple, cast

from msgspec import Struct

from guard.core import jsonio, procfs
from guard.process.tree import Tree
from guard.process.worker import WorkerName, worker_command
from guard.runs.messages import Message
from guard.runs.records import Manifest, Metrics

_NICE = 10

# Helpers that pass a run on to somewhere else, by the option that asks for one. They belong to a
# higher layer, and so are known here only by name. Each module has a function
#   follow(run, manifest, value, *, ended: threading.Event, notify: Callable[[Notice], None])
# that reads the run's folder, and returns soon after `ended` says that the record is final.
FOLLOWERS = {"push": "guard.remotes.mirror", "wandb": "guard.remotes.wandb.logger"}


class WorkerArgs(Struct):
    """The first line that a helper reads. Each line after it is an order, as a JSON string."""

    run: str
    manifest: Manifest
    keeper_pid: int
    details: Any = None


class ManifestPatch(Struct, tag="Patch"):
    """New values for fields of the manifest."""

    fields: dict[str, Any]


class MetricsLogged(Struct, tag="Logged"):
    metrics: Metrics


class Diverged(Struct, tag=True):
    message: str


class Idle(Struct, tag=True):
    """The last order is done."""


class WorkerEnded(NamedTuple):
    helper: "Worker"
    finished: bool


class Finished(Struct, tag=True):
    """A helper's last line, unless it died."""


class Worker:
    """One of the jobs in helper_main.py. It ends when done, or as soon as guard does."""

    def __init__(
        self,
        job: str,
        brief: WorkerArgs,
        environment: Mapping[str, str],
        post: Callable[[object], None],
    ) -> None:
        self.job = job
        self._orders: SimpleQueue[object] = SimpleQueue()
        (their_input, orders), (notices, their_output) = os.pipe(), os.pipe()
        # It inherits guard's blocked signals, and so outlives a SIGTERM sent to the whole job.
        self.pid = os.posix_spawn(
            sys.executable,
            worker_command(cast(WorkerName, job)),
            environment,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, their_input, 0),
                (os.POSIX_SPAWN_DUP2, their_output, 3),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                (os.POSIX_SPAWN_DUP2, 1, 2),
            ],
            setpgroup=0,
        )
        self._start = procfs.stat(self.pid)
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self.pid, max(_NICE, os.nice(0)))
        os.close(their_input)
        os.close(their_output)
        self.tell(brief)
        threading.Thread(target=self._speak, args=(orders,), daemon=True).start()
        threading.Thread(target=self._listen, args=(notices, post), daemon=True).start()

    def tell(self, order: object) -> None:
        self.last_order = order
        self._orders.put(order)

    def kill(self) -> None:
        if self._start and procfs.running(self.pid, self._start.start_ticks):
            Tree(lambda: [self.pid]).kill()

    def _speak(self, descriptor: int) -> None:
        with suppress(OSError), open(descriptor, "wb") as orders:
            while (order := self._orders.get()) is not None:
                orders.write(jsonio.encode(order))
                orders.flush()

    def _listen(self, descriptor: int, post: Callable[[object], None]) -> None:
        kinds: Any = Message | ManifestPatch | MetricsLogged | Diverged | Idle | Finished
        notice = None
        with open(descriptor, "rb") as notices:
            for line in notices:
                with suppress(ValueError):
                    post(notice := jsonio.decode(line, kinds))
        self._orders.put(None)
        with suppress(ChildProcessError):
            os.waitpid(self.pid, 0)
        post(WorkerEnded(self, isinstance(notice, Finished)))
